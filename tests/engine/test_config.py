import pytest
from hypothesis import given
from hypothesis import strategies as st

from mte.core.errors import UserError
from mte.core.overrides import configure
from mte.engine.config import OptimizerConfig, TrainConfig, split_batch


@given(st.integers(1, 64), st.integers(1, 8), st.integers(1, 80))
def test_the_batch_is_split_into_the_fewest_passes_that_fit(share, processes, limit):
    config = TrainConfig(batch_size=share * processes, device_batch_size=limit)
    split = split_batch(config, processes)
    assert split.size == config.batch_size
    assert split.per_device <= limit
    assert not any(share % n == 0 and share // n <= limit for n in range(1, split.accumulation))


def test_a_batch_that_the_processes_cannot_share_is_refused_with_sizes_that_work():
    with pytest.raises(UserError, match="Use 9 or 12"):
        split_batch(TrainConfig(batch_size=10), 3)
    with pytest.raises(UserError, match=r"Use 4\."):
        split_batch(TrainConfig(batch_size=2), 4)


def test_a_run_has_exactly_one_length():
    assert TrainConfig(steps=7).total_steps(100) == 7
    assert TrainConfig(epochs=2.5).total_steps(10) == 25
    with pytest.raises(UserError, match="not both"):
        configure(TrainConfig, ["steps=1", "epochs=1"])
    with pytest.raises(UserError, match="no length"):
        TrainConfig().total_steps(10)


def test_optimizer_keys_can_be_typed():
    config = configure(OptimizerConfig, ["betas=0.8,0.9", "no_decay=", "freeze.prototypes=0.1"])
    assert (config.betas, config.no_decay, config.freeze) == ((0.8, 0.9), (), {"prototypes": 0.1})
    with pytest.raises(UserError, match="prototypes"):
        configure(OptimizerConfig, ["freeze.prototype=0.1"])
