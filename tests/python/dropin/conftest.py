import pytest
import torch

import splitfuse as sf


@pytest.fixture(autouse=True)
def fresh_inference():
    torch.manual_seed(0)
    sf.reset_stats()
    with torch.no_grad():
        yield


@pytest.fixture
def forced(monkeypatch):
    """Small calls are served too."""
    monkeypatch.setenv("SPLITFUSE_SDPA", "force")
