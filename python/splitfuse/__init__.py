"""Paged, fused attention for CPUs, on NumPy arrays and torch tensors."""

from splitfuse._core import (
    Batch,
    CacheGeometry,
    KVCache,
    Plan,
    Shard,
    __version__,
    attention,
    isa,
    merge,
    num_threads,
    set_isa,
    set_num_threads,
    supported_isas,
)

__all__ = [
    "Batch",
    "CacheGeometry",
    "KVCache",
    "Plan",
    "Shard",
    "__version__",
    "attention",
    "isa",
    "merge",
    "num_threads",
    "set_isa",
    "set_num_threads",
    "supported_isas",
]
