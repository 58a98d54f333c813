import random
from functools import partial

import numpy as np
import pytest
import torch

from mte.data.config import DataConfig
from mte.data.scaling import fit_preprocessing
from mte.data.sources import open_source
from tests.data.samples import Images, flat

DRAWS = {
    "torch": lambda: int(torch.randint(100, ())),
    "numpy": lambda: np.random.randint(100),
    "random": lambda: random.randrange(100),
}


class Brightened(Images):
    def __init__(self, draw, shade=0):
        super().__init__([flat(shade + number) for number in range(4)])
        self.draw = draw

    def __getitem__(self, index):
        return self.images[index] + np.uint8(self.draw())


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_random_dataset_has_one_fingerprint_and_one_scaling(draw):
    def measured(seed, shade=0):
        for seeder in (torch.manual_seed, np.random.seed, random.seed):
            seeder(seed)
        source = open_source(Brightened(draw, shade)) if shade is not None else None
        facts = source and (source.fingerprint, fit_preprocessing(source, DataConfig(), (8, 8)))
        return facts, [draw() for _ in range(5)]

    (facts, next_draws), (again, _) = measured(0), measured(1)
    assert facts == again
    assert facts[0] != measured(0, shade=50)[0][0]
    assert next_draws == measured(0, shade=None)[1]


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_random_datasets_pixels_are_never_kept(draw):
    for spec in (Brightened(draw), [Brightened(draw), Images([flat(0)])]):
        source = open_source(spec).subset([0])
        assert len({int(source.read(0)[0, 0, 0]) for _ in range(20)}) > 1


def test_a_generator_that_cannot_be_seeded_is_warned_of(warnings_logged):
    draws = (partial(random.Random(seed).randrange, 100) for seed in range(2))
    first, second = (open_source(Brightened(draw)) for draw in draws)
    assert first.fingerprint == second.fingerprint
    assert first.is_random
    assert "a generator of its own" in warnings_logged()
