import pytest
import torch

import splitfuse as sf
import splitfuse.transformers


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def plans(monkeypatch):
    """Collects the plans that are made."""
    made, make = [], sf.Plan

    def record(*args, **kwargs):
        made.append(make(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(sf, "Plan", record)
    return made


@pytest.fixture
def no_dense_tensors(monkeypatch):
    """Fails a test that builds a mask, or copies keys out of their pages."""

    def fail(self):
        pytest.fail(f"{self!r} was computed")

    monkeypatch.setattr(splitfuse.transformers.deferred.Deferred, "dense", property(fail))
