"""Ctrl-C while native libraries load."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exit_at_once_on_interrupt() -> Iterator[None]:
    """Lets Ctrl-C end the process on the spot, for imports that leave nothing to clean up.

    A KeyboardInterrupt inside PyTorch's start-up may be swallowed, or come out as an abort.
    """
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
