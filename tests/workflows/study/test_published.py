"""The committed results belong to the studies and recipes that ship beside them."""

import json
from pathlib import Path

import pytest

from mte.core.config import flatten
from mte.workflows.study.file import read_study
from mte.workflows.study.folder import StudyFolder

STUDIES = Path(__file__).parents[3] / "studies"
FOLDERS = sorted(path.parent for path in STUDIES.glob("results/*/study.json"))
NOT_FROM_THE_RECIPE = {"seed", "time_of", "untrained", "data.train", "scored on"}
# A study keeps the defaults that it began with.
FORMER_DEFAULTS = {"mte.cls_start_std": 0.02, "data.framing": "centre", "data.group_column": None}
FORMER_DEFAULTS |= {"data.exact_labels": True}


def test_some_results_are_committed():
    assert FOLDERS


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_committed_result_has_the_settings_that_its_study_gives_today(folder):
    _, cells = read_study(STUDIES / f"{folder.name}.yaml", [])
    recipes = {cell.run_name(seed): cell.recipe for cell in cells for seed in cell.seeds}
    results = StudyFolder(folder).results()
    assert results
    for name, result in results.items():
        stored, today = result["settings"], flatten(recipes[name].model_dump(mode="json"))
        former = {key for key, value in FORMER_DEFAULTS.items() if stored.get(key) == value}
        keys = stored.keys() - NOT_FROM_THE_RECIPE - (former - recipes[name].stated)
        assert {key: stored[key] for key in keys} == {key: today[key] for key in keys}, name


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_committed_summary_holds_every_committed_result(folder):
    def read(path):
        return json.loads(path.read_text(encoding="utf-8"))

    results = StudyFolder(folder).results().values()
    summarised = [
        (row["group"], row["arm"], str(row["point"]), int(seed), name, value)
        for row in read(folder / "study.json")["rows"]
        for name, score in row["scores"].items()
        for seed, value in score["by_seed"].items()
    ]
    assert sorted(summarised) == sorted(
        (r["group"], r["arm"], str(r["point"]), r["seed"], name, value)
        for r in results
        for name, value in r["scores"].items()
    )
