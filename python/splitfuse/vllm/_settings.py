"""The plug-in's environment variables, and the vLLM releases that it serves."""

import os

TESTED_RELEASES = ("0.32", "0.35")
# Values that the plug-in adds to --kv-cache-dtype, and what they store.
OWN_CACHE_TYPES = {"splitfuse_bfloat16": "bfloat16", "splitfuse_float16": "float16"}


def reason_to_stay_off(vllm_version: str) -> str | None:
    """Why the plug-in must not register itself with this vLLM, if it must not."""
    mode = _choice("SPLITFUSE_VLLM", ("1", "0", "force"))
    if mode == "0":
        return "SPLITFUSE_VLLM is 0"
    # The meaning of a backend's inputs changes between releases, not always with their names.
    if mode != "force" and ".".join(vllm_version.split(".")[:2]) not in TESTED_RELEASES:
        return (
            f"it is tested with vLLM {' and '.join(TESTED_RELEASES)}, and this is {vllm_version} "
            "(SPLITFUSE_VLLM=force uses it all the same)"
        )
    return None


def share_prefixes() -> bool:
    """Whether blocks that requests share through the prefix cache are read once for all."""
    return _choice("SPLITFUSE_VLLM_SHARE_PREFIXES", ("0", "1")) == "1"


def _choice(variable: str, allowed: tuple[str, ...]) -> str:
    """The variable's value; the first allowed one is the default."""
    value = os.environ.get(variable) or allowed[0]
    if value not in allowed:
        raise ValueError(f"{variable} ({value!r}) must be one of {', '.join(sorted(allowed))}")
    return value
