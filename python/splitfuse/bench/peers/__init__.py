"""Other CPU attention kernels. Each is imported only when it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..contender import Peer
from .onnx_runtime import OnnxRuntime
from .sdpa import Sdpa, Zentorch
from .sglang import Sglang
from .vllm import Vllm

PEERS: dict[str, Callable[[], Peer]] = {
    "sdpa": Sdpa,
    "zentorch": Zentorch,
    "vllm": Vllm,
    "sglang": Sglang,
    "onnxruntime": OnnxRuntime,
}


def load_peers(names: Iterable[str]) -> tuple[dict[str, Peer], dict[str, str]]:
    """The peers that load, and for each of the others the reason."""
    names = list(names)
    for name in names:
        if name not in PEERS:
            raise ValueError(f"there is no peer {name!r}; choose from {', '.join(PEERS)}")
    loaded, missing = {}, {}
    for name in names:
        try:
            loaded[name] = PEERS[name]()
        except ModuleNotFoundError as error:
            missing[name] = f"{error.name} is not installed"
        except (ImportError, OSError, RuntimeError) as error:
            missing[name] = first_line(error)
    return loaded, missing


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
