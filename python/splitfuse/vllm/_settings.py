"""The plug-in's environment variables, and the vLLM releases that it serves."""

import os
import re

OLDEST_RELEASE = (0, 32)


def reason_to_stay_off() -> str | None:
    """Why the plug-in must leave this vLLM untouched, if it must."""
    import vllm

    if _mode() == "0":
        return "SPLITFUSE_VLLM is 0"
    if release_is_before(OLDEST_RELEASE) and not forced():
        return (
            f"it needs vLLM {'.'.join(map(str, OLDEST_RELEASE))} or later, and this is "
            f"{vllm.__version__} (SPLITFUSE_VLLM=force tries it all the same)"
        )
    return None


def release_is_before(release: tuple[int, int]) -> bool:
    """A build with no number counts as a new one."""
    import vllm

    number = re.match(r"(\d+)\.(\d+)", vllm.__version__)
    return number is not None and (int(number[1]), int(number[2])) < release


def forced() -> bool:
    return _mode() == "force"


def share_prefixes() -> bool:
    """Whether blocks that requests share through the prefix cache are read once for all."""
    return _choice("SPLITFUSE_VLLM_SHARE_PREFIXES", ("0", "1")) == "1"


def approximate() -> bool:
    """Whether prompts may multiply in int8, and decodes may skip keys."""
    return _choice("SPLITFUSE_APPROXIMATE", ("0", "1")) == "1"


def _mode() -> str:
    return _choice("SPLITFUSE_VLLM", ("1", "0", "force"))


def _choice(variable: str, allowed: tuple[str, ...]) -> str:
    """The variable's value; the first allowed one is the default."""
    value = os.environ.get(variable) or allowed[0]
    if value not in allowed:
        raise ValueError(f"{variable} ({value!r}) must be one of {', '.join(sorted(allowed))}")
    return value
