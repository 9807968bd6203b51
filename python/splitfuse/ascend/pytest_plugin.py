"""The fixture `torch_npu`. Enable it with `pytest_plugins = ["splitfuse.ascend.pytest_plugin"]`."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import pytest
import torch

from splitfuse.ascend import install
from splitfuse.ascend._settings import current
from splitfuse.ascend._streams import drop_paused_work


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "ascend(chip, cann_version, strict): arguments of install() for `torch_npu`"
    )


@pytest.fixture
def torch_npu(request: pytest.FixtureRequest) -> Iterator[ModuleType]:
    """The installed stand-in, set up by the test's `ascend` marker until the test ends."""
    before: dict[str, Any] = {"chip": current.chip, "strict": current.strict}
    if hasattr(torch.version, "cann"):
        before["cann_version"] = torch.version.cann
    marker = request.node.get_closest_marker("ascend")
    yield install(*marker.args, **marker.kwargs) if marker else install(**before)
    drop_paused_work()  # A replay that one test left paused must not hold up the next.
    install(**before)
