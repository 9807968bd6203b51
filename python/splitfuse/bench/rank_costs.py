"""What one layer of one request should cost on several PCP ranks, in bytes and in seconds."""

from __future__ import annotations

import math
from dataclasses import dataclass

_ELEMENT = 2  # bfloat16
_DECODE_THRESHOLD = 16


@dataclass(frozen=True)
class Request:
    q_len: int
    kv_len: int
    q_heads: int
    kv_heads: int
    dim: int = 128

    @property
    def context(self) -> int:
        return self.kv_len - self.q_len

    @property
    def operations(self) -> float:
        """Of both products, on the visible pairs."""
        return 4 * self.dim * self.q_heads * self.q_len * (self.context + (self.q_len + 1) / 2)

    @property
    def key_bytes(self) -> int:
        """Of a token's keys and values."""
        return 2 * self.kv_heads * self.dim * _ELEMENT

    @property
    def query_bytes(self) -> int:
        return self.q_heads * self.dim * _ELEMENT

    @property
    def partial_bytes(self) -> int:
        """Of a row's float32 output and LSE."""
        return self.q_heads * (self.dim + 1) * 4


@dataclass(frozen=True)
class Machine:
    """One rank, and its link to the others."""

    operations_per_second: float
    memory_bytes_per_second: float
    link_bytes_per_second: float
    seconds_per_message: float


def bytes_sent(request: Request, ranks: int) -> float:
    """By the busiest rank: the new keys, and the cheaper way to meet the cached ones."""
    if request.q_len <= _DECODE_THRESHOLD:
        return (ranks - 1) * request.q_len * request.partial_bytes
    for_queries = request.q_len * (request.query_bytes + request.partial_bytes)
    for_keys = request.context * request.key_bytes
    return (ranks - 1) / ranks * (request.q_len * request.key_bytes + min(for_queries, for_keys))


def bytes_all_gathered(request: Request, ranks: int) -> int:
    """What each rank sends in vllm-ascend's scheme, which all-gathers K, V, Q and the results."""
    if request.q_len == 1:
        return (ranks - 1) * request.partial_bytes
    rows = 2 * math.ceil(request.q_len / (2 * ranks))
    for_context = request.query_bytes + ranks * request.partial_bytes if request.context else 0
    return (ranks - 1) * rows * (request.key_bytes + for_context)


def seconds(request: Request, ranks: int, machine: Machine) -> float:
    """No transfer counts as hidden, since on loopback the ranks' own cores make the copies."""
    attending = max(
        request.operations / machine.operations_per_second,
        request.kv_len * request.key_bytes / machine.memory_bytes_per_second,
    )
    if ranks == 1:
        return attending
    # Each rank's keys give about one partial for every row, which is written, read and merged.
    merging = 4 * request.q_len * request.partial_bytes / machine.memory_bytes_per_second
    exchanges = 3 if request.q_len > _DECODE_THRESHOLD and request.context else 1
    messages = math.ceil(math.log2(ranks)) + exchanges * (ranks - 1)
    sending = bytes_sent(request, ranks) / machine.link_bytes_per_second
    return attending / ranks + merging + sending + messages * machine.seconds_per_message
