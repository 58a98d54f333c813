"""A study's differences count the groups, on which every seed is scored alike."""

import numpy as np
import pytest
import torch

from mte.evaluation import splits
from mte.evaluation.scores import percentage
from mte.evaluation.verdicts import account
from mte.report.study_tables import study_tables
from mte.workflows.study.file import read_study
from mte.workflows.study.summary import summarise


@pytest.mark.parametrize(
    ("groups", "lost", "verdict"),
    [(None, 0, "gain"), (None, 14, "no gain"), (4, 0, "too few groups"), (12, 0, "no gain")],
)
def test_a_gain_on_every_seed_must_outweigh_the_choice_of_images(groups, lost, verdict, tmp_path):
    (tmp_path / "s.yaml").write_text("recipe: tiny/byol\narms: {a: {}, b: {}}")
    config, cells = read_study(tmp_path / "s.yaml", ())
    rows, results = np.arange(240), {}
    names = groups and [f"g{row * groups // 240}" for row in rows]
    tested = splits.Tested(rows, torch.arange(240) % 2, rows, names)
    for cell, wrong in zip(cells, (20, 4), strict=True):
        for seed in config.seeds:
            hits = torch.arange(240) >= wrong - seed * (cell.arm == "b")
            hits[100 : 100 + lost] = cell.arm == "a"
            packed = {"hits": np.packbits(hits.numpy()).tobytes().hex()}
            results[cell.run_name(seed)] = {
                "scores": {"knn": percentage(hits)},
                "accounts": {"knn": account(hits, tested) | packed},
                "group_sizes": groups and dict.fromkeys(names, 240 // groups),
                **{"n_test": 240, "steps": 1, "seconds": 1},
            }
    found = summarise(cells, results)
    assert found[1]["against"]["a"]["knn"]["verdict"] == verdict
    heading = {"title": "", "scores": ["knn"], "finished": True, "hardware": [], "held_out": False}
    means, differences = study_tables(heading | {"rows": found, "n_train": 1, "n_test": 240})
    assert "commonest class scores 50.00" in means.note
    assert f"), {verdict}" in differences.rows[0][2]
