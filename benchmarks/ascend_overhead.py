"""Times a paged TND call through `splitfuse.ascend.install()` beside the native call.

Both read the same tokens-first cache of device tensors. The native call finds its cache and batch
ready made; the operator builds them from its arguments every time.
Run: python benchmarks/ascend_overhead.py
"""

import statistics
import time
from collections.abc import Callable
from itertools import accumulate

import torch

import splitfuse as sf
from splitfuse import ascend
from splitfuse.bench.case import Case
from splitfuse.bench.workloads import select

ROUNDS = 41


def seconds(call: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(name: str, case: Case) -> None:
    torch_npu = ascend.install()
    q_lens, kv_lens = map(list, zip(*case.requests, strict=True))
    counts = [-(-length // case.page_size) for length in kv_lens]
    pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).npu()
    shape = (2, sum(counts), case.page_size, case.kv_heads, case.head_dim)
    keys, values = torch.empty(shape, dtype=torch.bfloat16, device="npu").uniform_(-1, 1)
    query = torch.randn(sum(q_lens), case.q_heads, case.head_dim).bfloat16().npu()

    cache, batch = sf.KVCache.wrap(keys, values, "NHD"), sf.Batch(q_lens, kv_lens, table)
    arguments = {
        "key": keys.flatten(2),
        "value": values.flatten(2),
        "atten_mask": ascend.AttentionMaskBuilder().get_splitfuse_attn_mask().npu(),
        "block_table": table,
        "block_size": case.page_size,
        "input_layout": "TND",
        "sparse_mode": 3,
        "actual_seq_lengths": list(accumulate(q_lens)),
        "actual_seq_lengths_kv": kv_lens,
        "num_heads": case.q_heads,
        "num_key_value_heads": case.kv_heads,
        "scale": case.head_dim**-0.5,
    }

    def native() -> torch.Tensor:
        with torch._C.DisableTorchFunction():  # Spares it the cost of the device name "npu".
            return sf.attention(query, cache, batch)

    def operator() -> torch.Tensor:
        return torch_npu.npu_fused_infer_attention_score(query, **arguments)[0]

    torch.testing.assert_close(operator(), native())
    times = [(seconds(native), seconds(operator)) for _ in range(ROUNDS)]
    low, median, high = statistics.quantiles(second / first for first, second in times)
    native_ms, operator_ms = (1000 * statistics.median(each) for each in zip(*times, strict=True))
    print(
        f"{name:15} native {native_ms:6.2f} ms, operator {operator_ms:6.2f} ms, "
        f"ratio {median:.3f} (quartiles {low:.3f} to {high:.3f})"
    )


if __name__ == "__main__":
    for workload in select(["decode", "mixed"]):
        compare(workload.name, workload.case)
