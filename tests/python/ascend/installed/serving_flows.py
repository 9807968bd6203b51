"""Whole flows of Ascend attention backends, in strict mode. Run by test_ascend_install.py."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ascend_cases import COMPRESSED, Requests, causal, ends, in_layout, int32, poison, randn, to_nz
from torch.nn.functional import pad

from splitfuse import ascend

pytestmark = [pytest.mark.usefixtures("torch_npu"), pytest.mark.ascend(strict=True)]

SINKS = BLOCK = WINDOW = 128


def empty_caches(case):
    sizes = (case.num_blocks, case.block_size)
    return [poison(parts[0], *sizes, *parts[0].shape[1:]) for parts in (case.k, case.v)]


def head_options(case):
    return {"num_heads": case.heads, "num_key_value_heads": case.kv_heads, "scale": case.scale}


class SinkModel:
    """Learned sink rows are written to block 0, which is put before every request's blocks."""

    def __init__(self, torch_npu, q_lens, kv_lens, value_dim=128):
        case = Requests(q_lens, kv_lens, dim=192, value_dim=value_dim, block_size=BLOCK)
        key, value = randn(SINKS, 2, 192), randn(SINKS, 2, value_dim)
        self.case, self.caches = case, empty_caches(case)
        write = torch_npu._npu_reshape_and_cache
        write(torch.cat(case.k), torch.cat(case.v), *self.caches, slot_indices=case.all_slots())
        write(key, value, *self.caches, torch.arange(SINKS, dtype=torch.int32, device="npu"))
        self.table, self.kv_lens = pad(case.table, (1, 0)), int32(kv_lens) + SINKS
        case.k = [torch.cat([key, k]) for k in case.k]
        case.v = [torch.cat([value, v]) for v in case.v]

    def attend(self, query, key, value, **options):
        return torch.ops.custom.npu_fused_infer_attention_sink(
            query,
            key,
            value,
            atten_mask=COMPRESSED.to("npu", non_blocking=True).bool(),
            num_query_heads=4,
            num_key_value_heads=2,
            sink_number=SINKS,
            softmax_scale=self.case.scale,
            **options,
        )[0]

    def attend_paged(self, query, q_lens, **options):
        return self.attend(
            query,
            *(cache.flatten(2) for cache in self.caches),
            actual_seq_qlen=int32(ends(q_lens)),
            actual_seq_kvlen=self.kv_lens,
            block_table=self.table,
            block_size=BLOCK,
            **options,
        )

    def atb(self, query):
        return {
            "query": query,
            "key_cache": self.caches[0],
            "value_cache": self.caches[1],
            "block_table": self.table,
            "context_lens": self.kv_lens,
            "num_heads": 4,
            "num_kv_heads": 2,
            "scale_value": self.case.scale,
            "out": poison(query, len(query), 4, self.caches[1].shape[-1]),
        }


WINDOWED = {"sparse_mode": 4, "pre_tokens": WINDOW, "next_tokens": 0}


def sinks_and_window(i, j, p):
    return (j <= p) & ((j < SINKS) | (j >= p - WINDOW))


@pytest.mark.parametrize(
    ("options", "sees"), [(WINDOWED, sinks_and_window), ({"sparse_mode": 3}, causal)]
)
def test_sinks_in_block_zero_with_chunked_prefill(torch_npu, options, sees):
    model = SinkModel(torch_npu, [150, 20, 1], [150, 400, 130])
    out = model.attend_paged(torch.cat(model.case.q), model.case.q_lens, **options)
    model.case.check(out, model.case.expect(sees))


def test_sinks_in_block_zero_with_padded_decode(torch_npu):
    model = SinkModel(torch_npu, [1, 1, 1], [400, 129, 3])
    # The two padding requests see only the sinks.
    model.table = pad(model.table, (0, 0, 0, 2))
    model.kv_lens = pad(model.kv_lens, (0, 2), value=SINKS)
    query = torch.cat([*model.case.q, randn(2, 4, 192)])
    windowed = model.attend_paged(query, [1] * 5, **WINDOWED)
    model.case.check(windowed[:3], model.case.expect(sinks_and_window))
    arguments = model.atb(query)
    torch_npu._npu_paged_attention(**arguments)
    model.case.check(arguments["out"][:3], model.case.expect())
    torch.testing.assert_close(windowed[3:], arguments["out"][3:], atol=2**-8, rtol=2**-7)


def test_sinks_in_block_zero_with_a_widened_splitfuse_mask(torch_npu):
    model = SinkModel(torch_npu, [5, 1], [12, 30], value_dim=192)
    positions = torch.tensor([7, 8, 9, 10, 11, 29])
    mask = ascend.AttentionMaskBuilder().get_splitfuse_attn_mask(
        [12, 30], positions, torch.bfloat16
    )
    arguments = model.atb(torch.cat(model.case.q))
    with ascend.settings(strict=False):  # Blocks of 128 by 192 are beyond this operator's limit.
        torch_npu._npu_paged_attention_splitfuse(
            **arguments, mask=pad(mask, (SINKS, 0)), seq_len=int32([5, 1])
        )
    model.case.check(arguments["out"], model.case.expect(causal))


def test_sinks_before_a_fresh_prompt(torch_npu):
    model = SinkModel(torch_npu, [20], [20])
    (query,), (key,), (value,) = model.case.q, model.case.k, model.case.v
    expected = model.case.expect(causal)
    lengths = {"actual_seq_qlen": int32([20]), "actual_seq_kvlen": model.kv_lens}
    model.case.check(model.attend(query, key, value, sparse_mode=3, **lengths), expected)

    # The flash operator needs a query for every key, so the sinks get queries too.
    query, out = torch.cat([randn(SINKS, 4, 192), query]), poison(query, SINKS + 20, 4, 128)
    mask = ascend.AttentionMaskBuilder().get_attn_mask(SINKS + 20, query.dtype)
    torch_npu._npu_flash_attention(
        query, key, value, mask, model.kv_lens, model.case.scale, 4, 2, out
    )
    model.case.check(out[SINKS:], expected)


@pytest.mark.parametrize(("form", "kv_lens"), [(None, [40]), ("flat", [300, 41, 9])])
def test_prefill_with_the_compressed_mask_and_tensors_for_lengths(torch_npu, form, kv_lens):
    case = Requests([40, 1, 9][: len(kv_lens)], kv_lens, dim=128, block_size=BLOCK)
    arguments = case.fused("TND", form, atten_mask=COMPRESSED, sparse_mode=3)
    arguments["actual_seq_lengths"] = int32([0, *ends(case.q_lens)])[1:]
    arguments["actual_seq_lengths_kv"] = int32(kv_lens)
    case.check(torch_npu.npu_fused_infer_attention_score(**arguments), case.expect(causal))


def partial_attention(case, queries, keys, values, *, masked):
    return torch.ops.npu.npu_fused_infer_attention_score(
        *map(torch.cat, (queries, keys, values)),
        **head_options(case),
        input_layout="TND",
        atten_mask=COMPRESSED if masked else None,
        sparse_mode=3 if masked else 0,
        antiquant_mode=0,
        antiquant_scale=None,
        softmax_lse_flag=True,
        actual_seq_lengths=torch.tensor([len(q) for q in queries]).cumsum(0),
        actual_seq_lengths_kv=ends(map(len, keys)),
    )


def merged(torch_npu, partials):
    """Through one buffer of outputs and LSEs, as they come back from an exchange."""
    joined = torch.stack([torch.cat([out.float(), lse], -1) for out, lse in partials]).flatten(1, 2)
    out, _ = torch_npu.npu_attention_update(joined[..., -1].unbind(), joined[..., :-1].unbind(), 0)
    return out.view(partials[0][0].shape).to(partials[0][0].dtype)


@pytest.mark.parametrize("ranks", [2, 3])
def test_head_and_tail_attention_with_its_merge(torch_npu, ranks):
    case = Requests([36, 12], [36, 12], dim=64)
    q, k, v = ([x.chunk(2 * ranks) for x in parts] for parts in (case.q, case.k, case.v))
    pieces = {}
    for rank in range(ranks):
        for piece in (rank, 2 * ranks - 1 - rank):
            own = [[request[piece] for request in parts] for parts in (q, k, v)]
            partials = [partial_attention(case, *own, masked=True)]
            if piece > 0:
                earlier = [[torch.cat(request[:piece]) for request in parts] for parts in (k, v)]
                partials.append(partial_attention(case, own[0], *earlier, masked=False))
            pieces[piece] = merged(torch_npu, partials).split([len(x) for x in own[0]])
    out = torch.cat([pieces[piece][request] for request in (0, 1) for piece in range(2 * ranks)])
    case.check(out, case.expect(causal))


def test_a_chunk_merges_with_its_loaded_context(torch_npu):
    case = Requests([6, 4, 5], [46, 4, 22], dim=64)
    context = int32([[40, 0], [0, 0], [17, 0]])[:, 0]
    key, value = torch.empty(2, 57, 2, 64, dtype=case.dtype, device="npu")
    side = torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch_npu.npu.stream(side):
        caches, starts = (case.paged(case.k), case.paged(case.v)), int32([0, 0, 0])
        torch_npu.atb.npu_paged_cache_load(
            *caches, case.table, context, seq_starts=starts, key=key, value=value
        )
    torch.npu.current_stream().wait_stream(side)
    loaded = [tensor.split(context.tolist()) for tensor in (key, value)]
    new = [[x[n:] for x, n in zip(parts, context, strict=True)] for parts in (case.k, case.v)]
    partials = [
        partial_attention(case, case.q, *loaded, masked=False),
        partial_attention(case, case.q, *new, masked=True),
    ]
    assert partials[0][1][6:10].eq(torch.inf).all()
    case.check(merged(torch_npu, partials), case.expect(causal))


def test_decode_over_two_ranks_of_which_one_lacks_a_request(torch_npu):
    case = Requests([1, 1, 1], [41, 1, 20], dim=64)
    lengths = np.array([[[21, 20]], [[1, 0]], [[10, 10]]])
    partials = []
    for rank in (0, 1):
        shard = Requests([1, 1, 1], lengths[:, 0, rank].tolist(), dim=64)
        shard.q, shard.k, shard.v = case.q, *([x[rank::2] for x in xs] for xs in (case.k, case.v))
        arguments = shard.fused("TND", "flat", actual_seq_lengths_kv=lengths[:, 0, rank])
        partials.append(
            torch_npu.npu_fused_infer_attention_score(**arguments, softmax_lse_flag=True)
        )
    case.check(merged(torch_npu, partials), case.expect())


@pytest.mark.parametrize("fused", [True, False])
def test_a_captured_decode_is_given_new_lengths_and_replayed(torch_npu, fused):
    case = Requests([1, 1, 1, 1], [2, 40, 17, 1], dim=64)
    expected = case.expect()
    if fused:
        arguments = case.fused("TND", "flat", softmax_lse_flag=True)
        query_size = torch_npu._npu_fused_infer_attention_score_get_max_workspace
        operator, lengths = torch_npu.npu_fused_infer_attention_score.out, "actual_seq_lengths_kv"
        workspace = query_size(**arguments)
        arguments["out"] = result = torch.empty_like(arguments["query"]), torch.empty(4, 4, 1)
    else:
        arguments = case.atb(paged=True)
        operator, lengths = torch_npu._npu_paged_attention, "context_lens"
        workspace = torch_npu._npu_paged_attention_get_workspace(**arguments)
        result = arguments["out"]
    arguments["workspace"] = torch_npu._C._weak_ref_tensor(workspace)

    stream, event = torch_npu.npu.current_stream(), torch.npu.ExternalEvent()
    event.wait(stream)
    event.reset(stream)
    torch.npu.graph_task_group_begin(stream)
    operator(**arguments | {lengths: int32([1, 1, 1, 1])})
    handle = torch.npu.graph_task_group_end(stream)

    updates = torch.npu.Stream()
    with torch.npu.stream(updates):
        torch.npu.graph_task_update_begin(updates, handle)
        operator(**arguments)
        torch.npu.graph_task_update_end(updates)
        event.record(updates)
    case.check(result, expected)


def test_decode_padded_to_a_graph_size(torch_npu):
    case = Requests([1, 1], [130, 7], dim=64, block_size=BLOCK)
    complete = [case.paged(parts).flatten(2).nan_to_num(0) for parts in (case.k, case.v)]
    slots = int32([case.slots(0)[-1], case.slots(1)[-1], -1, -1])[:, None]
    block_size = torch.zeros((), device="npu", dtype=torch.int32) + BLOCK
    indices = torch.cat((slots // block_size, slots % block_size), dim=1)
    caches = [cache.clone() for cache in complete]
    for cache, parts in zip(caches, (case.k, case.v), strict=True):
        cache.flatten(0, 1)[slots[:2, 0]] = 0
        new = torch.cat([parts[0][-1:], parts[1][-1:], poison(cache, 2, 2, 64)]).flatten(1)
        torch_npu.npu_scatter_nd_update_(cache, indices, new)
    assert all(map(torch.equal, caches, complete))
    out, _ = torch_npu.npu_fused_infer_attention_score(
        query=in_layout(torch.cat([*case.q, randn(2, 4, 64)])[:, None], "BSH"),
        key=caches[0],
        value=caches[1],
        query_rope=None,
        key_rope=None,
        atten_mask=None,
        sparse_mode=0,
        block_table=pad(case.table, (0, 0, 0, 2)),
        block_size=BLOCK,
        actual_seq_lengths_kv=[130, 7, 1, 1],
        **head_options(case),
    )
    case.check(out[:2], case.expect(), "BSH")
    assert out.isfinite().all()


@pytest.mark.ascend(chip="310P", strict=True)
def test_310p_prefill_aligned_to_16_tokens(torch_npu):
    case = Requests([21, 6], [21, 6], dtype=torch.float16)
    arguments = case.atb(paged=False, seq_len=int32(case.q_lens))
    for name in ("query", "key", "value", "out"):
        arguments[name] = ascend.aligned_16(arguments[name])
    mask = ascend.nd_to_nz_2d(ascend.AttentionMaskBuilder().get_attn_mask(21, case.dtype))
    mask = torch_npu.npu_format_cast(mask.repeat(2, 1, 1, 1), 29)
    torch_npu._npu_flash_attention(**arguments, mask=mask)
    case.check(arguments["out"][:27], case.expect(causal))


@pytest.mark.ascend(chip="310P", strict=True)
@pytest.mark.parametrize("compressed", [True, False])
def test_310p_splitfuse(torch_npu, compressed, monkeypatch):
    if not compressed:
        monkeypatch.delattr(torch_npu, "_npu_flash_attention_v3")
    assert ascend.is_compressed_mask_supported() == compressed
    case = Requests([30, 1, 3], [100, 70, 3], dim=64, dtype=torch.float16, block_size=64)
    caches = [torch_npu.npu_format_cast(to_nz(cache), 29) for cache in empty_caches(case)]
    torch_npu._npu_reshape_and_cache(
        torch.cat(case.k), torch.cat(case.v), *caches, case.all_slots()
    )
    starts = int32([0, *ends(case.q_lens)])
    q_lens = torch.empty(8, dtype=torch.int32, device="cpu", pin_memory=True)[:3]
    torch.sub(starts[1:], starts[:-1], out=q_lens)
    arguments = case.atb(paged=True, key_cache=caches[0], value_cache=caches[1], seq_len=q_lens)
    builder = ascend.AttentionMaskBuilder310(torch.device("npu"), 256)
    if compressed:
        mask = builder.get_compressed_splitfuse_mask("npu")
        torch_npu._npu_paged_attention_splitfuse_v2(**arguments, mask=mask, mask_type=5)
    else:
        step = SimpleNamespace(query_start_loc=starts, seq_lens=int32(case.kv_lens))
        torch_npu._npu_paged_attention_splitfuse(**arguments, mask=builder.get_splitfuse_mask(step))
    case.check(arguments["out"], case.expect(causal))
