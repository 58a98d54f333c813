import pytest
import torch
from hypothesis import settings

pytest_plugins = ["tests.evaluation.fixtures", "tests.workflows.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
