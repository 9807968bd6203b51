import ast
import re

import numpy as np
import pytest
import torch
from core_support import Case, normal

import splitfuse as sf
import splitfuse.torch
from oracle import assert_close, attend

ops = torch.ops.splitfuse


def tensors_of(case):
    lengths = (torch.as_tensor(array) for array in (case.q_lens, case.kv_lens))
    return case.q, case.keys, case.values, *lengths, torch.from_numpy(case.batch.page_table)


@pytest.fixture
def case(rng):
    case = Case(rng, framework="torch")
    case.keys.nan_to_num_()  # opcheck compares arguments before and after.
    case.values.nan_to_num_()
    return case


def test_attention_takes_every_keyword_of_the_api():
    signatures = [sf.attention, sf.KVCache.wrap, sf.Batch.__init__]
    source = "\n".join(f"{function.__nb_signature__[0][0]}: ..." for function in signatures)
    source = re.sub(r"\\=?\d+", "...", source)  # Placeholders for the defaults.
    keywords = {node.arg for node in ast.walk(ast.parse(source)) if isinstance(node, ast.arg)}
    taken = {argument.name for argument in ops.attention.default._schema.arguments}
    assert keywords - taken == {"self", "cache", "batch", "out", "lse", "return_lse"}


def test_attention_with_options(case):
    options = {
        "scale": 0.3,
        "softcap": 4.0,
        "alibi_slopes": torch.linspace(0, 0.1, 4),
        "sink_keys": case.normal(2, 2, 24),
        "sink_values": case.normal(2, 2, 16),
        "sink_logits": case.normal(4),
        "mask": case.normal(26, 37) > -1,
        "bias": case.normal(26, 4, 37),
        "q_starts": torch.tensor([0, 20, 0, 4]),
    }
    case.check(*ops.attention(*tensors_of(case), window=9, **options), window=9, **options)

    flags = torch.tensor([True, False, True, False])
    spelled = {"causal_flags": flags, "window_left": 6, "window_right": 2, **options}
    case.check(*ops.attention(*tensors_of(case), **spelled), causal=flags, window=(6, 2), **options)
    torch.library.opcheck(ops.attention.default, tensors_of(case), spelled)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 4, "window_left": 1}, "window must be left out"),
        ({"causal": False, "causal_flags": torch.ones(4, dtype=bool)}, "causal is False"),
        ({"shard": [1]}, "shard is"),
        ({"sink_logits": torch.ones(4, requires_grad=True)}, "sink_logits requires grad"),
    ],
)
def test_attention_refuses(case, options, message):
    with pytest.raises(ValueError, match=message):
        ops.attention(*tensors_of(case), **options)


def test_shards_merge(rng):
    q, k, v = (normal(rng, n, 2, 16, framework="torch", dtype="bfloat16") for n in (3, 10, 10))
    lengths = torch.tensor([3]), torch.tensor([10])
    options = {"layout": "NHD", "out_dtype": torch.float32}
    parts = [
        ops.attention(
            q, k[None, rank::2], v[None, rank::2], *lengths, shard=[rank, 2, 1], **options
        )
        for rank in range(2)
    ]
    outs, lses = map(list, zip(*parts, strict=True))
    assert_close(ops.merge(outs, lses, out_dtype=torch.bfloat16)[0], attend(q, k, v)[0])
    torch.library.opcheck(ops.merge.default, (outs, lses), {"out_dtype": torch.bfloat16})
    torch.library.opcheck(ops.attention.default, (q, k, v, *lengths), options)


def test_write_declares_all_that_it_changes(rng):
    keys, values = (torch.zeros(2, 1, 4, 16, dtype=torch.int8) for _ in range(2))
    scales = {name: torch.zeros(2, 1, 4) for name in ("key_scale", "value_scale")}
    k, v = (normal(rng, 3, 1, 16, framework="torch") for _ in range(2))
    slots = torch.tensor([5, -1, 0])
    torch.library.opcheck(ops.write.default, (keys, values, k, v, slots), scales)

    rope = {"key_rope": torch.zeros(2, 1, 4, 16), "k_rope": -k}
    torch.library.opcheck(ops.write.default, (keys.float(), values.float(), k, v, slots), rope)


def test_convolve_carries_its_state_between_chunks(rng):
    x, weight = normal(rng, 9, 20, framework="torch"), normal(rng, 3, 20, framework="torch")
    state = torch.zeros(2, 20)
    rows = {"reads": torch.tensor([[0, 1]]), "residual": True}
    first = (x[:5], weight, torch.tensor([5]), torch.tensor([5]), state)
    second = (x[5:], weight, torch.tensor([4]), torch.tensor([9]), state)
    writes = torch.tensor([-1, -1, -1, 0, 1])

    out = torch.cat([ops.convolve(*first, writes=writes, **rows), ops.convolve(*second, **rows)])

    padded = torch.nn.functional.pad(x.double(), (0, 0, 2, 0))
    assert_close(out, x + sum(weight[tap] * padded[tap : tap + 9] for tap in range(3)))
    torch.library.opcheck(ops.convolve.default, second, {"writes": writes[1:], **rows})
    torch.library.opcheck(ops.convolve.default, first[:-1])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_step_is_one_graph(rng, backend):
    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def step(q, pool, k, slots, q_lens, kv_lens, table):
        values = pool[..., :16]  # Latent attention: two arguments share their memory.
        ops.write(pool, values, k, None, slots)
        out, lse = ops.attention(q, pool, values, q_lens, kv_lens, table, window=6)
        return ops.merge([out, out], [lse, lse])[0]

    q, k = (normal(rng, 12, heads, 24, framework="torch") for heads in (4, 2))
    pool = torch.full((3, 2, 4, 24), np.nan)
    expected, _ = attend(q, k, k[..., :16], window=6)
    for start, end in [(0, 7), (7, 12)]:
        batch = torch.tensor([end - start]), torch.tensor([end]), torch.tensor([[0, 1, 2]])
        with torch.compiler.set_stance("fail_on_recompile" if start else "default"):
            out = step(
                q[start:end].clone(), pool, k[start:end].clone(), torch.arange(start, end), *batch
            )
        assert_close(out, expected[start:end])


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", False), ("inductor", True)])
def test_a_compiled_write_fills_each_view_of_a_pool(rng, backend, dynamic):
    def write(pool, scales, k, slots):
        ops.write(pool[0], pool[1], k, k, slots, key_scale=scales[0], value_scale=scales[1])

    k = normal(rng, 4, 1, 16, framework="torch")
    results = []
    for function in (write, torch.compile(write, fullgraph=True, backend=backend, dynamic=dynamic)):
        results.append((torch.zeros(2, 1, 1, 4, 16, dtype=torch.int8), torch.zeros(2, 1, 1, 4)))
        function(*results[-1], k, torch.arange(4))
    assert (results[1][1] > 0).all()
    torch.testing.assert_close(*results)
