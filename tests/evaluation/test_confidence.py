"""Calibration, the reference for unfamiliar images, and the choice of images to label."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import cdist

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
    return float((reference(features) > 1).float().mean())


@pytest.mark.parametrize(("count", "least"), [(100, 0.002), (5000, 0.04)])
def test_up_to_five_in_a_hundred_new_images_are_unfamiliar(count, least):
    """The folds of a small set know less than the whole, so its limit errs on the wide side."""

    def draw(count):
        return 1 + 0.3 * torch.randn(count, 128)

    references = [reference_of(draw(count), 64, None) for _ in range(10)]
    assert least < np.mean([flagged(each, draw(2000)) for each in references]) < 0.055
    assert flagged(references[0], torch.randn(500, 128)) > 0.98


def test_a_long_tail_earns_a_bounded_margin():
    features = 1 + 0.1 * torch.randn(4000, 64) * torch.randn(4000, 1).mul(0.4).exp()
    distances = reference_of(features[:2000], 64, None)(features[2000:])
    assert float(distances.quantile(0.95)) == pytest.approx(1 / 1.35, abs=0.06)


def test_the_distance_is_proportional_to_scipys_mahalanobis():
    features = F.normalize(2 + torch.randn(300, 8) @ torch.randn(8, 8))
    covariance = np.cov(features.T, bias=True)
    inverse = np.linalg.inv(covariance + 0.15 * 8 / 300 * np.eye(8) * features.var(0).mean().item())
    expected = cdist(features, features.mean(0)[None], "mahalanobis", VI=inverse)[:, 0]
    ratios = reference_of(features, 8, None)(3 * features).numpy() / expected
    assert ratios == pytest.approx(ratios[0], 1e-4)


def test_a_new_group_is_familiar_once_the_groups_are_known():
    features = (1 + 0.3 * torch.randn(160, 1, 128) + 0.02 * torch.randn(160, 5, 128)).flatten(0, 1)
    groups = np.arange(400) // 5
    assert flagged(reference_of(features[:400], 128, groups), features[400:]) < 0.08
    for unknown in (None, groups * 0, groups * 0 - 1):  # none, one for all, and all blank
        assert flagged(reference_of(features[:400], 128, unknown), features[400:]) > 0.9


def test_equal_features_are_familiar_and_one_image_is_no_reference():
    same = torch.ones(9, 4)
    assert flagged(reference_of(same, 4, None), same) == 0
    assert reference_of(same[:1], 4, None) is None


@pytest.mark.parametrize("known", [0, 6])
def test_the_order_is_that_of_literal_greedy_facility_location(known):
    features, labelled = torch.randn(60, 8) + 2, torch.randn(known, 8) + 2
    points = F.normalize(torch.cat([features, labelled]) - features.mean(0))
    chosen = []

    def covered(row):
        return (points[:60] @ points[[row, *chosen, *range(60, 60 + known)]].T).amax(1).sum()

    for _ in range(8):
        chosen.append(max(range(60), key=covered))
    order = most_useful(features, labelled, 200)
    assert order[:8] == chosen
    assert sorted(order) == list(range(60))
