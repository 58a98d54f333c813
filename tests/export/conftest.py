import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _without_torchs_trace_log(monkeypatch):
    """pytest's handlers switch it on, and it then prints every graph of every pass."""
    monkeypatch.setattr(torch._logging._internal, "trace_log", logging.Logger("unheard"))
