import logging
import math
from functools import partial

import pytest
import torch

import mte
from mte.core.objective import Setting
from mte.learner.health import feature_health
from mte.objectives.dino import Dino, DinoConfig
from mte.recipe.loading import load_recipe
from mte.workflows.pretrain.training import train_recipe

DEMO_DATA = ["data.train=builtin:fashion-mnist#test", "data.workers=0"]


@pytest.fixture
def collapses(caplog):
    caplog.set_level(logging.WARNING, "mte")
    return lambda: [message for message in caplog.messages if "Collapse" in message]


def test_figures_of_known_features():
    assert feature_health(torch.eye(5, 9))["rankme"] == pytest.approx(5)
    assert feature_health(torch.eye(5, 9))["feature_spread"] == pytest.approx(1)
    constant = feature_health(torch.ones(20, 9))
    assert constant == pytest.approx({"feature_spread": 0, "rankme": 1}, abs=1e-4)
    features = torch.randn(30, 7)
    shares = (values := torch.linalg.svdvals(features)) / values.sum()
    rankme = math.exp(-(shares * shares.log()).sum())
    assert feature_health(features)["rankme"] == pytest.approx(rankme, rel=1e-5)


def test_uniform_teacher(quick, collapses, tmp_path):
    mte.pretrain(
        "tiny/dino", [*quick, "train.steps=5", "objective.teacher_temperature=50"], out=tmp_path
    )
    (warning,) = collapses()
    assert "uniform teacher" in warning
    assert "Lower objective.teacher_temperature (now 50.0)" in warning


def test_constant_embedding(quick, collapses, tmp_path):
    start = train_recipe(load_recipe("tiny/byol", quick), tmp_path / "start").encoder
    start.backbone.norm.weight.data.zero_()
    start.backbone.norm.bias.data.fill_(1)
    recipe = load_recipe("tiny/byol", [*quick, "train.steps=5", "optimizer.freeze.backbone=1"])
    train_recipe(recipe, tmp_path / "run", start=start)
    (warning,) = collapses()
    assert "constant embedding" in warning
    assert "Lower optimizer.lr" in warning


def test_dominant_prototype():
    dino = Dino(DinoConfig(prototypes=64), Setting(8, None, 0))
    targets = partial(dino.centre.probabilities, temperature=0.04)
    health = dino.target_health(targets(torch.eye(64)[:1].expand(2, 32, 64)))
    assert list(dino.symptoms(health)) == ["dominant prototype"]
    health = dino.target_health(targets(torch.eye(64).view(2, 32, 64)))
    assert health["prototypes_in_use"] == 1
    assert not dino.symptoms(health)


@pytest.mark.parametrize("objective", ["dino", "moby"])
def test_a_healthy_run_gets_no_warning(objective, collapses, records, tmp_path):
    mte.pretrain(f"tiny/{objective}", DEMO_DATA, out=tmp_path)
    assert not collapses()
    if objective == "moby":  # its loss rises as real keys replace the random ones
        assert (
            max(record["loss"] for record in records(tmp_path)[5:]) > records(tmp_path)[0]["loss"]
        )
