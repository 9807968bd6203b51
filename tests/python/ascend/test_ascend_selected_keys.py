"""The indexer and sparse attention, against float64."""

import numpy as np
import pytest
import torch
from ascend_cases import Requests, causal, ends, everything, int32, largest_scores, padded, randn

from oracle import assert_close, assert_lse_close
from splitfuse import ascend

LAYOUTS = [("TND", "PA_BSND"), ("TND", "TND"), ("BSND", "PA_BSND"), ("BSND", "BSND")]
MODES = [(3, causal), (0, everything)]


def joined(parts, layout):
    return torch.cat(parts) if layout == "TND" else padded(parts)


def stored(case, parts, layout):
    return case.paged(parts) if layout == "PA_BSND" else joined(parts, layout)


def lengths(counts, layout):
    return int32(ends(counts) if layout == "TND" else counts)


def requests_of(tensor, case, layout):
    """Each request's rows, and then all the padding."""
    if layout == "TND":
        return tensor.split([*case.q_lens, len(tensor) - sum(case.q_lens)])
    rows = list(zip(tensor, case.q_lens, strict=True))
    return [*(x[:n] for x, n in rows), torch.cat([x[n:] for x, n in rows])]


def indexer_arguments(case, weights, layout, key_layout):
    return {
        "query": joined(case.q, layout),
        "key": stored(case, case.k, key_layout),
        "weights": joined(weights, layout),
        "actual_seq_lengths_query": lengths(case.q_lens, layout),
        "actual_seq_lengths_key": lengths(case.kv_lens, key_layout),
        "block_table": case.table if key_layout == "PA_BSND" else None,
        "layout_query": layout,
        "layout_key": key_layout,
    }


@pytest.mark.parametrize(("mode", "sees"), MODES)
@pytest.mark.parametrize(("layout", "key_layout"), LAYOUTS)
def test_the_indexer_puts_the_best_first_and_ties_in_order(layout, key_layout, mode, sees):
    case = Requests([7, 1, 0, 4], [40, 70, 5, 3], kv_heads=1, dim=128)
    # Small integers make every score exact, and many of them equal.
    case.q, case.k = ([x.round().clamp(-1, 1) for x in parts] for parts in (case.q, case.k))
    weights = [torch.randint(-1, 3, (count, 4)).float() for count in case.q_lens]
    with ascend.settings(strict=True):
        results = ascend.npu_lightning_indexer(
            **indexer_arguments(case, weights, layout, key_layout),
            sparse_count=36,
            sparse_mode=mode,
            return_value=True,
        )
    assert [x.dtype for x in results] == [torch.int32, case.dtype]
    (*positions, spare), (*values, _) = (requests_of(x, case, layout) for x in results)
    assert spare.eq(-1).all()
    for q, k, w, got, got_values in zip(case.q, case.k, weights, positions, values, strict=True):
        scores = torch.einsum("ih,ihj->ij", w.double(), (q.double() @ k[:, 0].double().T).relu())
        for i, row in enumerate(scores.tolist()):
            visible = [j for j in range(len(k)) if sees(i, j, i + len(k) - len(q))]
            best = sorted(visible, key=lambda j, row=row: -row[j])[:36]
            missing = 36 - len(best)
            assert got[i, 0].tolist() == best + [-1] * missing
            assert got_values[i, 0].tolist() == [row[j] for j in best] + [-np.inf] * missing


def test_without_lengths_the_indexer_takes_every_row():
    query, key, weights = randn(2, 3, 4, 32), randn(2, 9, 1, 32), randn(2, 3, 4)
    positions, values = ascend.npu_lightning_indexer(query, key, weights)
    assert (positions.shape, values.shape) == ((2, 3, 1, 2048), (0,))
    assert positions.ge(0).sum(-1).flatten().tolist() == [7, 8, 9] * 2


class Selection:
    """Latent requests in which each token names some blocks of keys, and then stale entries."""

    def __init__(self, q_lens=(6, 1, 3), kv_lens=(40, 70, 2), block=1):
        self.case = case = Requests(list(q_lens), list(kv_lens), kv_heads=1, dim=576)
        case.v = [k[..., :512] for k in case.k]
        self.block, self.indices, self.chosen = block, [], []
        for q_len, kv_len in zip(q_lens, kv_lens, strict=True):
            entries = torch.rand(q_len, 72 // block).argsort()[:, :16].int()
            entries[:, 0] += 1000 * (entries[:, 0] % 2)  # Beyond the request, and its table.
            counts = torch.randint(1, 16, (q_len, 1))
            named = entries.masked_fill(torch.arange(16) >= counts, -1)
            self.indices.append(entries.scatter(1, counts, -1)[:, None])
            self.chosen.append((named[..., None] == torch.arange(kv_len) // block).any(1))

    def arguments(self, layout, key_layout):
        case = self.case
        query, key = joined(case.q, layout), stored(case, case.k, key_layout)
        latent = key[..., :512].contiguous()
        return {
            "query": query[..., :512],
            "query_rope": query[..., 512:],
            "key": latent,
            "value": latent,
            "key_rope": key[..., 512:].contiguous(),
            "sparse_indices": joined([x.float() for x in self.indices], layout).nan_to_num(0).int(),
            "sparse_block_size": self.block,
            "scale_value": case.scale,
            "block_table": case.table if key_layout == "PA_BSND" else None,
            "actual_seq_lengths_query": lengths(case.q_lens, layout),
            "actual_seq_lengths_kv": lengths(case.kv_lens, key_layout),
            "layout_query": layout,
            "layout_kv": key_layout,
            "attention_mode": 2,
        }

    def expect(self, sees=causal, **options):
        return self.case.expect(sees, hidden=lambda request: ~self.chosen[request], **options)


@pytest.mark.parametrize("block", [1, 4])
@pytest.mark.parametrize(("mode", "sees"), MODES)
@pytest.mark.parametrize(("layout", "key_layout"), LAYOUTS)
def test_sparse_attention_and_its_statistics(layout, key_layout, mode, sees, block):
    selection = Selection(block=block)
    case = selection.case
    with ascend.settings(strict=True):
        out, *statistics = ascend.npu_sparse_flash_attention(
            **selection.arguments(layout, key_layout), sparse_mode=mode, return_softmax_lse=True
        )
    expected, lse = selection.expect(sees)
    case.check(out, (expected, lse), layout)

    assert statistics[0].shape == ((1, 10, 4) if layout == "TND" else (3, 1, 6, 4))
    (*largest, spare), (*total, more) = (
        requests_of(x.squeeze(-3), case, layout) for x in statistics
    )
    largest, total, empty = torch.cat(largest), torch.cat(total), torch.from_numpy(lse).isinf()
    assert not any(x.any() for x in (spare, more, largest[empty], total[empty]))
    exact = largest_scores(case, lambda r, *at: sees(*at) & selection.chosen[r].numpy())
    assert_lse_close(largest, exact.masked_fill(empty, 0), case.dtype)
    assert_lse_close(largest + total.log(), lse, case.dtype)


@pytest.mark.parametrize("statistics", [False, True])
def test_sinks_take_weight_but_stay_out_of_the_statistics(statistics):
    selection, sinks = Selection(), torch.randn(4)
    out, largest, total = ascend.npu_sparse_flash_attention(
        **selection.arguments("TND", "PA_BSND"), sinks=sinks, return_softmax_lse=statistics
    )
    selection.case.check(out, selection.expect(sink_logits=sinks))
    if statistics:
        assert_lse_close((largest + total.log())[0], selection.expect()[1], out.dtype)
    else:
        assert largest.shape == total.shape == (0,)


def test_rows_after_the_last_request_are_padding():
    selection = Selection()
    arguments = selection.arguments("TND", "PA_BSND")
    for name in ("query", "query_rope", "sparse_indices"):
        arguments[name] = torch.cat([arguments[name], arguments[name][:2]])
    out = ascend.npu_sparse_flash_attention(**arguments)[0]
    assert_close(out[:10], selection.expect()[0])
    assert not out[10:].any()


def test_a_request_without_queries_may_have_one_row():
    selection = Selection([1, 0], [9, 9])
    out = ascend.npu_sparse_flash_attention(**selection.arguments("BSND", "BSND"))[0]
    selection.case.check(out, selection.expect(), "BSND")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layout_query": "BNSD"}, "layout_query is 'BNSD'"),
        ({"layout_kv": "BSND"}, "layout_kv is 'BSND'"),
        ({"layout_kv": "TND"}, "block_table must be left out"),
        ({"block_table": None}, "needs block_table"),
        ({"sparse_mode": 4}, "sparse_mode is 4"),
        ({"pre_tokens": 5}, "pre_tokens is 5"),
        ({"next_tokens": 0}, "next_tokens is 0"),
        ({"attention_mode": 1}, "attention_mode is 1"),
        ({"sparse_block_size": 0}, "sparse_block_size is 0"),
        ({"sparse_indices": torch.zeros(9, 1, 4).int()}, "sparse_indices has shape"),
        ({"sparse_indices": torch.full((10, 1, 4), -2)}, "sparse_indices"),
        ({"actual_seq_lengths_query": int32([6, 1, 3])}, "lengths_query .* must be cumulative"),
        ({"actual_seq_lengths_kv": None}, "actual_seq_lengths_kv is required"),
        ({"key_rope": torch.zeros(10, 16, 2, 32)}, "key_rope has shape"),
        ({"sinks": torch.ones(3)}, "sinks has shape"),
    ],
)
def test_a_mistake_in_sparse_attention_is_named(changes, message):
    with pytest.raises(RuntimeError, match=message):
        ascend.npu_sparse_flash_attention(**Selection().arguments("TND", "PA_BSND") | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_mode": 0}, "attention_mode is 0"),
        ({"sinks": torch.ones(4)}, "does not take sinks"),
        ({"query_rope": None, "key_rope": None}, "key_rope is 0"),
        ({"actual_seq_lengths_kv": [40, 70, 2]}, "actual_seq_lengths_kv is a list"),
    ],
)
def test_limits_of_sparse_attention(changes, message):
    arguments = Selection().arguments("TND", "PA_BSND") | changes
    ascend.npu_sparse_flash_attention(**arguments)
    with ascend.settings(strict=True), pytest.raises(RuntimeError, match=message):
        ascend.npu_sparse_flash_attention(**arguments)


def test_mistakes_and_limits_of_the_indexer():
    query, key, weights = randn(1, 3, 4, 32), randn(1, 9, 1, 32), randn(1, 3, 4)
    for changes, message in (
        ({"sparse_count": 0}, "sparse_count"),
        ({"layout_key": "TND"}, "layout_key is 'TND'"),
        ({"actual_seq_lengths_key": int32([10])}, "actual_seq_lengths_key holds 10"),
    ):
        with pytest.raises(RuntimeError, match=message):
            ascend.npu_lightning_indexer(query, key, weights, **changes)
    with ascend.settings(strict=True), pytest.raises(RuntimeError, match="head size is 32"):
        ascend.npu_lightning_indexer(query, key, weights)
