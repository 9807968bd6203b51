"""What the plug-in tells the user: its log lines and its refusals."""

from typing import NoReturn

from vllm.logger import init_logger

import splitfuse as sf
from splitfuse.vllm import _settings

# vLLM prints the records of its own loggers only.
logger = init_logger("vllm.splitfuse")

_OFF_SWITCH = ". (SPLITFUSE_VLLM=0 turns splitfuse off.)"


def log_serving() -> None:
    logger.info_once(
        "splitfuse %s serves attention (%s kernels%s%s). SPLITFUSE_VLLM=0 turns it off.",
        sf.__version__,
        sf.isa(),
        ", shared prefixes read once" if _settings.share_prefixes() else "",
        ", approximate" if _settings.approximate() else "",
    )


def log_staying_off(reason: str) -> None:
    logger.warning_once("splitfuse leaves attention to vLLM's own backend: %s.", reason)
    _log_stock_is_exact()


def log_hand_back(what: str) -> None:
    logger.warning_once("splitfuse hands %s back to vLLM's own backend.", what)
    _log_stock_is_exact()


def log_only_int8(what: str) -> None:
    logger.warning_once(
        "SPLITFUSE_APPROXIMATE=1 gives only the int8 prefill, and skips no keys, with %s.", what
    )


def _log_stock_is_exact() -> None:
    if _settings.approximate():
        logger.warning_once("SPLITFUSE_APPROXIMATE=1 has no effect on vLLM's own backend.")


def refuse(what: str, why: str) -> NoReturn:
    raise ValueError(f"splitfuse cannot serve {what}: {why}{_OFF_SWITCH}")


def refuse_after_hand_back(what: str, handed_back: str) -> NoReturn:
    refuse(f"{what} together with {handed_back}", "neither it nor vLLM's own backend has both")


def describe(error: Exception) -> str:
    """On one line."""
    return " ".join(f"{type(error).__name__}: {error}".removesuffix(_OFF_SWITCH).split())
