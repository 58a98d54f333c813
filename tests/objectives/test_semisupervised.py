"""The semi-supervised loss against its definition, written image by image."""

import pytest
import torch
import torch.nn.functional as F
from lightly.loss import NTXentLoss

from mte.core.batch import Batch
from mte.core.objective import Setting
from mte.objectives.semisupervised import Semisupervised, SemisupervisedConfig


def batch_of(labels, weight=0.5):
    views = torch.zeros(1, len(labels), 3, 4, 4)
    inputs = {"guess_weight": torch.tensor(weight)}
    return Batch(views, views, torch.tensor(labels), 0, range(len(labels)), inputs=inputs)


@pytest.fixture
def objective():
    return Semisupervised(SemisupervisedConfig(temperature=0.2), Setting(8, classes=3, seed=0))


@pytest.mark.parametrize("labels", [[0, -1, 2, -1, -1, -1], [-1] * 6, [0, 1, 2, 0, 1, 2]])
def test_the_loss_is_labels_plus_sure_guesses_plus_simclr(objective, labels):
    output = torch.randn(2, 6, 3 + 5)
    output[0, :, :3] = torch.tensor([[3.0, 1, 0], [0, 0.5, 0]]).repeat_interleave(3, 0)
    taught, guessed = [], []
    for label, logits in zip(labels, output[..., :3].unbind(1), strict=True):
        p = logits[0].softmax(0)
        aim = F.one_hot(torch.tensor(label), 3).float() if label >= 0 else p**2 / (p**2).sum()
        error = F.cross_entropy(logits, aim.expand(2, 3), label_smoothing=0.1)
        taught.append(error) if label >= 0 else guessed.append(0.5 * error * (p.max() > 0.7))
    expected = sum(sum(each) / len(each) for each in (taught, guessed) if each)
    expected += NTXentLoss(0.2)(*output[..., 3:])
    loss = objective.image_loss(output, objective.target(output, batch_of(labels), 0.5))
    torch.testing.assert_close(loss, expected)


def test_guesses_lean_to_a_class_that_is_guessed_less_often_than_labelled(objective):
    output, batch = torch.zeros(2, 6, 8), batch_of([0, 1, 2, -1, -1, -1])
    output[..., :3] = torch.tensor([0.8, 0.1, 0.1]).log()
    target = objective.target(output, batch, 0.5)
    assert target[0][3:].argmax(1).tolist() == [0] * 3
    assert target[0][3:].all()
    observed = {name: x[None] for name, x in objective.observe(output, target).items()}
    objective.commit(torch.tensor(True), **observed)
    assert not objective.target(output, batch, 0.5)[0][3:].any()  # 0.4 against 0.2 and 0.2
