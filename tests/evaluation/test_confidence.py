"""Calibration, the reference for unfamiliar images, and the choice of images to label."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mte.evaluation.calibration import sharpening
from mte.evaluation.familiarity import reference_of
from mte.evaluation.next_labels import most_useful


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("scale", [1e-4, 0.3, 1, 50])
def test_calibration_recovers_the_logits_from_which_labels_were_drawn(scale):
    true = 2 * torch.randn(20000, 6)
    labels = torch.multinomial(true.softmax(1), 1)[:, 0]
    assert sharpening(true * scale + 3 * scale, labels) * scale == pytest.approx(1, abs=0.04)


def test_thirty_right_answers_are_not_certainty_and_wrong_ones_keep_their_order():
    logits = 20 * torch.randn(30, 4)
    best, worst = logits.argmax(1), logits.argmin(1)
    clear = 1000.0 * F.one_hot(best, 4)
    sure = (clear * sharpening(clear, best)).softmax(1).amax(1)
    assert sure.tolist() == pytest.approx([1 - 0.75 / 32] * 30, abs=1e-4)
    unsure, named = (logits * sharpening(logits, worst)).softmax(1).max(1)
    assert unsure.max() < 0.3
    assert torch.equal(named, best)
    assert sharpening(torch.zeros(5, 4), best[:5]) == 1


def flagged(reference, features):
    return float((reference(features) > reference.limit).float().mean())


@pytest.mark.parametrize("count", [100, 5000])
def test_two_in_a_hundred_new_images_are_unfamiliar_and_the_reference_is_bounded(count):
    def draw(count):
        return 1 + 0.3 * torch.randn(count, 16)

    references = [reference_of(draw(count), np.full(count, -1), None) for _ in range(10)]
    assert np.mean([flagged(each, draw(2000)) for each in references]) == pytest.approx(0.02, 0.5)
    assert flagged(references[0], torch.randn(500, 16)) > 0.98
    assert len(references[0].examples) == min(count, 512)


def test_a_new_group_is_familiar_once_the_groups_are_known():
    features = (1 + 0.3 * torch.randn(160, 1, 16) + 0.02 * torch.randn(160, 5, 16)).flatten(0, 1)
    labels, groups = np.zeros(400, int), np.arange(400) // 5
    assert flagged(reference_of(features[:400], labels, groups), features[400:]) < 0.08
    for unknown in (None, labels, labels - 1):  # none, one for all, and all blank
        assert flagged(reference_of(features[:400], labels, unknown), features[400:]) > 0.9


def test_a_rare_class_stays_familiar():
    features, labels = 1 + 0.1 * torch.randn(5000, 16), np.full(5000, -1)
    features[:2, :8], labels[:2] = -1, 0
    assert flagged(reference_of(features, labels, None), features[:2]) == 0


@pytest.mark.parametrize("known", [0, 6])
def test_the_order_is_that_of_literal_greedy_facility_location(known):
    features, labelled = torch.randn(60, 8) + 2, torch.randn(known, 8) + 2
    probabilities = torch.randn(60, 3).softmax(1) if known else None
    points = F.normalize(torch.cat([features, labelled]) - features.mean(0))
    ranked = probabilities.sort(1).values if known else torch.zeros(60, 3)
    weights, chosen = 1.001 - ranked[:, 2] + ranked[:, 1], []

    def covered(row):
        return weights @ (points[:60] @ points[[row, *chosen, *range(60, 60 + known)]].T).amax(1)

    for _ in range(8):
        chosen.append(max(range(60), key=covered))
    order = most_useful(features, labelled, probabilities, 200)
    assert order[:8] == chosen
    assert sorted(order) == list(range(60))
