"""How a part of the start-up check is run, and how it fails.

`_metadata.check_fields` runs as the plug-in registers. `_trial.check_answers` needs an engine's
configuration, so it runs in each worker, before the first layer is made.
"""

from collections.abc import Callable

import vllm

from splitfuse.vllm._log import describe, logger


class Mismatch(Exception):
    """This vLLM is not what the plug-in takes it to be."""


def failure(check: Callable[[], None]) -> str | None:
    """Why this vLLM fails the check, if it does. A changed vLLM may raise anything."""
    try:
        check()
    except Exception as error:
        logger.debug("The start-up check failed.", exc_info=True)
        cause = str(error) if isinstance(error, Mismatch) else describe(error)
        return f"vLLM {vllm.__version__} fails the start-up check ({cause})"
    return None
