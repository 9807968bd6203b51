"""The standard workloads, each with its targets."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .case import Case, Request, requests
from .targets import OverBaseline, OverPeer, ShareOfLimit, Target

#: Times a whole model, not one call, and so runs only when it is named.
MODEL = "model"
_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    #: "family" or "family/variant".
    name: str
    case: Case
    targets: tuple[Target, ...] = ()
    with_peers: bool = True


def _normal_and_real(case: Case) -> list[tuple[str, Case]]:
    """With the ending of each one's name."""
    return [("", case), ("-model", replace(case, values="heads", model=_SMOLLM))]


def _standard() -> Iterable[Workload]:
    twice = OverPeer(2)

    decode = Case(requests(16, 1, 4096))
    for size in (16, 128):
        case = replace(decode, page_size=size)
        yield Workload(f"decode/page{size}", case, (twice, ShareOfLimit(0.75)))

    for q_heads, kv_heads in ((32, 8), (8, 1)):
        case = Case(requests(1, 1, 131072), q_heads, kv_heads)
        scales = OverBaseline(1.5, "one thread", (replace(case, single_thread=True),))
        yield Workload(f"decode-long/{q_heads}q{kv_heads}kv", case, (twice, scales))

    prefills = {str(length): Case(requests(1, length, length)) for length in (2048, 8192)}
    for name, case in prefills.items():
        yield Workload(f"prefill/{name}", case, (twice,))
    for name, case in prefills.items():
        yield Workload(f"prefill/{name}-float32", replace(case, dtype="float32"), (OverPeer(1.25),))

    chunks = {512: Case(requests(1, 512, 16384)), 4096: Case(requests(1, 4096, 32768), 14, 2)}
    for size, case in chunks.items():
        yield Workload(f"chunk/{size}", case, (twice,))

    chunk = requests(1, 512, 4096)
    decodes = tuple(Request(1, 100 + 7900 * index // 30) for index in range(31))
    apart = OverBaseline(1, "its halves run apart", (Case(chunk), Case(decodes)))
    yield Workload("mixed", Case(chunk + decodes), (twice, apart))

    yield Workload("verify", Case(requests(16, 4, 4096)), (twice, ShareOfLimit(0.6)))

    quantized: dict[str, tuple[float, dict[str, Any]]] = {
        "int8/plain": (1.7, {"kv_dtype": "int8"}),
        "int8/rotated": (1.7, {"kv_dtype": "int8", "rotate": True}),
        "fp8": (1.5, {"kv_dtype": "float8_e4m3fn"}),
        "int4/values": (2, {"kv_dtype": "int8", "value_dtype": "int4"}),
        "int4/both": (2.5, {"kv_dtype": "int4"}),
    }
    for name, (ratio, storage) in quantized.items():
        wide = OverBaseline(ratio, "a bfloat16 cache", (decode,))
        yield Workload(name, replace(decode, **storage), (wide,))

    sinks = Case(requests(16, 1, 32768), 64, 4, 192, 128, window=129, sinks=128)
    short = OverBaseline(1 / 1.1, "1024 keys", (replace(sinks, requests=requests(16, 1, 1024)),))
    yield Workload("sinks", sinks, (short, ShareOfLimit(0.5)))

    yield Workload(
        "mla", Case(requests(8, 1, 4096), 16, 1, 576, 512, values_in_keys=True), (twice,)
    )

    padded = tuple(Request(512, 512 - 36 * index) for index in range(8))
    for name, batch, heads in (
        ("vision", requests(32, 197, 197), 12),
        ("text", padded, 12),
        ("speech", requests(1, 1500, 1500), 6),
    ):
        case = Case(batch, heads, heads, 64, causal=False)
        yield Workload(f"encoder/{name}", case, (OverPeer(1.5),))
        yield Workload(f"encoder/{name}-float32", replace(case, dtype="float32"), (OverPeer(1.15),))

    sparse = Case(requests(8, 1, 131072), 128, 1, 576, 512, values_in_keys=True, selected=2048)
    for suffix, case in _normal_and_real(sparse):
        dense = OverBaseline(1 / 1.3, "2048 keys in a row", (case.gathered(),))
        yield Workload(f"selected/attention{suffix}", case, (dense,), with_peers=False)
        indexer = replace(case, q_heads=64, head_dim=128, value_dim=None, call="select_keys")
        yield Workload(f"selected/indexer{suffix}", indexer, (ShareOfLimit(0.7),), with_peers=False)

    def over_exact(name: str, ratio: float, case: Case, **options: Any) -> Workload:
        exact = OverBaseline(ratio, "exact attention", (case,))
        return Workload(name, replace(case, **options), (exact,), with_peers=False)

    layers = Case(requests(30, 1, 8000), 9, 3, 64, values="layers", model=_SMOLLM)
    yield over_exact("skip/model", 2, layers, skip_mass=0.02)
    narrow = replace(layers, skip_mass=0.02, kv_dtype="int8", rotate=True)
    yield Workload("skip/model-int8", narrow, (OverPeer(5),))
    yield over_exact("skip/random", 1 / 1.15, decode, skip_mass=0.02)

    for name, shape in (prefills | {f"chunk{size}": case for size, case in chunks.items()}).items():
        for suffix, case in _normal_and_real(shape):
            yield over_exact(f"prefill-int8/{name}{suffix}", 1.5, case, products="int8")

    prefix = Case(requests(32, 1, 8448), prefix=8192)
    reuse = OverBaseline(1.8, "no reuse", (prefix,))
    yield Workload("prefix", replace(prefix, share_prefixes=True), (reuse,))

    tiny = Case(requests(1, 1, 128), 9, 3, 64, hot=True, call="attention")
    yield Workload("tiny", tiny, (OverPeer(1, "sdpa"),))


STANDARD = tuple(_standard())
#: The others load a model, and so run only when they are named.
DEFAULT = tuple(each for each in STANDARD if not each.case.model)


def select(names: Iterable[str]) -> list[Workload]:
    """The workloads with these names, in this order. A family stands for all its variants."""
    chosen: dict[str, Workload] = {}
    for name in names:
        matches = {each.name: each for each in STANDARD if name in (each.name, _family(each))}
        if name == "serve":
            raise ValueError("serve needs a vLLM server, and is run by benchmarks/serve.py")
        if not matches:
            known = ", ".join([*(each.name for each in STANDARD), MODEL])
            raise ValueError(f"there is no workload {name!r}; choose from {known}")
        chosen |= matches
    return list(chosen.values())


def _family(workload: Workload) -> str:
    return workload.name.partition("/")[0]


def parse_requests(text: str) -> tuple[Request, ...]:
    """Reads "512:4096,31x1:2000": one request of 512 new tokens and 4096 keys, then 31 others."""
    batch: tuple[Request, ...] = ()
    for part in text.split(","):
        if not (match := re.fullmatch(r"(?:([1-9]\d{0,5})x)?(\d+):(\d+)", part.strip())):
            raise ValueError(
                f"cannot read the requests {part!r}; write [COUNTx]NEW_TOKENS:KEYS, as in 16x1:4096"
            )
        batch += requests(*map(int, match.groups("1")))
    return batch


def reshape(workload: Workload, shape: Mapping[str, Any]) -> Workload:
    """The workload on another shape, for which its targets no longer hold."""
    case = replace(workload.case, **shape)
    return workload if case == workload.case else replace(workload, case=case, targets=())
