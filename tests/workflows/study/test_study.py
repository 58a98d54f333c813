import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import mte
from mte.cli.main import main
from mte.data.sources import open_source
from mte.evaluation.sample import some_classes
from mte.learner.learner import ObjectiveLearner
from mte.workflows.study import folder as study_folder
from mte.workflows.study import runs as study_runs
from tests.workflows.pictures import QUICK, write_classes

ROOT = Path(__file__).parents[3]
TWO_ARMS = """
recipe: tiny/mocov3
seeds: [0, 1]
arms:
  plain: {mte.enabled: false}
  mte: {}
"""


@pytest.fixture
def study(tmp_path, data, monkeypatch):
    """Runs a study's text into tmp_path/out, and draws no plot."""
    monkeypatch.setattr(study_folder.StudyFolder, "write_plot", lambda *_: None)

    def run(text, keys=None, out="out", **options):
        (tmp_path / "s.yaml").write_text(text)
        overrides = QUICK | data | (keys or {})
        return mte.study(tmp_path / "s.yaml", overrides, out=tmp_path / out, **options)

    return run


def results(folder):
    return study_folder.StudyFolder(folder).results()


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_documented_study_scores_as_mte_eval_does_and_names_no_path(tmp_path, data, capsys):
    text = re.search(
        r"```yaml\n(.*?)```", (ROOT / "docs/reference/studies.md").read_text(), re.DOTALL
    )[1]
    (tmp_path / "s.yaml").write_text(text)
    out, keys = tmp_path / "out", QUICK | data | {"study.seeds": "0,1", "study.sizes": 32}
    arguments = [f"{key}={value}" for key, value in keys.items()]
    with pytest.raises(SystemExit, match="0"):
        main(["study", str(tmp_path / "s.yaml"), *arguments, "--out", str(out)])
    assert capsys.readouterr().out == (out / "table.md").read_text(encoding="utf-8")
    assert (out / "plot.png").read_bytes().startswith(b"\x89PNG")

    scores = results(out)["dino.mte.seed1"]["scores"]
    sources = {"train": data["data.train"], "test": data["data.val"]}
    for protocol in ("knn", "linear"):
        keys = ["seed=1", "device=cpu"]
        evaluated = mte.evaluate(protocol, out / "runs/dino.mte.seed1", keys, **sources)
        assert scores[protocol] == evaluated["top1"]
    assert {"size_32", "size_32_constant", "size_32_measured"} < scores.keys()
    for path, content in files(out).items():
        assert out / "runs" in path.parents or str(tmp_path.parent).encode() not in content


@pytest.mark.slow
def test_a_group_with_fewer_seeds_leaves_the_study_finished(study, tmp_path):
    summary = study(TWO_ARMS + "only: [plain]\ngroups: {short: , long: {seeds: [1]}}")
    assert summary["finished"]
    assert [row["seeds"] for row in summary["rows"]] == [[0, 1], [1]]
    assert len(results(tmp_path / "out")) == 3


@pytest.mark.slow
def test_results_alone_continue_a_study_and_other_settings_are_refused(study, tmp_path):
    out = tmp_path / "out"
    study(TWO_ARMS, {"study.seeds": [0]})
    shutil.rmtree(out / "runs")
    summary = study(TWO_ARMS, {"train.log_every": 2})
    assert sorted(os.listdir(out / "runs")) == ["mte.seed1", "plain.seed1"]
    knn = {name: result["scores"]["knn"] for name, result in results(out).items()}
    assert summary["finished"]
    assert summary["rows"][1]["against"]["plain"]["knn"]["by_seed"] == {
        seed: knn[f"mte.seed{seed}"] - knn[f"plain.seed{seed}"] for seed in "01"
    }

    before = files(out)
    with pytest.raises(mte.UserError, match=r"optimizer\.lr: 0\.0001 there, 0\.5 now"):
        study(TWO_ARMS, {"optimizer.lr": 0.5})
    with pytest.raises(mte.UserError, match="cannot be scored anew"):
        study(TWO_ARMS, {"study.shifts": [1]})
    assert files(out) == before
    study(TWO_ARMS, {"study.shifts": [1], "study.seeds": [1], "study.only": "plain"})
    assert "shift_1" in results(out)["plain.seed1"]["scores"]
    assert all(files(out)[path] == before[path] for path in out.glob("runs/*/metrics.jsonl"))


@pytest.mark.slow
def test_a_study_stopped_within_a_run_ends_as_an_unbroken_one(study, tmp_path, monkeypatch):
    keys = {"study.seeds": [0]}
    study(TWO_ARMS, keys | {"study.only": "plain"}, out="whole")
    with monkeypatch.context() as patch:
        patch.setattr(ObjectiveLearner, "commit", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert not study(TWO_ARMS, keys)["finished"]
    assert os.listdir(tmp_path / "out/runs") == ["plain.seed0"]
    assert not results(tmp_path / "out")
    with pytest.raises(mte.UserError, match="holds a different run"):
        study(TWO_ARMS, keys | {"optimizer.lr": 0.5}, dry_run=True)
    assert study(TWO_ARMS, keys | {"study.only": "plain"})["finished"]
    weights = "runs/plain.seed0/backbone/model.safetensors"
    assert (tmp_path / "out" / weights).read_bytes() == (tmp_path / "whole" / weights).read_bytes()


def test_tuning_never_opens_the_test_set_nor_trains_on_what_it_scores(study, monkeypatch):
    seen, train = [], study_runs.train_recipe

    def spy(recipe, out, source):
        seen.extend({s.name(i) for i in range(len(s))} for s in (source, recipe.data.val))
        return train(recipe, out, source=source)

    monkeypatch.setattr(study_runs, "train_recipe", spy)
    keys = {"study.held_out": 0.25, "study.seeds": [0], "study.only": "plain"}
    summary = study(TWO_ARMS, keys | {"data.val": "no/such/folder"})
    assert [len(names) for names in seen] == [summary["n_train"], summary["n_test"]] == [27, 9]
    assert not seen[0] & seen[1]


@pytest.mark.slow
def test_an_arm_gets_the_steps_that_fill_anothers_time(study, tmp_path):
    study(TWO_ARMS, {"study.seeds": [0]})
    for name, seconds in (("plain", 60), ("mte", 100)):
        timed = results(tmp_path / "out")[f"{name}.seed0"] | {"seconds": seconds}
        study_folder.StudyFolder(tmp_path / "out").write({}, {f"{name}.seed0": timed})
    study(TWO_ARMS + "  long: {mte.enabled: false, time_of: mte}", {"study.seeds": [0]})
    assert results(tmp_path / "out")["long.seed0"]["steps"] == 5  # 3 × 100 / 60


@pytest.mark.slow
def test_a_time_counts_that_another_command_recorded_meanwhile(study, tmp_path, monkeypatch):
    study(TWO_ARMS, {"study.seeds": [0]}, out="other")
    train, theirs = study_runs.train_recipe, results(tmp_path / "other")

    def lose_the_run(recipe, out, **options):
        if out.name not in theirs:
            return train(recipe, out, **options)
        result = theirs[out.name] | {"seconds": 100 if recipe.mte.enabled else 60}
        study_folder.StudyFolder(tmp_path / "out").write({}, {out.name: result})
        raise mte.UserError("Another run is writing to it.")

    monkeypatch.setattr(study_runs, "train_recipe", lose_the_run)
    with pytest.raises(mte.UserError, match="2 of 3 runs failed"):
        study(TWO_ARMS + "  long: {mte.enabled: false, time_of: mte}", {"study.seeds": [0]})
    assert results(tmp_path / "out")["long.seed0"]["steps"] == 5


@pytest.mark.slow
@pytest.mark.parametrize("other", [("Quick", "AVX2"), ("Slow", "AVX512")])
def test_paces_from_two_models_of_processor_are_not_compared(study, monkeypatch, other):
    keys = {"study.seeds": [0], "train.device": "cpu"}
    for arm, (model, instructions) in (("plain", ("Slow", "AVX2")), ("mte", other)):
        monkeypatch.setattr("torch.cpu.get_capabilities", {"cpu_name": model}.copy, raising=False)
        monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", instructions.__str__)
        summary = study(TWO_ARMS, keys | {"study.only": arm})
        assert f"{model} ({instructions})" in summary["hardware"][0]
    with pytest.raises(mte.UserError, match="from different hardware"):
        study(TWO_ARMS + "  long: {mte.enabled: false, time_of: mte}", keys)


@pytest.mark.slow
def test_a_run_that_diverges_does_not_hold_up_the_rest(study, tmp_path):
    text = "recipe: tiny/byol\nseeds: [0]\narms: {wild: {optimizer.lr: 1e30}, tame: {}}"
    with pytest.raises(mte.UserError, match=r"1 of 2 runs failed.*wild\.seed0"):
        study(text)
    assert list(results(tmp_path / "out")) == ["tame.seed0"]


@pytest.mark.slow
def test_an_untrained_arm_scores_the_start_and_local_weights_leave_no_path(study, tmp_path, data):
    mte.pretrain("tiny/supervised", QUICK | data, out=tmp_path / "start")
    text = """
recipe: tiny/supervised
seeds: [0]
scores: [knn, classifier]
settings: {views: {randaugment: 0, cutmix: 0, erasing: 0}, optimizer.lr: 3e-3}
arms: {start: {untrained: true}, tuned: {}}
"""
    study(text, {"backbone.weights": str(tmp_path / "start"), "train.steps": 40})
    done = results(tmp_path / "out")
    started = json.loads((tmp_path / "out/runs/tuned.seed0/summary.json").read_text())["knn_start"]
    assert done["start.seed0"]["scores"]["knn"] == started
    assert done["tuned.seed0"]["scores"]["classifier"] > 55  # chance is 33
    assert str(tmp_path) not in json.dumps(done)


@pytest.mark.slow
def test_fine_tuned_and_fused_scores_are_those_of_eval_and_analyze(study, tmp_path, data):
    keys = {"label_fraction": 0.5, "train.steps": 5}
    more = f"scores: [knn, finetune, fused]\nfinetune: {json.dumps(keys)}"
    study(TWO_ARMS + more, {"study.seeds": 1})
    done = {name: result["scores"] for name, result in results(tmp_path / "out").items()}
    (plain,) = (scores for name, scores in done.items() if name != "mte.seed1")
    assert plain["fused"] == plain["knn"]

    run, sources = (
        tmp_path / "out/runs/mte.seed1",
        {"train": data["data.train"], "test": data["data.val"]},
    )
    tuned = mte.evaluate("finetune", run, keys | {"seed": 1}, **sources)
    assert done["mte.seed1"]["finetune"] == tuned["top1"]
    analysis = mte.analyze(run, {"shifts": [], "sizes": []}, **sources)
    assert done["mte.seed1"]["fused"] == pytest.approx(analysis["tokens"]["knn"]["fused"], abs=0.01)


@pytest.mark.parametrize(
    ("more", "keys", "cause"),
    [
        ("finetune: {label_fraction: 0.5}", {}, "not among the `scores`"),
        ("scores: [finetune]\nfinetune: {labels: 0.5}", {}, "Unknown key 'labels'"),
        ("  c: {train.batch_size: 99}", {}, r"In c\.seed0"),
        ("  c: {mte.ten: false, time_of: mte}", {}, "same settings"),
        ("sizes: [20]", {}, "Use 16 or 24"),
        ("scores: [classifier]", {}, "Only supervised"),
        ("classes: 4", {}, "has 3 classes"),
        ("", {"data.val": None}, "data.val=SOURCE"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_any_starts(study, tmp_path, more, keys, cause):
    with pytest.raises(mte.UserError, match=cause):
        study(TWO_ARMS + more, keys)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_holds_something_else_is_left_alone(study, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/table.md").write_text("mine")
    with pytest.raises(mte.UserError, match="is not a study"):
        study(TWO_ARMS)
    assert files(tmp_path / "out") == {tmp_path / "out/table.md": b"mine"}


def test_every_split_gives_the_same_classes(data):
    chosen = [some_classes(open_source(path), 2) for path in data.values()]
    assert [len(source) for source in chosen] == [24, 20]
    assert set(chosen[0].labels) == set(chosen[1].labels)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mte", "ablations", "position", "position_dino"])
def test_every_run_of_a_cifar_study_can_be_built(name, tmp_path):
    images = write_classes(tmp_path / "images", "ab", 4, seed=0)
    keys = {"data.train": images, "data.val": images, "train.batch_size": 4}
    plan = mte.study(ROOT / f"studies/{name}.yaml", keys, out=tmp_path / "out", dry_run=True)
    assert all(row["seeds_left"] == [0, 1, 2] for row in plan["rows"])
    assert not (tmp_path / "out").exists()
