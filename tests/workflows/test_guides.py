"""The guides' commands and programs, at a tiny size."""

import re
import shlex
from pathlib import Path

import pytest

import mte

GUIDES = Path(__file__).parents[2] / "docs/guides"


def blocks(guide, language):
    text = (GUIDES / guide).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.slow
def test_a_partly_labelled_list_becomes_a_classifier_that_onnxruntime_runs(
    pictures, make_encoder, mte_command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    files = sorted(pictures.glob("*/*.png"))
    rows = (f"{f},{f.parent.name if i % 4 else ''},p{i // 2}" for i, f in enumerate(files))
    Path("scans.csv").write_text("\n".join(["path,label,patient", *rows]))
    make_encoder(size=224, patch_size=14, depth=3).save("public")

    fit, export = map(shlex.split, blocks("few-labels.md", "sh")[0].splitlines())
    keys = "backbone.weights=public", "train.steps=10", "train.device=cpu"
    verdict, _ = mte_command(*fit[1:], *keys)
    assert re.search(r"Against the baseline: \S+ points \(95% interval \S+ to \S+\), ", verdict)
    snippet, _ = mte_command(*export[1:])

    assert not re.search(r"import (mte|torch)", snippet)
    names = {}
    exec(snippet, names)
    expected = mte.predict("runs/scans", "scans.csv")["prediction"]
    assert [names["classify"](file) for file in files] == expected
    assert len(set(expected)) == 3


@pytest.mark.slow
def test_the_programs_for_ones_own_code_run(pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("".join(blocks("own-loop.md", "python")).replace("my_images", str(pictures)), names)
    assert names["tokens"].readout.cls_tokens.grad.any()
    assert Path("runs/own/backbone").is_dir()
