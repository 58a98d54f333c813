import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mte.evaluation.grid import ProbeGrid, Trial, cached_batches
from mte.evaluation.linear import accuracy
from mte.evaluation.probe import ProbeConfig, ProbeLength, fit_cached, split_training
from mte.evaluation.whitening import Whitener

CPU = torch.device("cpu")


def fit(features, labels, device=CPU, **keys):
    config = ProbeConfig(**keys)
    split = tuple(map(torch.from_numpy, split_training(labels.numpy(), config)))
    columns = {"last": slice(0, features.shape[1])}
    classes = int(labels.max()) + 1
    return fit_cached(
        features, labels, split, columns, classes, config, score=accuracy, device=device
    )


def score(probe, features, labels):
    return accuracy(F.linear(features, probe.head.weight, probe.head.bias).argmax(1), labels)


def test_each_head_of_the_grid_trains_as_a_linear_layer_under_sgd():
    features, labels = torch.randn(64, 10), torch.arange(64) % 3
    columns, rates, steps = {"all": slice(0, 10), "some": slice(4, 7)}, (0.5, 4.0), 6
    batches = list(cached_batches(features, labels, torch.arange(64), 16, steps, seed=0))
    grid = ProbeGrid(columns, rates, 3, Whitener.identity(10, CPU))
    grid.fit(batches, steps)
    for name, run in columns.items():
        for rate in rates:
            layer = torch.nn.Linear(run.stop - run.start, 3)
            torch.nn.utils.vector_to_parameters(torch.zeros(33), layer.parameters())
            optimizer = torch.optim.SGD(layer.parameters(), rate * 16 / 256, momentum=0.9)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
            for inputs, targets in batches:
                optimizer.zero_grad()
                F.cross_entropy(layer(inputs[:, run]), targets).backward()
                optimizer.step()
                schedule.step()
            head = grid.head(Trial(name, rate, 0, 0))
            torch.testing.assert_close(head.weight, layer.weight.detach())
            torch.testing.assert_close(head.bias, layer.bias.detach())


def tuned_logistic_regression(features, labels):
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    split = StratifiedShuffleSplit(1, test_size=0.2, random_state=0)
    grid = {"logisticregression__C": np.logspace(-3, 0, 4)}
    return GridSearchCV(pipeline, grid, cv=split).fit(features, labels)


@pytest.mark.slow
def test_the_probe_is_within_a_point_of_tuned_logistic_regression(fashion, device):
    features, labels, test_features, test_labels = fashion
    reference = 100 * tuned_logistic_regression(features, labels).score(test_features, test_labels)
    assert reference > (75 if features.shape[1] == 14 * 14 else 60)  # pixels, or an untrained ViT
    assert score(fit(features, labels, device), test_features, test_labels) >= reference - 1


def test_the_features_scale_offset_and_constant_columns_do_not_matter():
    labels = torch.arange(400) % 4
    features = torch.randn(400, 6) + 2 * torch.eye(6)[labels]
    awkward = F.pad(features * 1e-3 + 0.5, (0, 1), value=7.0)
    plain = score(fit(features, labels, train={"steps": 60}), features, labels)
    assert plain > 75
    assert score(fit(awkward, labels, train={"steps": 60}), awkward, labels) == pytest.approx(
        plain, abs=1
    )


def test_classes_that_differ_only_in_a_direction_of_low_variance_are_learnt():
    labels = torch.arange(8000) % 2
    features = torch.randn(8000, 1) + 0.01 * torch.randn(8000, 8)
    features[:, 0] += 0.05 * labels
    reference = LogisticRegression(C=1e4).fit(features, labels).score(features, labels)
    assert reference > 0.98
    assert score(fit(features, labels), features, labels) >= 100 * reference - 1


def test_whitening_folds_into_a_head_on_any_run_of_tokens():
    features = torch.randn(50, 12) @ torch.randn(12, 12) + 3
    whitener, run = Whitener.fit(features, 4, CPU), slice(4, 12)
    weight, bias = torch.randn(3, 8), torch.randn(3)
    folded = F.linear(features[:, run], *whitener.fold(weight, bias, run))
    expected = F.linear(whitener(features)[:, run], weight, bias)
    torch.testing.assert_close(folded, expected, rtol=1e-4, atol=1e-4)


def test_a_winner_at_the_edge_gets_a_warning_and_one_inside_does_not(caplog):
    # The middle class wins only by its bias, which a low rate never learns.
    labels = torch.arange(600) % 3
    features = labels[:, None] + 0.05 * torch.randn(600, 1)
    assert not fit(features, labels, rates=(1e-5, 1, 2), train={"steps": 200}).details["at_edge"]
    assert "edge" not in caplog.text
    assert fit(features, labels, rates=(1e-6, 1e-5, 1), train={"steps": 200}).details["at_edge"]
    assert "The best rate, 1, is at the edge" in caplog.text


def test_1001_classes_of_one_image_each(caplog):
    features, labels = torch.randn(1001, 64), torch.arange(1001)
    probe = fit(features, labels, rates=(1.0,), train={"steps": 12})
    assert score(probe, features, labels) > 99
    assert "No training image can be held out" in caplog.text


@pytest.mark.parametrize(("steps_per_epoch", "steps"), [(1, 100), (20, 500), (5000, 50_000)])
def test_small_sets_get_more_than_ten_epochs(steps_per_epoch, steps):
    assert ProbeLength().total_steps(steps_per_epoch) == steps
