"""The summary of SPLITFUSE_LOG in the children of `multiprocessing`, such as vLLM's workers."""

import os

from splitfuse import _core


def cover_child_processes() -> None:
    """A forked child skips the exit handlers, where the library prints its summary."""
    if os.environ.get("SPLITFUSE_LOG") != "1":
        return
    from multiprocessing import parent_process, util

    def log_at_exit(_module: object) -> None:
        util.Finalize(None, _core.log_stats, exitpriority=-100)

    util.register_after_fork(_core, log_at_exit)
    if parent_process() is not None:
        log_at_exit(_core)
