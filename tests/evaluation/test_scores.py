import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics

from mte.evaluation.scores import classification_scores, paired_difference, rank_classes


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_scores_equal_scikit_learns_when_a_class_has_no_test_image():
    labels = torch.tensor([0, 1, 2, 4, 5, 6, 7, 7, 7])[torch.randint(9, (300,))]
    logits = torch.randn(300, 8) + torch.eye(8)[labels]
    scores = classification_scores(rank_classes(logits), labels, "abcdefgh")
    predictions = logits.argmax(1)
    top5 = metrics.top_k_accuracy_score(labels, logits, k=5, labels=range(8))
    balanced = metrics.balanced_accuracy_score(labels, predictions)
    recall = metrics.recall_score(labels, predictions, average=None, zero_division=0)
    assert scores["top1"] == pytest.approx(100 * metrics.accuracy_score(labels, predictions))
    assert scores["top5"] == pytest.approx(100 * top5)
    assert scores["balanced"] == pytest.approx(100 * balanced)
    assert scores["per_class"]["d"] is None
    assert scores["per_class"]["h"] == pytest.approx(100 * recall[7])


def test_five_classes_have_no_top5():
    ranked = rank_classes(torch.eye(5))
    assert classification_scores(ranked, torch.arange(5), "abcde")["top5"] is None


@pytest.mark.parametrize(("right", "count"), [(0, 2), (2, 2), (13, 22), (810, 1000)])
def test_the_interval_is_wilsons(right, count):
    labels = (torch.arange(count) >= right).long()
    scores = classification_scores(torch.zeros(count, 5).long(), labels, "ab")
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert scores["interval"] == pytest.approx([100 * expected.low, 100 * expected.high])


@pytest.mark.parametrize(("count", "wins", "losses"), [(22, 0.2, 0.1), (500, 0.05, 0.05)])
def test_the_paired_interval_holds_the_truth_95_times_in_100(count, wins, losses):
    kinds = np.random.default_rng(0).choice(3, (2000, count), p=[wins, losses, 1 - wins - losses])
    intervals = [paired_difference(row != 1, row != 0)["interval"] for row in torch.tensor(kinds)]
    covered = np.mean([low <= 100 * (wins - losses) <= high for low, high in intervals])
    assert 0.935 <= covered <= 0.975


@pytest.mark.parametrize(
    ("count", "wins", "losses", "verdict"),
    [
        (1000, 0, 0, "no gain"),
        (1000, 55, 45, "no gain"),
        (2, 2, 0, "no gain"),
        (1000, 10, 0, "gain"),  # one point, which two unpaired intervals could not show
        (1000, 0, 10, "loss"),
    ],
)
def test_a_gain_is_claimed_only_outside_the_noise(count, wins, losses, verdict):
    kinds = torch.tensor([0] * wins + [1] * losses + [2] * (count - wins - losses))
    difference = paired_difference(kinds != 1, kinds != 0)
    assert difference["points"] == pytest.approx(100 * (wins - losses) / count)
    assert difference["verdict"] == verdict
