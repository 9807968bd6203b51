"""One of vLLM's attention layers against the float64 oracle, in steps that engines rarely make."""

import pytest
import torch
from engines import BLOCK_SIZE, configured
from vllm.config import KVTransferConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata

from oracle import assert_close, attend
from splitfuse.vllm._blocks import wrap_blocks

NAME = "model.layers.0.attn"
HEADS, KV_HEADS, NUM_BLOCKS = 6, 2, 8
TABLE = torch.tensor([[5, 1, 7], [2, 0, 0], [6, 3, 0]], dtype=torch.int32)
LENGTHS = [70, 1, 33]


class Layer:
    """A layer, its builder and its cache, joined as a model runner joins them."""

    def __init__(self, config, head_dim=64, value_dim=64, stale_byte=0xFF, **options):
        self.config, self.dtype = config, config.model_config.dtype
        self.attention = Attention(
            HEADS,
            head_dim,
            head_dim**-0.5,
            KV_HEADS,
            cache_config=config.cache_config,
            prefix=NAME,
            head_size_v=value_dim,
            **options,
        )
        backend = self.attention.get_attn_backend()
        if hasattr(self.attention, "get_kv_cache_config"):
            spec = backend.customize_spec(self.attention.get_kv_cache_config(config).spec)
        else:
            spec = backend.customize_spec(self.attention.get_kv_cache_spec(config))
        self.builder = backend.get_builder_cls()(spec, [NAME], config, torch.device("cpu"))

        # Pages are padded, as they are beside a group with larger ones.
        memory = torch.full((NUM_BLOCKS, spec.page_size_bytes + 64), stale_byte, dtype=torch.uint8)
        blocks = memory[:, :-64].view(spec.dtype).unflatten(1, (KV_HEADS, BLOCK_SIZE, -1))
        self.attention.kv_cache, self.padding = blocks, memory[:, -64:]

        torch.manual_seed(0)
        shapes = [(HEADS, head_dim), (KV_HEADS, head_dim), (KV_HEADS, value_dim)]
        self.q, self.k, self.v = (torch.randn(sum(LENGTHS), *s).to(self.dtype) for s in shapes)
        positions = [torch.arange(length) for length in LENGTHS]
        self.slots = torch.cat(
            [
                row[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE
                for row, p in zip(TABLE, positions, strict=True)
            ]
        )

    def build(self, num_reqs=3, **changes):
        lengths = torch.tensor(LENGTHS[:num_reqs], dtype=torch.int32)
        starts = torch.tensor([0, *lengths.cumsum(0)], dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=lengths,
            num_reqs=num_reqs,
            num_actual_tokens=int(starts[-1]),
            max_query_len=max(LENGTHS),
            max_seq_len=max(LENGTHS),
            block_table_tensor=TABLE[:num_reqs],
            slot_mapping=self.slots[: starts[-1]],
            **changes,
        )
        return self.builder.build(0, common)

    def run(self, step):
        with set_forward_context({NAME: step}, self.config, slot_mapping={NAME: step.slot_mapping}):
            out = self.attention(self.q.flatten(1), self.k.flatten(1), self.v.flatten(1))
        return out.unflatten(1, (HEADS, -1))

    def expected(self, causal=(True,) * 3, **options):
        requests = zip(*(x.split(LENGTHS) for x in (self.q, self.k, self.v)), causal, strict=True)
        outs = [attend(q, k, v, causal=flag, **options)[0] for q, k, v, flag in requests]
        return torch.cat([torch.as_tensor(out) for out in outs])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("cache_type", ["auto", "int8_per_token_head"])
def test_accuracy_in_place(llama, dtype, cache_type):
    with configured(llama, dtype=dtype, kv_cache_dtype=cache_type) as config:
        layer = Layer(config, head_dim=72, value_dim=40)
        out = layer.run(layer.build())
    cache = wrap_blocks(layer.attention.kv_cache, 72, 40)
    stored = cache.read(layer.slots)
    for given, kept in zip((layer.k.float(), layer.v.float()), stored, strict=True):
        half_step = given.abs().amax(-1, keepdim=True) / 253 if cache.dtype == "int8" else 0
        assert ((kept - given).abs() <= half_step).all()
    layer.k, layer.v = stored
    assert_close(out, layer.expected(), dtype, cache.dtype)
    assert (layer.padding == 0xFF).all()


@pytest.mark.parametrize("causal", [False, [False, True, True]])
def test_a_window_opens_to_the_right_for_requests_that_are_not_causal(llama, causal):
    with configured(llama) as config:
        layer = Layer(config, per_layer_sliding_window=9)
        out = layer.run(layer.build(causal=causal and torch.tensor(causal)))
    assert_close(out, layer.expected(causal or [False] * 3, window=(8, 8)))


def test_steps_may_be_built_ahead_and_may_have_padding(llama):
    with configured(llama) as config:
        layer = Layer(config)
        whole, first_request = layer.build(), layer.build(num_reqs=1)
        outs = [layer.run(step) for step in (whole, first_request, whole)]
    assert_close(outs[0], layer.expected())
    assert torch.equal(outs[1][: LENGTHS[0]], outs[0][: LENGTHS[0]])
    assert not outs[1][LENGTHS[0] :].any()
    assert torch.equal(outs[2], outs[0])


@pytest.mark.parametrize(
    "pattern", [{"mm_req_doc_ranges": {0: [(2, 9)]}}, {"rswa_prefix_lens": torch.ones(3)}]
)
def test_patterns_that_a_model_did_not_declare_are_refused(llama, pattern):
    with configured(llama) as config, pytest.raises(ValueError, match="image spans or reference"):
        Layer(config).build(**pattern)


CONNECTOR = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")


@pytest.mark.stock_kernels
def test_a_layer_under_a_connector_is_served_by_the_stock_backend(llama):
    with configured(llama, kv_transfer_config=CONNECTOR) as config:
        layer = Layer(config, stale_byte=0, per_layer_sliding_window=9)
        step = layer.build()
        out = layer.run(step)
    assert step.scheduler_metadata is not None
    torch.testing.assert_close(out, layer.expected(window=9).float(), atol=1e-3, rtol=0)


def test_narrow_values_under_a_connector_are_refused(llama):
    refused = pytest.raises(ValueError, match="unequal key and value sizes together with")
    with configured(llama, kv_transfer_config=CONNECTOR) as config, refused:
        Layer(config, value_dim=32)
