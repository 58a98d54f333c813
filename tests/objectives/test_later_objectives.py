"""SimCLR against lightly, DINOv2 against its authors' figures, distillation against a formula."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightly.loss import NTXentLoss

import mte
from mte.core.objective import Setting
from mte.learner.learner import build_learner
from mte.learner.teachers import FrozenTeacher
from mte.multitoken.config import MultiTokenConfig
from mte.multitoken.readout import MultiTokenReadout
from mte.objectives import find_objective
from mte.objectives.dinov2 import koleo, sinkhorn

REFERENCE = json.loads((Path(__file__).parent / "reference_dinov2.json").read_text())


def make(name, batch_size=None, **options):
    objective_type, config = find_objective({"name": name, **options})
    return objective_type(config, Setting(8, None, 0, batch_size=batch_size))


def test_simclr_is_lightlys_loss_in_value_and_gradient():
    outputs = torch.randn(2, 7, 5, dtype=torch.float64, requires_grad=True)
    ours = make("simclr", temperature=0.3).image_loss(outputs, outputs)
    theirs = NTXentLoss(temperature=0.3)(*outputs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, outputs)[0] for loss in (ours, theirs)))


@pytest.mark.parametrize("name", ["simclr", "vicreg", "lejepa"])
def test_no_gradient_goes_into_another_outputs_target(name, make_encoder):
    objective = make(name, hidden_dim=8, output_dim=5)
    outputs = {key: torch.randn(3, 4, 5, requires_grad=True) for key in ("fused", "global")}
    readout = MultiTokenReadout(MultiTokenConfig(), make_encoder().backbone, (2, 2), seed=0)
    student = SimpleNamespace(encode=lambda *_: None, project=lambda _: outputs, readout=readout)
    batch = mte.Batch(torch.empty(2, 4), None, None, 0, range(4))
    batch.inputs.update(objective.pass_inputs(batch, 0.0))
    losses = objective.pass_losses(SimpleNamespace(batch=batch, progress=0.0, student=student))
    losses["global"].backward()
    assert outputs["fused"].grad is None
    assert outputs["global"].grad.abs().sum((1, 2)).all()  # the local view learns too


def test_koleo_is_the_authors():
    case = REFERENCE["koleo"]
    features = torch.tensor(case["features"], dtype=torch.float64, requires_grad=True)
    (loss := koleo(features)).backward()
    assert loss.item() == pytest.approx(case["loss"], abs=1e-7)
    assert features.grad.norm().item() == pytest.approx(case["gradient_norm"], abs=1e-6)


def test_sinkhorn_is_the_authors_and_takes_no_rows_or_huge_ones():
    case = REFERENCE["sinkhorn"]
    logits = torch.tensor(case["teacher_logits"]) / case["teacher_temperature"]
    np.testing.assert_allclose(sinkhorn(logits), case["targets"], atol=1e-6)
    np.testing.assert_allclose(sinkhorn(logits + 200), case["targets"], atol=1e-4)
    assert sinkhorn(logits[:0]).shape == (0, 5)


def test_dinov2_masks_half_the_views_over_the_whole_range_however_the_batch_is_split():
    dinov2 = make("dinov2", batch_size=8)

    def masks(places):
        batch = mte.Batch(torch.empty(2, len(places), 1, 1, 1), None, None, 3, places)
        return dinov2.choose_mask(batch, (20, 20))

    whole = masks(range(8))
    assert np.array_equal(whole, np.concatenate([masks(range(3)), masks(range(3, 8))], 1))
    shares = np.sort(whole.mean(-1), None)
    assert not shares[:8].any()
    np.testing.assert_allclose(shares[8:], 0.125 + 0.05 * np.arange(8), atol=0.027)


def test_dinov2_centres_patches_on_the_masked_ones_alone():
    dinov2, logits = make("dinov2", prototypes=4), torch.randn(2, 3, 4)
    hidden = np.array([[[1, 0, 0], [0, 1, 1]]], bool)
    for mask in (hidden, np.zeros_like(hidden)):  # a step with none leaves the centre alone
        masked = mte.MaskedPatches.of(mask, torch.device("cpu"))
        _, observed = dinov2.patch_target(lambda x: x[0], logits, masked, 0.04)
        dinov2.commit(torch.tensor(True), patch_sums=observed["patch_sums"][None])
        torch.testing.assert_close(dinov2.patch_centre.value, 0.1 * logits[hidden[0]].mean(0))


def test_distillation_is_its_formula(make_encoder):
    student, teacher = make_encoder(size=16), make_encoder(size=32, seed=1, dim=24).eval()
    frozen = FrozenTeacher(teacher.backbone, teacher.preprocessing, student.preprocessing)
    learner = build_learner(
        student.backbone,
        {"name": "distill", "patch_weight": 0.5},
        MultiTokenConfig(enabled=False),
        image_size=(16, 16),
        classes=None,
        seed=0,
        frozen_teacher=frozen,
    )
    images, heads = torch.randn(5, 3, 16, 16), learner.student.heads
    batch = mte.Batch(images[None], None, None, 0, range(5))
    # The centres are then a tenth of the teacher's means.
    learner.commit(torch.tensor(True), [learner.run_pass(batch, 0.0).observed])

    own = student.backbone.encode(images)
    aim = teacher.backbone.encode(F.interpolate(images, 32, mode="bicubic", antialias=True))
    guess = F.linear(own.global_token, heads["global"][0].weight[0], heads["global"][0].bias[0])
    maps = F.interpolate(own.patches.mT.unflatten(2, own.grid), aim.grid, mode="bilinear")
    pairs = (guess, aim.global_token), (heads["patch"](maps.flatten(2).mT), aim.patches)
    terms = [
        1 - F.cosine_similarity(a, b - 0.1 * b.flatten(0, -2).mean(0), dim=-1).mean()
        for a, b in pairs
    ]
    torch.testing.assert_close(learner.run_pass(batch, 0.0).loss, terms[0] + 0.5 * terms[1])
