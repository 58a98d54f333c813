import pytest


@pytest.fixture
def tables(tmp_path_factory, monkeypatch):
    """Keeps what `datasets` converts out of the user's own cache."""
    import datasets

    cache = tmp_path_factory.mktemp("converted")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(cache))
    return datasets


@pytest.fixture
def said(caplog):
    """The package's notes and warnings so far, as one text."""
    caplog.set_level("INFO", "mte")
    return lambda: "\n".join(caplog.messages)


@pytest.fixture
def warnings_logged(caplog):
    """The package's warnings so far, as one text."""
    return lambda: "\n".join(r.getMessage() for r in caplog.records if r.levelname == "WARNING")
