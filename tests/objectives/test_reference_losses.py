"""Losses, gradients and state against figures from the authors' own code, in float64."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mte.core.batch import Batch
from mte.core.objective import MaskedPatches, Setting
from mte.objectives import find_objective

REFERENCE = json.loads((Path(__file__).parent / "reference_losses.json").read_text())
KEEP, SKIP = torch.tensor(True), torch.tensor(False)


def make(name, **options):
    objective_type, config = find_objective({"name": name, **options})
    return objective_type(config, Setting(dim=8, classes=5, seed=0)).double()


def target_of(objective, output):
    inputs = objective.pass_inputs(Batch(torch.empty(2), None, None, 0, range(1)), 0.0)
    return objective.target(output, SimpleNamespace(inputs=inputs), 0.0)


def step_on(objective, *outputs, keep=KEEP):
    """Commit a step whose passes had these outputs of the teacher."""
    passes = [objective.observe(x, target_of(objective, x)) for x in outputs]
    objective.commit(keep, **{name: torch.stack([p[name] for p in passes]) for name in passes[0]})


def tensor(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def assert_loss(loss, inputs, value, grad_norm, tolerance=1e-7):
    assert loss.item() == pytest.approx(value, abs=tolerance)
    (gradient,) = torch.autograd.grad(loss, inputs)
    assert gradient.norm().item() == pytest.approx(grad_norm, abs=tolerance)


def at_temperature(objective, step):
    change = {"teacher_temperature": step["teacher_temperature"]}
    objective.config = objective.config.model_copy(update=change)


def test_dino():
    dino = make("dino", prototypes=5)
    for step in REFERENCE["dino"]["steps"]:
        at_temperature(dino, step)
        student = tensor(step["student_logits"], grad=True)
        target = target_of(dino, tensor(step["teacher_logits"]))
        assert_loss(dino.image_loss(student, target), student, step["loss"], step["grad_norm"])
        step_on(dino, tensor(step["teacher_logits"]))
        np.testing.assert_allclose(dino.centre.value, step["center_after"], atol=1e-8)


def test_ibot_including_a_step_with_nothing_masked():
    ibot = make("ibot", prototypes=5)
    passes_logits_through = SimpleNamespace(bottleneck=lambda x: x, prototypes=lambda x: x[0])
    steps = REFERENCE["ibot"]["steps"]
    assert not np.any(steps[1]["mask"])
    for step in steps:
        at_temperature(ibot, step)
        target = target_of(ibot, tensor(step["teacher_logits"]))
        loss = ibot.image_loss(tensor(step["student_logits"]), target)
        assert loss.item() == pytest.approx(step["global_loss"], abs=1e-7)

        masked = MaskedPatches.of(np.array(step["mask"], dtype=bool), torch.device("cpu"))
        teacher = tensor(step["teacher_patch_logits"]).flatten(0, 1)
        student = tensor(step["student_patch_logits"], grad=True)
        temperature = step["teacher_temperature"]
        target, observed = ibot.patch_target(passes_logits_through, teacher, masked, temperature)
        loss = ibot.patch_loss(masked.select(student.flatten(0, 1)), masked, target)
        # The mask's weights are float32.
        assert_loss(loss, student, step["patch_loss"], step["patch_grad_norm"], tolerance=1e-6)

        observed |= ibot.observe(tensor(step["teacher_logits"]), None)
        ibot.commit(KEEP, **{name: value[None] for name, value in observed.items()})
        np.testing.assert_allclose(ibot.centre.value, step["center_after"], atol=1e-8)
        np.testing.assert_allclose(ibot.patch_centre.value, step["patch_center_after"], atol=1e-8)


def test_mocov3():
    case, moco = REFERENCE["mocov3"], make("mocov3")
    predictions = tensor(case["predictions"], grad=True)
    loss = moco.image_loss(predictions, moco.target(tensor(case["keys"]), None, 0.0))
    assert_loss(loss, predictions, case["loss"], case["grad_norm"])


def test_moby():
    moby = make("moby", queue_length=4, output_dim=5)
    moby.queues.copy_(F.normalize(tensor(REFERENCE["moby"]["initial_queues"]), dim=-1))
    for step in REFERENCE["moby"]["steps"]:
        predictions = tensor(step["predictions"], grad=True)
        loss = moby.image_loss(predictions, moby.target(tensor(step["keys"]), None, 0.0))
        assert_loss(loss, predictions, step["loss"], step["grad_norm"])
        step_on(moby, tensor(step["keys"]))


@pytest.mark.parametrize("length", [1, 3, 7, 20])
def test_moby_queues_of_any_length_hold_the_newest_keys(length):
    moby = make("moby", queue_length=length, output_dim=3)
    history = [moby.queues.clone()]
    for _ in range(3):
        passes = torch.randn(2, 2, 2, 3).double()
        history.extend(F.normalize(passes, dim=-1))
        step_on(moby, *passes)
    assert torch.equal(moby.queues, torch.cat(history, dim=1)[:, -length:])


@pytest.mark.parametrize("views", [2, 5])
def test_byol_equals_its_formula(views):
    byol = make("byol")
    predictions = torch.randn(views, 3, 4, dtype=torch.float64, requires_grad=True)
    projections = torch.randn(2, 3, 4, dtype=torch.float64)
    literal = 0
    for student, teacher, image in np.ndindex(views, 2, 3):
        if student != teacher:
            p, z = predictions[student, image], projections[teacher, image]
            literal = literal + (2 - 2 * p @ z / (p.norm() * z.norm())) / (3 * (views - 1))
    gradient = torch.autograd.grad(literal, predictions)[0]
    loss = byol.image_loss(predictions, byol.target(projections, None, 0.0))
    assert_loss(loss, predictions, literal.item(), gradient.norm().item())


@pytest.mark.parametrize("soft", [False, True])
def test_supervised_distils_only_into_other_outputs(soft):
    supervised = make("supervised", label_smoothing=0.0)
    fused, other = (torch.randn(1, 4, 5).double().requires_grad_() for _ in range(2))
    labels = torch.rand(4, 5).double().softmax(-1) if soft else torch.tensor([0, 3, 4, 1])
    weights = labels if soft else F.one_hot(labels, 5)
    target = supervised.target(fused.detach(), SimpleNamespace(labels=labels), 0.0)
    for logits in (fused, other):
        p, q = logits.softmax(-1), fused.detach().softmax(-1)
        literal = -(weights * p.log()).sum() / 4
        if logits is other:
            literal = literal + (q * (q / p).log()).sum() / 4
        gradient = torch.autograd.grad(literal, logits)[0]
        loss = supervised.image_loss(logits, target)
        assert_loss(loss, logits, literal.item(), gradient.norm().item())


@pytest.mark.parametrize(
    "options", [{"name": "dino", "prototypes": 4}, {"name": "moby", "output_dim": 4}]
)
def test_a_skipped_step_leaves_no_trace(options):
    skipped, clean = make(**options), make(**options)
    clean.load_state_dict(skipped.state_dict())
    step_on(skipped, torch.full((2, 3, 4), torch.nan).double(), keep=SKIP)
    output = torch.randn(2, 3, 4).double()
    for objective in (skipped, clean):
        step_on(objective, output)
    torch.testing.assert_close(skipped.state_dict(), clean.state_dict(), rtol=0, atol=0)
