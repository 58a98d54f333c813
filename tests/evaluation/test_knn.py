import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier

from mte.evaluation import knn
from mte.evaluation.knn import knn_rankings, nearest_neighbours
from mte.evaluation.scores import NO_CLASS

CPU = torch.device("cpu")


def scikit_learn(bank, labels, queries, k, temperature=0.07):
    reference = KNeighborsClassifier(
        k, metric="cosine", weights=lambda distance: np.exp((1 - distance) / temperature)
    )
    return reference.fit(bank.double(), labels).predict(queries.double()).tolist()


def test_predictions_equal_scikit_learns_on_real_images(fashion, device):
    bank, labels, queries, _ = fashion
    rankings = knn_rankings(bank, labels, queries, device=device, ks=(1, 10, 20, 200))
    for k, ranked in rankings.items():
        assert ranked[:, 0].tolist() == scikit_learn(bank, labels, queries, k)


@given(
    bank_size=st.integers(1, 3000),
    block=st.sampled_from([7, 333, 1100, 4096]),
    k=st.integers(1, 12),
)
def test_blocked_search_equals_one_full_sort(bank_size, block, k):
    bank, queries = torch.randn(bank_size, 8) * torch.rand(bank_size, 1), torch.randn(9, 8)
    untouched = bank.clone()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(knn, "BANK_BLOCK", block)
        patch.setattr(knn, "QUERY_BLOCK", 4)
        cosines, nearest = nearest_neighbours(bank, queries, k, CPU)
    everything = F.cosine_similarity(queries[:, None], bank[None], dim=2)
    expected = everything.sort(descending=True).values[:, :k]
    torch.testing.assert_close(cosines, expected)
    torch.testing.assert_close(everything.gather(1, nearest), expected)
    assert all(len(set(row)) == len(row) for row in nearest.tolist())
    assert torch.equal(bank, untouched)


def test_neighbours_in_one_group_or_past_the_last_group_are_found():
    bank, query = torch.randn(32 * 50 + 5, 16), torch.randn(1, 16)
    planted = [3, 53, 103, 153, len(bank) - 1]
    bank[planted] = query + 0.01 * torch.randn(5, 16)
    assert sorted(nearest_neighbours(bank, query, 5, CPU)[1][0].tolist()) == planted


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize(("classes", "bank_size"), [(2, 6), (1001, 1500)])
def test_any_class_count_with_k_above_the_bank(classes, bank_size):
    bank, queries = torch.randn(bank_size, 8), torch.randn(30, 8)
    labels = torch.arange(bank_size) % classes
    ranked = knn_rankings(bank, labels, queries, device=CPU, ks=(2000,))[2000]
    assert ranked[:, 0].tolist() == scikit_learn(bank, labels, queries, bank_size)


def test_a_class_without_a_vote_is_not_ranked():
    ranked = knn_rankings(torch.eye(8), torch.arange(8), torch.eye(8)[6:7], device=CPU, ks=(1,))
    assert ranked[1].tolist() == [[6] + [NO_CLASS] * 4]


def test_a_low_temperature_is_the_nearest_neighbour():
    bank, labels, queries = torch.randn(50, 4), torch.arange(50) % 7, torch.randn(20, 4)
    ranked = knn_rankings(bank, labels, queries, device=CPU, temperature=1e-6)[20]
    assert ranked[:, 0].tolist() == scikit_learn(bank, labels, queries, 1)
