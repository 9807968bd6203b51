"""Every operator under `torch.compile` and in a graph. Run by test_ascend_install.py."""

import copy
import os

import pytest
import torch
from ascend_cases import COMPRESSED, Requests, causal, int32, on_device, randn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

from splitfuse import ascend

pytestmark = pytest.mark.usefixtures("torch_npu")

BACKEND = os.environ.get("SPLITFUSE_TEST_BACKEND", "aot_eager")
FUSED = "npu_fused_infer_attention_score"


def example_calls():
    """For each operator, its arguments by name."""
    step, decode, fresh = (
        Requests(q_lens, kv_lens)
        for q_lens, kv_lens in (([3, 5], [20, 9]), ([1, 1], [20, 9]), ([3, 5], [3, 5]))
    )
    seq_len, small = int32([3, 5]), COMPRESSED[:128, :128].clone()
    masked = {"atten_mask": COMPRESSED, "sparse_mode": 3}
    v1 = step.fused("TND", "flat", softmax_lse_flag=True, **masked)
    v2 = step.fused_v2("BNSD_BSND", "nz")
    batched = {"query": randn(2, 3, 128), "key": randn(2, 5, 64), "value": randn(2, 5, 32)}
    heads = {"num_heads": 4, "num_key_value_heads": 2}
    packed, paged = fresh.atb(paged=False, seq_len=seq_len), step.atb(paged=True, seq_len=seq_len)
    caches = {name: paged[name] for name in ("key_cache", "value_cache")}
    write = {"key": randn(3, 2, 32), "value": randn(3, 2, 32), **caches}
    load = {"key": randn(29, 2, 32), "value": randn(29, 2, 32), **caches}
    scatter = {"input": randn(4, 6), "indices": int32([[2], [-1]]), "updates": randn(2, 6)}
    x, cos, sin = randn(3, 2, 1, 3, 16)
    sparse = {"query": randn(2, 3, 4, 32), "key": randn(2, 9, 1, 32)}
    return {
        FUSED: v1,
        f"{FUSED}.out": v1 | {"out": [randn(8, 4, 32), torch.zeros(8, 4, 1)]},
        f"{FUSED}_v2": v2,
        f"{FUSED}_v2.out": v2 | {"attention_out": randn(2, 5, 4, 32), "softmax_lse": randn(1)},
        f"_{FUSED}_get_max_workspace": v1,
        f"_{FUSED}_v2_get_max_workspace": v2,
        f"_{FUSED}_infer_output": {"query": x[0], "value": x[1]},
        f"_{FUSED}_v2_infer_output": {"query": x[0], "value": x[1]},
        "npu_fused_infer_attention_sink": step.fused_v2(
            "TND", "flat", actual_seq_qlen=int32([3, 8]), actual_seq_kvlen=int32([20, 9])
        ),
        "npu_incre_flash_attention": batched | heads | {"query": randn(2, 1, 128)},
        "npu_prompt_flash_attention": batched | heads | {"actual_seq_lengths_kv": [4, 5]},
        "npu_fusion_attention": batched | {"head_num": 4, "input_layout": "BSH", "seed": 5},
        "npu_attention_update": {
            "lse": [torch.randn(5), torch.randn(5)],
            "local_out": [randn(5, 8), randn(5, 8)],
            "update_type": 0,
        },
        "_npu_flash_attention": packed | {"mask": small},
        "_npu_flash_attention_v3": packed | {"mask": small},
        "_npu_flash_attention_unpad": packed,
        "_npu_flash_attention_unpad_v2": packed,
        "_npu_flash_attention_qlens": paged | {"mask": small},
        "_npu_paged_attention": decode.atb(paged=True),
        "_npu_paged_attention_get_workspace": decode.atb(paged=True),
        "_npu_paged_attention_splitfuse": paged | {"mask": randn(8, 20)},
        "_npu_paged_attention_splitfuse_v2": paged | {"mask": COMPRESSED},
        "_npu_reshape_and_cache": write | {"slot_indices": int32([4, -1, 17])},
        "npu_scatter_pa_kv_cache": write
        | {"slot_mapping": int32([4, 2, 17]), "cache_mode": "Norm"},
        "npu_paged_cache_load": load | {"block_table": step.table, "context_lens": int32([20, 9])},
        "npu_gather_pa_kv_cache": load | {"block_tables": step.table, "seq_lens": int32([20, 9])},
        "npu_scatter_nd_update_": scatter,
        "npu_scatter_nd_update": scatter,
        "npu_format_cast": {"input": x, "acl_format": 29},
        "npu_quantize": {
            "input": x,
            "scales": torch.rand(16),
            "zero_points": None,
            "dtype": torch.qint8,
            "axis": -1,
        },
        "npu_rms_norm": {"input": x, "gamma": randn(16)},
        "npu_rotary_mul": {"input": x, "r1": cos, "r2": sin},
        "npu_interleave_rope": {"x": x, "cos": cos, "sin": sin},
        "npu_kv_rmsnorm_rope_cache": {
            "kv": randn(2, 1, 3, 48),
            "gamma": randn(32),
            "cos": cos,
            "sin": sin,
            "index": torch.arange(6),
            "k_cache": randn(2, 4, 1, 16),
            "ckv_cache": randn(2, 4, 1, 32),
            "cache_mode": "PA",
            "is_output_kv": True,
        },
        "npu_transpose_batchmatmul": {
            "input": x[:, 0],
            "weight": randn(2, 16, 5),
            "perm_y": [1, 0, 2],
        },
        "npu_lightning_indexer": sparse | {"weights": randn(2, 3, 4), "sparse_count": 5},
        "npu_sparse_flash_attention": sparse
        | {
            "value": randn(2, 9, 1, 16),
            "sparse_indices": torch.randint(9, (2, 3, 1, 4)),
            "scale_value": 0.1,
            "return_softmax_lse": True,
        },
    }


CALLS = example_calls()


def find(root, name):
    for part in name.split("."):
        root = getattr(root, part)
    return root


def both_spellings(name):
    operator = find(ascend, name)
    return operator, find(getattr(torch.ops, operator.namespace), name)


def assert_same(name, results, arguments):
    """The results, and whatever was written to the arguments, are those of a direct call."""
    written = copy.deepcopy(CALLS[name])
    expected = find(ascend, name)(**written)
    if name.endswith(("workspace", "infer_output")):  # Their contents mean nothing.
        results, expected = ([x.zero_() for x in tree_leaves(xs)] for xs in (results, expected))
    for got, wanted in zip(
        *map(tree_leaves, ([results, arguments], [expected, written])), strict=True
    ):
        if isinstance(wanted, torch.Tensor):
            # Generated code may add up the float32 mean of squares in another order.
            is_sum = (BACKEND, name, wanted.dtype) == ("inductor", "npu_rms_norm", torch.float32)
            rtol = 2**-22 if is_sum else 0
            torch.testing.assert_close(got, wanted, rtol=rtol, atol=0, equal_nan=True)
        else:
            assert got == wanted


def test_every_operator_has_an_example():
    operators = {name for name in ascend.__all__ if hasattr(getattr(ascend, name), "namespace")}
    assert operators == {name.removesuffix(".out") for name in CALLS}


@pytest.mark.parametrize("name", CALLS)
def test_compiled_whole(name):
    direct, registered = both_spellings(name)
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True, backend=BACKEND)
    def call_both(first, second):
        return direct(**first), registered(**second)

    arguments = [on_device(CALLS[name]), on_device(CALLS[name])]
    for results, given in zip(call_both(*arguments), arguments, strict=True):
        assert_same(name, results, given)


@pytest.mark.parametrize("name", CALLS)
def test_captured_and_replayed(name):
    for operator in both_spellings(name):
        arguments, graph = on_device(CALLS[name]), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            results = operator(**arguments)
        for given, before in zip(*map(tree_leaves, (arguments, CALLS[name])), strict=True):
            if isinstance(before, torch.Tensor):
                torch.testing.assert_close(given, before, rtol=0, atol=0, equal_nan=True)
        graph.replay()
        assert_same(name, results, arguments)


def torchair_backend():
    import torchair

    config = torchair.CompilerConfig()
    config.mode = "max-autotune"
    config.experimental_config.frozen_parameter = True
    torchair.patch_for_hcom()
    return torchair.get_npu_backend(compiler_config=config)


@pytest.mark.parametrize("backend", ["torchair", BACKEND])
def test_a_compiled_decode_writes_its_cache_and_takes_new_lengths(torch_npu, backend):
    from torchair.scope import npu_stream_switch, npu_wait_tensor, super_kernel

    def decode(query, new, caches, slots, table, lengths):
        block_size = torch.zeros((), device="npu", dtype=torch.int32) + caches.shape[2]
        indices = torch.stack([slots // block_size, slots % block_size], dim=1)
        with super_kernel("write", None), npu_stream_switch("side", 0):
            torch_npu.npu_scatter_nd_update_(caches[0], indices, npu_wait_tensor(new[0], query))
            torch_npu.npu_scatter_nd_update_(caches[1], indices, new[1])
        return torch_npu.npu_fused_infer_attention_score(
            query.npu(),
            caches[0],
            caches[1],
            num_heads=4,
            num_key_value_heads=2,
            scale=0.9 * 32**-0.5,
            block_table=table,
            actual_seq_lengths_kv=lengths,
        )[0]

    torch.compiler.reset()
    counter = CompileCounterWithBackend(torchair_backend() if backend == "torchair" else backend)
    compiled = torch.compile(decode, fullgraph=True, dynamic=True, backend=counter)
    for lengths in ([70, 19, 5], [66, 30, 12]):
        case = Requests([1, 1, 1], lengths)
        complete = torch.stack([case.paged(parts).flatten(2) for parts in (case.k, case.v)])
        slots = int32([case.slots(request)[-1] for request in range(3)])
        caches, new = complete.npu(), complete.flatten(1, 2)[:, slots]
        caches.flatten(1, 2)[:, slots] = 0
        query = torch.stack(case.q).flatten(2)
        out = compiled(*on_device([query, new]), caches, slots.npu(), case.table.npu(), lengths)
        case.check(out, case.expect(causal), "BSH")
        torch.testing.assert_close(caches, complete, rtol=0, atol=0, equal_nan=True)
        assert out.is_npu
    assert counter.frame_count == 1


@pytest.mark.skipif(BACKEND != "inductor", reason="make test-ascend-inductor runs it")
@pytest.mark.parametrize("skipped", [0, 1])
def test_inductor_writes_to_the_right_half_of_one_cache_tensor(torch_npu, skipped):
    @torch.compile(fullgraph=True, dynamic=True, backend="inductor")
    def write(key, value, caches, slots):
        torch_npu._npu_reshape_and_cache(key, value, caches[0], caches[1], slots)
        torch_npu._npu_reshape_and_cache(value, key, caches[0], caches[1], slots[:1].expand(3))

    torch.compiler.reset()
    key, value, slots = on_device([randn(3, 5, 8), randn(3, 5, 8), int32([9, 2, 20])])
    layers = torch.zeros(2, 2, 4, 6, 5, 8, dtype=key.dtype, device="npu")
    expected = torch.zeros_like(layers)
    rows = expected[skipped].flatten(1, 2)
    rows[0, slots], rows[1, slots] = key, value
    rows[0, 9], rows[1, 9] = value[2], key[2]
    write(key, value, layers[skipped], slots)
    assert torch.equal(layers, expected)


def test_a_direct_call_may_give_its_lengths_in_any_container(torch_npu):
    case = Requests([3, 5], [20, 9])
    arguments = case.fused("TND", "flat", actual_seq_lengths=int32([3, 8]))
    compiled = torch.compile(
        lambda given: torch_npu.npu_fused_infer_attention_score(**given),
        fullgraph=True,
        backend=BACKEND,
    )
    case.check(compiled(arguments), case.expect())


def test_a_cache_load_whose_size_follows_from_its_lengths(torch_npu):
    case = Requests([1, 1], [20, 9])
    caches = on_device([case.paged(case.k), case.paged(case.v), case.table])

    def load(lengths):
        return torch_npu.atb.npu_paged_cache_load(*caches, lengths)

    compiled = torch.compile(load, fullgraph=True, dynamic=True, backend=BACKEND)
    for count in (9, 4):
        assert torch.equal(compiled(int32([20, count]))[1], torch.cat(case.v)[: 20 + count])
    lengths, graph = int32([20, 9]).npu(), torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="during graph capture"), torch.npu.graph(graph):
        load(lengths)


def test_compiled_code_calls_a_kernel_for_the_device():
    @torch.library.custom_op("compiled::add_one", mutates_args=["out"], device_types="npu")
    def add_one(x: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(x + torch.ones(1, device="npu"))

    x, out = torch.ones(2, device="npu"), torch.zeros(2, device="npu")
    torch.compile(lambda: add_one(x * 2, out), fullgraph=True, backend=BACKEND)()
    assert out.tolist() == [3, 3]


@pytest.mark.parametrize("warm", [False, True])
def test_a_compiled_function_in_a_graph(warm):
    x, graph = torch.ones(2, device="npu"), torch.npu.NPUGraph()
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x * 2, fullgraph=True, backend=torchair_backend())
    if warm:
        compiled(x)
    with torch.npu.graph(graph):
        out = compiled(x)
    x += 1
    graph.replay()
    assert out.tolist() == [4, 4]


def test_a_compiled_function_waits_for_a_paused_replay():
    x, graph, event = torch.ones(2, device="npu"), torch.npu.NPUGraph(), torch.npu.ExternalEvent()
    with torch.npu.graph(graph):
        event.wait()
        x += 1
    graph.replay()
    out = torch.compile(lambda x: x * 2, fullgraph=True, backend=BACKEND)(x)
    event.record()
    assert out.tolist() == [4, 4]
