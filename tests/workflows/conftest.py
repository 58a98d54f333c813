import pytest

from tests.workflows.pictures import write_classes


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    return {
        "data.train": write_classes(root / "train", "abc", 12, seed=0),
        "data.val": write_classes(root / "test", "abc", 10, seed=1),
    }
