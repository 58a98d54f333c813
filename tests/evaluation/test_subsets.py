import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mte.evaluation.subsets import hold_out, label_fraction

LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 3], [1000, 300, 4]))


def test_fractions_are_stratified_nested_and_seeded():
    small, large = (label_fraction(LABELS, fraction, seed=1) for fraction in (0.01, 0.1))
    assert np.bincount(LABELS[small]).tolist() == [9, 3, 0, 1]
    assert np.bincount(LABELS[large]).tolist() == [99, 30, 0, 1]
    assert set(small) < set(large)
    assert np.array_equal(large, label_fraction(LABELS, 0.1, seed=1))
    assert not np.array_equal(large, label_fraction(LABELS, 0.1, seed=2))


def test_the_smallest_fraction_keeps_one_image_of_each_class():
    assert sorted(LABELS[label_fraction(LABELS, 1e-9, seed=0)]) == [0, 1, 3]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=60))
def test_holding_out_divides_the_set_and_empties_no_class(labels):
    labels = np.array(labels)
    kept, held = hold_out(labels, 0.1, seed=0)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert set(labels[kept]) == set(labels)
    assert bool(len(held)) == (len(labels) > len(set(labels)))
