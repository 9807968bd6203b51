"""The CPUs on which vLLM's own kernels may well be the faster ones."""

import torch
from vllm.platforms import CpuArchEnum, current_platform

from splitfuse.vllm import _settings


def reason_to_step_aside() -> str | None:
    """Asks as vLLM does when it picks its matrix instructions. Ours have never been timed."""
    if _settings.forced():
        return None
    architecture = current_platform.get_cpu_architecture()
    if architecture != CpuArchEnum.X86:
        cpu = f"{architecture.name} CPUs"
    elif torch.cpu._is_amx_tile_supported():
        cpu = "CPUs with AMX"
    else:
        return None
    return (
        f"it is not known to be faster on {cpu}, so it serves only what that backend cannot "
        "(SPLITFUSE_VLLM=force uses it for everything)"
    )
