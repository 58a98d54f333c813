"""Work that is shared, kept or skipped because it is frozen changes nothing but the time."""

import signal
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import mte
from mte.backbones.block import Block
from mte.engine.parallel.launch import Processes
from mte.learner.learner import ObjectiveLearner
from mte.learner.reuse import Trunk
from mte.recipe.loading import load_recipe
from mte.workflows.pretrain.assembly import assemble
from tests.engine.launching import assert_same_run

FROZEN = ["backbone.depth=3", "optimizer.frozen_blocks=2", "optimizer.eps=1e-3", "train.steps=9"]
LATE = "mte.cls_entry=first_trained_block"


@pytest.fixture
def images_through_blocks(monkeypatch):
    count, forward = Counter(), Block.forward

    def counting(block, x, *arguments):
        count["images"] += len(x)
        return forward(block, x, *arguments)

    monkeypatch.setattr(Block, "forward", counting)
    return lambda: count.pop("images")


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("simclr", ["views.pool=3", LATE, "backbone.position=cpe"]),
        ("dino", [LATE, "backbone.position=lape,rope"]),
        ("ibot", ["views.pool=2", "mte.cls_tokens=0"]),
        ("distill", ["views.pool=2", "teacher.weights={model}"]),
    ],
    ids=str,
)
def test_a_run_is_the_same_without_it(
    recipe, keys, quick, model, images_through_blocks, tmp_path, monkeypatch, caplog
):
    keys = [*quick, *FROZEN, *(key.format(model=model) for key in keys)]
    mte.pretrain(f"tiny/{recipe}", keys, out=tmp_path / "reusing")
    assert "saves no time" not in caplog.text
    fewer = images_through_blocks()
    monkeypatch.setattr(ObjectiveLearner, "reuse_frozen_work", lambda *_: False)
    mte.pretrain(f"tiny/{recipe}", keys, out=tmp_path / "plain")
    assert fewer < 0.9 * images_through_blocks()
    assert_same_run(tmp_path / "reusing", tmp_path / "plain")


@pytest.mark.parametrize(
    "keys",
    [
        [],  # auxiliary tokens pass through the frozen blocks
        [LATE, "backbone.drop_path=0.3"],
        [LATE, "backbone.stem=conv"],
    ],
    ids=str,
)
def test_work_that_would_differ_is_done_again(keys, quick, images_through_blocks, caplog):
    recipe = load_recipe("tiny/dino", [*quick, *FROZEN, "views.pool=2", *keys])
    run = assemble(recipe, Processes(torch.device("cpu")))
    assert "saves no time" in caplog.text
    run.learner.run_pass(batch := next(run.loader.batches(0, 1)), 0.0)
    views = 2 * recipe.views.global_count + recipe.views.local_count
    assert images_through_blocks() == views * len(batch.places) * recipe.backbone.depth


@pytest.mark.slow
def test_a_continued_run_reuses_its_own_frozen_blocks_and_not_a_changed_models(
    quick, make_encoder, tmp_path
):
    def stop(record):
        if record["step"] == 1:
            signal.raise_signal(signal.SIGTERM)

    (encoder := make_encoder(depth=3)).save(tmp_path / "start")
    keys = [*quick, *FROZEN[1:], "views.pool=2", LATE, f"backbone.weights={tmp_path / 'start'}"]
    mte.pretrain("tiny/simclr", keys, out=tmp_path / "whole")
    assert not mte.pretrain("tiny/simclr", keys, out=tmp_path / "run", callback=stop)["finished"]
    encoder.backbone.patch_embed.proj.weight.data.neg_()
    encoder.save(tmp_path / "start")
    mte.pretrain("tiny/simclr", [*keys, "train.accept_changes=true"], out=tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_the_cache_keeps_within_its_limit():
    worked = []

    def work(images, blocks):
        worked.extend(images.tolist())
        return images.float()

    trunk = Trunk(SimpleNamespace(encode_first=work), blocks=1, view_count=10, limit=3 * 4)
    for ids in ([7, 2, 0], [2, 7, 1], [1, 9, 0]):
        batch = mte.Batch(torch.tensor([ids]), None, None, 0, range(3), np.array([ids]))
        assert trunk.work_on(batch, nullcontext).rows.tolist() == ids
    assert worked == [7, 2, 0, 7, 1, 9]


def test_a_pooled_view_is_the_same_whenever_it_is_drawn(quick):
    loader = assemble(
        load_recipe("tiny/simclr", [*quick, "views.pool=3"]), Processes(torch.device("cpu"))
    ).loader
    seen = {}
    for batch in loader.batches(0, 24):
        assert (batch.view_ids[0] != batch.view_ids[1]).all()
        for number, view in zip(batch.view_ids.flat, batch.global_views.flatten(0, 1), strict=True):
            torch.testing.assert_close(seen.setdefault(number, view), view, atol=1e-4, rtol=0)
    assert sorted(seen) == list(range(24 * 3))
    assert len({round(view.sum().item(), 2) for view in seen.values()}) == 24 * 3


def test_tokens_that_enter_late_leave_the_rest_alone_and_are_not_those_from_the_input(make_encoder):
    backbone, images = make_encoder(depth=3).backbone, torch.randn(2, 3, 16, 16)
    tokens = torch.randn(2, backbone.dim)
    early, late = (backbone.encode(images, extra=mte.ExtraTokens(tokens, entry=n)) for n in (0, 2))
    torch.testing.assert_close(late.patches, backbone.encode(images).patches)
    assert not torch.allclose(early.extra, late.extra, atol=1e-3)


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_part_gets_no_gradient_while_it_is_frozen(recomputed, quick, tmp_path, monkeypatch):
    needed, forward = [], Block.forward

    def watching(block, *arguments):
        output = forward(block, *arguments)
        needed.append(output.requires_grad)
        return output

    monkeypatch.setattr(Block, "forward", watching)
    keys = [
        "train.steps=4",
        "optimizer.freeze.backbone=0.5",
        "mte.enabled=false",
        "backbone.depth=1",
    ]
    mte.pretrain(
        "tiny/simclr", [*quick, *keys, f"train.activation_checkpointing={recomputed}"], out=tmp_path
    )
    assert needed == [False, False, True, True]


@pytest.mark.parametrize("held", [False, True])
def test_a_frozen_batch_norm_can_hold_its_statistics(held, quick, tmp_path):
    keys = [
        "backbone.stem=conv",
        "optimizer.freeze.backbone=1",
        f"optimizer.freeze_statistics={held}",
    ]
    mte.pretrain("tiny/dino", [*quick, *keys], out=tmp_path)
    saved = load_file(tmp_path / "checkpoints/step-00000003.safetensors")
    for network in ("student", "teacher"):
        assert saved[f"{network}.backbone.patch_embed.proj.1.running_mean"].any() != held
