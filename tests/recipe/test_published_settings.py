"""The `imagenet/…` recipes against the papers' tables, at every epoch."""

import math

import pytest

from mte.engine.schedules import Schedules
from mte.objectives import find_objective
from mte.recipe.catalogue import shipped_recipes
from mte.recipe.loading import load_recipe

IMAGES = 1_281_167
# Epochs, batch, peak and final rate, warm-up epochs, first and final decay, momentum.
SCHEDULES = {
    "dino_vits": (100, 512, 1e-3, 1e-6, 10, 0.04, 0.4, 0.996),
    "dino_vits_300ep": (300, 1024, 2e-3, 1e-6, 10, 0.04, 0.4, 0.996),
    "dino_vitb": (400, 1024, 3e-3, 1e-6, 10, 0.04, 0.4, 0.996),
    "ibot_vits": (800, 1024, 2e-3, 1e-6, 10, 0.04, 0.4, 0.996),
    "mocov3_vits": (300, 4096, 2.4e-3, 0, 40, 0.1, 0.1, 0.99),
    "byol_vits": (300, 4096, 1.6e-3, 0, 40, 0.03, 0.03, 0.99),
    "moby_deits": (300, 512, 1e-3, 5e-6, 5, 0.05, 0.05, 0.99),
    "moby_swint": (300, 512, 1e-3, 5e-6, 5, 0.05, 0.05, 0.99),
    "lejepa_vits": (100, 512, 5e-4, 5e-7, 1, 0.05, 0.05, None),
    "vicreg_resnet50": (1000, 2048, 1.6, 1.6e-3, 10, 1e-6, 1e-6, None),
    "mae_vitb": (1600, 4096, 2.4e-3, 0, 40, 0.05, 0.05, None),
}
# Prototypes, final temperature and its warm-up epochs, frozen epochs, learnt gain, local views.
SELF_DISTILLATION = {
    "dino_vits": (65536, 0.04, 1, 1, False, 8),
    "dino_vits_300ep": (65536, 0.07, 30, 1, True, 8),
    "dino_vitb": (65536, 0.07, 50, 3, False, 10),
    "ibot_vits": (8192, 0.07, 30, 1, True, 10),
}
# Clipping, drop-path, smallest global crop, resampling.
OTHER = {
    "dino_vits": ((3.0, "tensor"), 0.1, 0.4, "bicubic"),
    "dino_vits_300ep": ((3.0, "tensor"), 0.1, 0.4, "bicubic"),
    "dino_vitb": ((0.3, "tensor"), 0.1, 0.25, "bicubic"),
    "ibot_vits": ((3.0, "tensor"), 0.1, 0.25, "bicubic"),
    "mocov3_vits": (None, 0, 0.08, "bilinear"),
    "byol_vits": (None, 0, 0.08, "bilinear"),
    "moby_deits": ((5.0, "model"), 0.2, 0.08, "bilinear"),
    "moby_swint": ((5.0, "model"), 0.2, 0.08, "bilinear"),
    "lejepa_vits": (None, 0.1, 0.3, "bicubic"),
    "vicreg_resnet50": (None, 0, 0.08, "bicubic"),
    "mae_vitb": (None, 0, 0.2, "bicubic"),
}


def cosine(first, final, progress):
    return final + (first - final) * (1 + math.cos(math.pi * progress)) / 2


def test_the_tables_cover_every_recipe():
    shipped = {name for name in shipped_recipes() if name.startswith("imagenet/")}
    assert shipped == {f"imagenet/{name}" for name in (*SCHEDULES, "dinov2_vits")}


def test_dinov2_which_counts_in_steps():
    recipe = load_recipe("imagenet/dinov2_vits")
    optimizer, (_, config) = recipe.optimizer, find_objective(recipe.objective)
    schedules = Schedules(optimizer, recipe.teacher, recipe.train.batch_size, recipe.train.steps)
    assert (recipe.train.steps, recipe.train.batch_size) == (125_000, 1024)
    assert (schedules.warmup_steps, schedules.lr(12_500), schedules.momentum(0)) == (
        12_500,
        4e-3,
        0.992,
    )
    assert config.teacher_temperature_at(18_750 / 125_000) == pytest.approx(0.055)
    assert (config.prototypes, config.learn_gain, config.balancing) == (65536, True, "centring")
    assert (optimizer.freeze, optimizer.lr_scale) == (
        {"prototypes": 0.01},
        {"patch_embedding": 0.2},
    )
    assert (optimizer.layer_decay, recipe.backbone.drop_path, optimizer.clip) == (0.9, 0.3, 3)
    assert (recipe.views.local_count, recipe.views.local_scale) == (8, (0.05, 0.32))


@pytest.mark.parametrize("name", SCHEDULES)
def test_rate_decay_and_momentum(name):
    epochs, batch, peak, final, warmup, decay, final_decay, momentum = SCHEDULES[name]
    recipe, per_epoch = load_recipe(f"imagenet/{name}"), IMAGES // batch
    total = recipe.train.total_steps(per_epoch)
    assert (recipe.train.batch_size, total) == (batch, epochs * per_epoch)
    schedules = Schedules(recipe.optimizer, recipe.teacher, batch, total)
    for epoch in range(epochs):
        rate = cosine(peak, final, (epoch - warmup) / (epochs - warmup))
        rate = peak * epoch / warmup if epoch < warmup else rate
        step, progress = epoch * per_epoch, epoch / epochs
        assert schedules.lr(step) == pytest.approx(rate)
        assert schedules.weight_decay(step) == pytest.approx(cosine(decay, final_decay, progress))
        if momentum:
            assert schedules.momentum(step) == pytest.approx(cosine(momentum, 1, progress))


@pytest.mark.parametrize("name", SELF_DISTILLATION)
def test_temperatures_and_prototypes(name):
    prototypes, final, warmup, frozen, gain, local_views = SELF_DISTILLATION[name]
    recipe, epochs = load_recipe(f"imagenet/{name}"), SCHEDULES[name][0]
    _, config = find_objective(recipe.objective)
    assert (config.prototypes, config.learn_gain) == (prototypes, gain)
    assert (config.student_temperature, recipe.views.local_count) == (0.1, local_views)
    assert recipe.optimizer.freeze["prototypes"] * epochs == pytest.approx(frozen)
    for epoch in range(epochs):
        expected = 0.04 + (final - 0.04) * min(1, epoch / warmup)
        assert config.teacher_temperature_at(epoch / epochs) == pytest.approx(expected)


@pytest.mark.parametrize("name", OTHER)
def test_clipping_and_views(name):
    recipe = load_recipe(f"imagenet/{name}")
    optimizer, views = recipe.optimizer, recipe.views
    clipping = optimizer.clip and (optimizer.clip, optimizer.clip_per)
    found = clipping, recipe.backbone.drop_path, views.global_scale[0], views.interpolation
    assert found == OTHER[name]
    assert recipe.mte.enabled == (name not in ("mae_vitb", "lejepa_vits"))
    assert recipe.data.framing == "centre"
    assert recipe.objective.get("temperature") == (0.2 if name.startswith("mo") else None)


def test_what_is_particular_to_moco():
    recipe = load_recipe("imagenet/mocov3_vits")
    assert (recipe.backbone.heads, recipe.backbone.position) == (12, ("sincos",))
    assert (recipe.optimizer.no_decay, recipe.optimizer.freeze) == ((), {"patch_embedding": 1})


def test_lightlys_row_for_cifar():
    recipe = load_recipe("cifar10/simclr_resnet18")
    optimizer, train = recipe.optimizer, recipe.train
    first_rate = Schedules(optimizer, recipe.teacher, train.batch_size, 1000).lr(0)
    assert (train.epochs, train.batch_size, first_rate) == (200, 512, 0.24)
    assert (optimizer.name, optimizer.momentum, optimizer.weight_decay) == ("sgd", 0.9, 5e-4)
    assert (recipe.objective["temperature"], recipe.views.blur) == (0.5, (0, 0, 0))
    assert (recipe.backbone.args["stem_type"], recipe.mte.enabled) == ("small", False)
