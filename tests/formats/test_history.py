"""New keys, changed defaults and retuned recipes must strand nothing."""

import json
import shutil
from pathlib import Path

import pytest

import mte
from mte.objectives.dino import Dino, DinoConfig
from mte.recipe import catalogue, history
from mte.recipe.history import Origin
from mte.recipe.loading import load_recipe
from mte.workflows.evaluate import evaluate
from tests.formats.commands import EVALUATED, RUNS

RELEASE = Path(__file__).parent / "v1"
RECIPES = json.loads((RELEASE / "recipes.json").read_text())


def assert_reads_as_in_the_first_release(name):
    identity = load_recipe(name, origin=Origin(edition=1)).identity({})
    fixed = {key: value for key, value in RECIPES[name].items() if key in identity.values}
    identity.check(fixed, "See mte/recipe/history.py, since this would strand a run")


@pytest.mark.parametrize("name", RECIPES)
def test_a_released_recipe_gives_a_released_run_the_same_settings(name):
    assert_reads_as_in_the_first_release(name)


class Grown(DinoConfig):
    new_key: int = 1


class Changed(DinoConfig):
    centre_momentum: float = 0.5


def test_a_changed_default_fails_that_test_until_it_is_recorded(monkeypatch):
    monkeypatch.setattr(Dino, "config_type", Changed)
    with pytest.raises(mte.UserError, match=r"centre_momentum: 0\.9 there, 0\.5 now"):
        assert_reads_as_in_the_first_release("tiny/dino")
    monkeypatch.setitem(history.EARLIER_DEFAULTS[1], "objective.centre_momentum", 0.9)
    assert_reads_as_in_the_first_release("tiny/dino")
    assert_reads_as_in_the_first_release("tiny/byol")  # which has no such key
    assert load_recipe("tiny/dino").objective["centre_momentum"] == 0.5


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """A copy of the shipped recipes, to retune, and of the release's folders, to work in."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "v1") / "commands")
    copy = shutil.copytree(catalogue._SHIPPED, tmp_path / "recipes")
    monkeypatch.setattr(catalogue, "_SHIPPED", copy)
    return copy


@pytest.mark.parametrize("run", ["runs/dino", "begun today"])
def test_a_run_outlives_a_new_key_and_a_retuned_recipe(run, shipped, monkeypatch):
    recipe, keys = RUNS["dino"]
    if run == "begun today":
        mte.pretrain(recipe, keys, out=run)
    monkeypatch.setattr(Dino, "config_type", Grown)
    base = shipped / "tiny/_shared.yaml"
    base.write_text(base.read_text() + "seed: 5\nobjective: {new_key: 3}\n")

    assert mte.pretrain(recipe, keys, out=run)["finished"]
    for out, values in ((run, (0, 1)), ("new", (5, 3))):
        plan = mte.pretrain(recipe, keys, out=out, dry_run=True)["recipe"]
        assert (plan["seed"], plan["objective"]["new_key"]) == values
    with pytest.raises(mte.UserError, match=r"new_key: 1 there, 2 now"):
        mte.pretrain(recipe, [*keys, "objective.new_key=2"], out=run)


def test_a_study_outlives_them_too(shipped, monkeypatch):
    Path("dino.yaml").write_text("recipe: tiny/dino\nheld_out: 0.5\nseeds: [0]\narms: {a: {}}")
    first = mte.study("dino.yaml", RUNS["dino"][1], out="new")
    monkeypatch.setattr(Dino, "config_type", Grown)
    (shipped / "tiny/dino.yaml").write_text("base: tiny/byol")
    assert mte.study("dino.yaml", RUNS["dino"][1], out="new") == first


def test_an_evaluation_outlives_a_new_key(shipped, monkeypatch):
    class GrownKnn(evaluate.KnnConfig):
        new_key: int = 1

    monkeypatch.setitem(evaluate._CONFIGS, "knn", GrownKnn)
    with pytest.raises(mte.UserError, match="new_key: 1 there, 2 now"):
        mte.evaluate("knn", overrides=["new_key=2"], out="evaluations/knn", **EVALUATED)
    mte.evaluate("knn", out="evaluations/knn", **EVALUATED)


def test_a_folder_from_a_later_edition_is_refused(shipped):
    path = Path("runs/dino/run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"origin": {"edition": 99}}))
    with pytest.raises(mte.UserError, match="newer version"):
        mte.pretrain(*RUNS["dino"], out="runs/dino")
