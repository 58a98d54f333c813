"""What 0.2.0 stored opens whole, and the command that began something continues it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import mte
from mte.cli.main import main
from mte.engine.run.folder import read_manifest
from mte.workflows.study.folder import StudyFolder
from tests.formats.marks import slow_except
from tests.formats.second_commands import EVALUATED, FINETUNE, FINISHED, RUNS, STUDY

RELEASE = Path(__file__).parent / "v2"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "v2"))


def assert_curves(run, expected, drift=1):
    """`drift` widens the tolerance for the steps after the first."""
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    for figure, tolerance in (("loss", 1e-4), ("grad_norm", 1e-3)):
        curve = [json.loads(line)[figure] for line in lines]
        assert curve[0] == pytest.approx(expected[figure][0], rel=tolerance)
        assert curve == pytest.approx(expected[figure], rel=drift * tolerance)
    if (stored := RELEASE / run / "metrics.jsonl").exists():
        assert lines[:2] == stored.read_text().splitlines()  # so they were not done again


def assert_features(model):
    encoder = mte.load_backbone(model)
    features = encoder(encoder.preprocess("images/0.png")[None])[0]
    torch.testing.assert_close(features, torch.tensor(EXPECTED["features"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["finished", "timm", "classifier"])
def test_a_model_gives_the_same_features(model):
    assert_features(model)


def test_a_classifier_gives_the_same_answers_and_still_knows_its_backbone():
    answers, expected = mte.predict("classifier", "test.csv"), EXPECTED["classifier"]
    assert answers["prediction"] == expected["prediction"]
    assert answers["probability"] == pytest.approx(expected["probability"], abs=1e-4)
    other = mte.load_backbone("classifier")
    next(other.backbone.repeated_blocks()[0].parameters()).data += 1
    other.save("classifier/backbone")
    with pytest.raises(mte.UserError, match="do not belong together"):
        mte.predict("classifier", "test.csv")


@pytest.mark.parametrize("name", slow_except(RUNS, "distill"))
def test_an_unfinished_run_ends_as_it_would_have(name, monkeypatch):
    # `distill` takes the fastest precision, and its curve is from a processor without bf16.
    monkeypatch.setattr("mte.engine.precision._processor_has_bf16", lambda: False)
    for _ in range(2):  # the second time, the folder has today's format
        assert mte.pretrain(*RUNS[name], out=f"runs/{name}")["finished"]
    assert_curves(f"runs/{name}", EXPECTED[name])


def test_changed_images_are_still_refused():
    Path("images/3.png").unlink()
    with pytest.raises(mte.UserError, match="there were 24 images, and there are now 23"):
        mte.pretrain(*RUNS["start_from"], out="runs/start_from")


def test_a_teacher_with_another_normalisation_is_refused():
    recipe, keys = RUNS["distill"]
    with pytest.raises(mte.UserError, match=r"teacher\.weights#mean"):
        mte.pretrain(recipe, [*keys, "teacher.weights=finished#mean=0"], out="runs/distill")


@pytest.mark.slow
def test_a_run_keeps_to_the_weights_that_it_took_beside_their_average():
    tensors = load_file("timm/model.safetensors")
    average = {name: tensor + 1 for name, tensor in tensors.items()}
    torch.save({"state_dict": tensors, "state_dict_ema": average}, "both.pth")
    heads = mte.load_backbone("timm").spec.backbone.heads
    model, config = f"both.pth#heads={heads}", Path("runs/distill/config.yaml")
    config.write_text(re.sub(r"weights: \S*timm\n", f"weights: {model}\n", config.read_text()))
    recipe, keys = RUNS["distill"]
    for _ in range(2):
        assert mte.pretrain(recipe, [*keys, f"backbone.weights={model}"], out=config.parent)


def test_a_studys_stopped_run_reads_the_images_as_its_finished_ones_did():
    stopped = read_manifest("study/runs/mte.seed0")["identity"]
    finished = StudyFolder(Path("study")).results()["plain.seed0"]["settings"]
    for key in ("data.exact_labels", "data.framing"):
        assert stopped[key] == finished[key]


@pytest.mark.slow
def test_a_study_still_opens_a_list_that_is_not_unicode():
    text = Path("labelled.csv").read_text().replace("\n", ",café\n")
    Path("labelled.csv").write_bytes(text.encode("cp1252"))
    for _ in range(2):
        assert mte.study(*STUDY, out="study")["finished"]


def test_a_finished_run_keeps_its_backbone_and_opens_without_its_images():
    shutil.copy("finished/config.yaml", "copy.yaml")
    assert mte.pretrain("copy.yaml", dry_run=True)["recipe"]["data"]["framing"] == "centre"
    shutil.copytree("finished", "again")
    assert mte.pretrain(*FINISHED, out="again")["finished"]
    assert_features("again")
    Path("labelled.csv").unlink()
    assert mte.pretrain(*FINISHED, out="finished")["steps"] == 4


@pytest.mark.slow
def test_the_command_opens_a_finished_run_without_its_images(capsys):
    Path("labelled.csv").unlink()
    with pytest.raises(SystemExit, match="0"):
        main(["pretrain", FINISHED[0], *FINISHED[1], "--out", "finished"])
    assert "mte export finished" in capsys.readouterr().out


def test_an_unfinished_fine_tuning_ends_as_it_would_have():
    result = mte.evaluate("finetune", overrides=FINETUNE, out="finetune", **EVALUATED)
    assert result["top1"] == EXPECTED["finetune"]["top1"]
    assert_curves("finetune", EXPECTED["finetune"])


@pytest.mark.slow
def test_an_evaluations_folder_takes_its_own_model_and_no_other():
    stored = json.loads(Path("knn/results.json").read_text())
    with pytest.raises(mte.UserError, match="MODEL"):
        mte.evaluate("knn", out="knn", **EVALUATED | {"model": "random:finished"})
    assert mte.evaluate("knn", out="knn", **EVALUATED)["top1"] == stored["top1"]
    assert json.loads(Path("knn/earlier/1/results.json").read_text()) == stored


@pytest.mark.slow
def test_an_unfinished_study_ends_as_it_would_have():
    summary = mte.study(*STUDY, out="study")
    assert [row["scores"]["knn"]["mean"] for row in summary["rows"]] == EXPECTED["study"]["knn"]
    assert not Path("study/runs/plain.seed0").exists()
    assert_curves("study/runs/mte.seed0", EXPECTED["study"]["mte"])
    # This run starts anew, and its updates magnify rounding: with other vector instructions, the
    # release's own last loss moves by 4e-4 of itself.
    assert_curves("study/runs/pooled.seed0", EXPECTED["study"]["pooled"], drift=10)
    assert mte.study(*STUDY, out="study") == summary
