"""A latent attention layer, dense and sparse, in strict mode. Run by test_ascend_install.py."""

import numpy as np
import pytest
import torch
from ascend_cases import COMPRESSED, Requests, causal, cos_and_sin, ends, int32, on_device, randn

from oracle import assert_close

pytestmark = [pytest.mark.usefixtures("torch_npu"), pytest.mark.ascend(strict=True)]

HEADS, LATENT, ROPE, BLOCK = 4, 512, 64, 16


class Layer:
    """Caches that the operators fill. `case` holds their rows, as the oracle's keys and values."""

    def __init__(self, torch_npu, q_lens, kv_lens, cache_mode="PA"):
        self.case = case = Requests(q_lens, kv_lens, kv_heads=1, dim=LATENT + ROPE)
        positions = torch.cat([torch.arange(length) for length in kv_lens])
        angles = positions.view(-1, 1, 1, 1) * torch.logspace(0, -4, ROPE // 2)
        self.rope, self.latent = (
            torch.full(
                (case.num_blocks, BLOCK, 1, width), torch.nan, dtype=case.dtype, device="npu"
            )
            for width in (ROPE, LATENT)
        )
        _, _, rope, latent = torch_npu.npu_kv_rmsnorm_rope_cache(
            torch.cat(case.k)[:, None],
            randn(LATENT),
            *cos_and_sin(angles, case.dtype),
            case.all_slots().long(),
            self.rope,
            self.latent,
            cache_mode=cache_mode,
            is_output_kv=True,
        )
        case.k = torch.cat([latent, rope], dim=-1)[:, 0].split(kv_lens)
        case.v = latent[:, 0].split(kv_lens)
        self.query, self.query_rope = torch.cat(case.q).npu().split([LATENT, ROPE], dim=-1)


@pytest.mark.parametrize("nz", [False, True])
def test_decode_in_a_graph_with_a_padding_request(torch_npu, nz):
    layer = Layer(torch_npu, [1, 1, 1], [40, 17, 1], "PA_NZ" if nz else "PA")
    case, weight = layer.case, randn(HEADS, LATENT, 128).npu()
    latent, rope = (
        cache.view(len(cache), 1, -1, BLOCK, 16) if nz else cache.view(len(cache), 1, BLOCK, -1)
        for cache in (layer.latent, layer.rope)
    )
    shaping = {
        "query": layer.query[:, :, None],
        "query_rope": layer.query_rope[:, :, None],
        "value": latent,
        "input_layout": "BNSD_NBSD",
        "num_query_heads": HEADS,
        "num_key_value_heads": 1,
        "block_table": case.table.npu(),
    }
    others = {"key": latent, "key_rope": rope, "block_size": BLOCK, "softmax_scale": case.scale}
    attend = torch_npu.npu_fused_infer_attention_score_v2.out
    graph, event, stream = torch.npu.NPUGraph(), torch.npu.ExternalEvent(), torch.npu.Stream()
    with torch.npu.graph(graph, stream=stream):
        out = torch_npu._npu_fused_infer_attention_score_v2_infer_output(**shaping)
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        attend(**shaping, **others, actual_seq_kvlen=[1, 1, 1], out=out)
        handle = torch.npu.graph_task_group_end(stream)
        projected = torch_npu.npu_transpose_batchmatmul(out[0][:, :, 0], weight)

    graph.replay()
    torch.npu.graph_task_update_begin(stream, handle)
    attend(**shaping, **others, actual_seq_kvlen=[40, 17, 0], out=out)
    torch.npu.graph_task_update_end(stream)
    event.record(stream)
    expected, _ = case.expect(hidden=lambda request: torch.full((1, 40), request == 2))
    assert_close(out[0][:, :, 0].transpose(0, 1), expected)
    assert_close(projected, torch.einsum("hbl,hlv->bhv", out[0][:, :, 0].double(), weight.double()))


def test_a_chunk_expands_its_context_piece_by_piece(torch_npu):
    layer = Layer(torch_npu, [5, 4], [45, 4])
    case, weight = layer.case, randn(LATENT, HEADS * 256) / 20

    def expand(latent, rope):
        plain, value = (
            (latent[:, 0].float() @ weight.float()).to(case.dtype).view(-1, HEADS, 256).chunk(2, -1)
        )
        return plain, value, rope.expand(-1, HEADS, -1)

    def attend(latent, rope, lengths, **options):
        key, value, rope = expand(latent, rope)
        out, lse = torch_npu.npu_fused_infer_attention_score(
            layer.query[..., :128],
            key,
            value,
            query_rope=layer.query_rope,
            key_rope=rope,
            num_heads=HEADS,
            input_layout="TND",
            scale=case.scale,
            actual_seq_lengths=[5, 9],
            actual_seq_lengths_kv=ends(lengths),
            softmax_lse_flag=True,
            **options,
        )
        return lse.flatten(), out.float().flatten(0, 1)

    new = torch.cat([case.k[0][40:], case.k[1]]).split([LATENT, ROPE], dim=-1)
    parts = [attend(*new, [5, 4], atten_mask=COMPRESSED, sparse_mode=3)]
    for start, count in ((0, 32), (32, 8)):
        loaded = torch_npu.atb.npu_paged_cache_load(
            layer.latent, layer.rope, case.table, int32([count, 0]), seq_starts=int32([start] * 2)
        )
        parts.append(attend(*loaded, [count, 0]))
    out, _ = torch_npu.npu_attention_update(*zip(*parts, strict=True), 0)

    keys, case.v, ropes = zip(
        *(expand(*k.split([LATENT, ROPE], dim=-1)) for k in case.k), strict=True
    )
    case.k = [torch.cat(pair, dim=-1) for pair in zip(keys, ropes, strict=True)]
    case.q = [torch.cat([q[..., :128], q[..., LATENT:]], dim=-1) for q in case.q]
    assert_close(out.view(9, HEADS, 128), case.expect(causal)[0], case.dtype)


def test_sparse_attention_in_a_graph_follows_its_length_buffers(torch_npu):
    layer = Layer(torch_npu, [2, 3], [60, 25])
    case = layer.case
    index_q, index_k, weights = (
        torch.randint(-3, 4, shape).to(case.dtype) for shape in ((5, 8, 128), (85, 1, 128), (5, 8))
    )
    index_cache = torch.zeros(case.num_blocks, BLOCK, 1, 128, dtype=case.dtype, device="npu")
    q_ends, kv_lens = on_device([int32([1, 2]), int32([1, 1])])
    shared = {
        "block_table": case.table.npu(),
        "actual_seq_lengths_query": q_ends,
        "layout_query": "TND",
    }
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        slots = case.all_slots().npu()[:, None]
        torch_npu.npu_scatter_nd_update_(index_cache.view(-1, 128), slots, index_k[:, 0].npu())
        best, _ = torch.ops._C_ascend.npu_lightning_indexer(
            index_q.npu(),
            index_cache,
            weights.npu(),
            actual_seq_lengths_key=kv_lens,
            layout_key="PA_BSND",
            sparse_count=16,
            **shared,
        )
        out, _, _ = torch.ops._C_ascend.npu_sparse_flash_attention(
            layer.query,
            layer.latent,
            layer.latent,
            best,
            case.scale,
            query_rope=layer.query_rope,
            key_rope=layer.rope,
            actual_seq_lengths_kv=kv_lens,
            layout_kv="PA_BSND",
            **shared,
        )
    q_ends.copy_(int32([2, 5]))
    kv_lens.copy_(int32([60, 25]))
    graph.replay()

    def not_selected(request):
        q, w = (x.double().split(case.q_lens)[request] for x in (index_q, weights))
        k = index_k[:, 0].double().split(case.kv_lens)[request]
        i, j = np.indices((len(q), len(k)))
        scores = torch.einsum("ih,ihj->ij", w, (q @ k.T).relu()).numpy()
        scores = np.where(causal(i, j, i + len(k) - len(q)), scores, -np.inf)
        return torch.from_numpy(np.argsort(-scores, kind="stable").argsort() >= 16)

    case.check(out, case.expect(causal, hidden=not_selected))
