import signal

import numpy as np
import pytest

import splitfuse as sf

try:
    from hypothesis import settings
except ImportError:  # Only the property tests need it.
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


# A test run that was started in the background ignores SIGINT, and so would its children.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def default_threads():
    """The benchmark, for one, leaves its choice of threads behind."""
    sf.set_num_threads(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=sf.supported_isas())
def isa(request):
    """Runs a test on each instruction set of this CPU."""
    before = sf.isa()
    sf.set_isa(request.param)
    yield request.param
    sf.set_isa(before)
