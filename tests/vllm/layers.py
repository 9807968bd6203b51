"""One of vLLM's attention layers, run without an engine."""

import torch
from engines import BLOCK_SIZE
from vllm.config import KVTransferConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.attention.backend import CommonAttentionMetadata

from oracle import attend
from splitfuse.vllm._trial import _Projection

CONNECTOR = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")
NAME = "model.layers.0.attn"
HEADS, KV_HEADS, NUM_BLOCKS = 6, 2, 8
TABLE = torch.tensor([[5, 1, 7], [2, 0, 0], [6, 3, 0]], dtype=torch.int32)
LENGTHS = [70, 1, 33]


def new_rows(cached):
    """Picks the tokens after each request's first `cached`."""
    return torch.cat([torch.arange(n) >= old for n, old in zip(LENGTHS, cached, strict=True)])


class Layer:
    """A layer, its builder and its cache, joined as a model runner joins them."""

    def __init__(self, config, head_dim=64, value_dim=64, stale_byte=0xFF, **options):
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
        self._join(config, stale_byte)
        self.q, self.k, self.v = self._random(
            (HEADS, head_dim), (KV_HEADS, head_dim), (KV_HEADS, value_dim)
        )

    def _join(self, config, stale_byte):
        self.config, self.dtype = config, config.model_config.dtype
        backend = self.attention.get_attn_backend()
        if hasattr(self.attention, "get_kv_cache_config"):
            spec = backend.customize_spec(self.attention.get_kv_cache_config(config).spec)
        else:
            spec = backend.customize_spec(self.attention.get_kv_cache_spec(config))
        self.builder = backend.get_builder_cls()(spec, [NAME], config, torch.device("cpu"))

        # Pages are padded, as they are beside a group with larger ones.
        memory = torch.full((NUM_BLOCKS, spec.page_size_bytes + 64), stale_byte, dtype=torch.uint8)
        blocks = memory[:, :-64].view(spec.dtype).unflatten(1, (spec.num_kv_heads, BLOCK_SIZE, -1))
        self.attention.bind_kv_cache(blocks)
        self.padding, self.page_bytes = memory[:, -64:], spec.page_size_bytes

        positions = [torch.arange(length) for length in LENGTHS]
        self.slots = torch.cat(
            [
                row[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE
                for row, p in zip(TABLE, positions, strict=True)
            ]
        )

    def _random(self, *shapes):
        torch.manual_seed(0)
        return (torch.randn(sum(LENGTHS), *shape).to(self.dtype) for shape in shapes)

    def pages(self):
        return self.attention.impl._pages(self.attention, self.attention.kv_cache)

    def build(self, num_reqs=3, cached=(0, 0, 0), **changes):
        """The step that brings each request from `cached` tokens to its full length."""
        lengths = torch.tensor(LENGTHS[:num_reqs], dtype=torch.int32)
        q_lens = lengths - torch.tensor(cached[:num_reqs])
        starts = torch.tensor([0, *q_lens.cumsum(0)], dtype=torch.int32)
        fields = {
            "query_start_loc": starts,
            "query_start_loc_cpu": starts,
            "seq_lens": lengths,
            "num_reqs": num_reqs,
            "num_actual_tokens": int(starts[-1]),
            "max_query_len": max(LENGTHS),
            "max_seq_len": max(LENGTHS),
            "block_table_tensor": TABLE[:num_reqs],
            "slot_mapping": self.slots[new_rows(cached)][: starts[-1]],
        }
        return self.builder.build(0, CommonAttentionMetadata(**fields | changes))

    def run(self, step, cached=(0, 0, 0)):
        with set_forward_context({NAME: step}, self.config, slot_mapping={NAME: step.slot_mapping}):
            return self._forward(new_rows(cached)).unflatten(1, (HEADS, -1))

    def _forward(self, rows):
        return self.attention(*(x[rows].flatten(1) for x in (self.q, self.k, self.v)))

    def expected(self, causal=(True,) * 3, masks=(None,) * 3, **options):
        split = (x.split(LENGTHS) for x in (self.q, self.k, self.v))
        outs = [
            attend(q, k, v, causal=flag, mask=mask, **options)[0]
            for q, k, v, flag, mask in zip(*split, causal, masks, strict=True)
        ]
        return torch.cat([torch.as_tensor(out) for out in outs])


class LatentLayer(Layer):
    """Absorbs the leading requests that have up to 32 new tokens."""

    LATENT_DIM, KEY_DIM, VALUE_DIM = 32, 20, 12

    def __init__(self, config, rope_dim=8, **options):
        torch.manual_seed(1)
        self.weight = torch.randn(HEADS * (self.KEY_DIM + self.VALUE_DIM), self.LATENT_DIM) / 6
        self.attention = MLAAttention(
            HEADS,
            (self.KEY_DIM + rope_dim) ** -0.5,
            self.KEY_DIM,
            rope_dim,
            self.VALUE_DIM,
            None,
            self.LATENT_DIM,
            _Projection(self.weight),
            cache_config=config.cache_config,
            prefix=NAME,
            **options,
        )
        heads = self.weight.unflatten(0, (HEADS, -1))
        self.attention.W_UK_T, self.attention.W_UV = (
            heads[:, : self.KEY_DIM],
            heads[:, self.KEY_DIM :].mT,
        )
        self._join(config, stale_byte=0xFF)
        self.q, self.latents = self._random(
            (HEADS, self.KEY_DIM + rope_dim), (self.LATENT_DIM + rope_dim,)
        )

    def _forward(self, rows):
        q, latents = self.q[rows], self.latents[rows]
        return self.attention(
            q,
            latents[:, : self.LATENT_DIM],
            latents[:, None, self.LATENT_DIM :],
            output_shape=(len(q), HEADS * self.VALUE_DIM),
        )

    def expected(self, *args, **options):
        heads = (self.latents[:, : self.LATENT_DIM] @ self.weight.T).unflatten(1, (HEADS, -1))
        rope = self.latents[:, None, self.LATENT_DIM :].expand(-1, HEADS, -1)
        self.k = torch.cat([heads[..., : self.KEY_DIM], rope], dim=-1)
        self.v = heads[..., self.KEY_DIM :]
        return super().expected(*args, **options)


def to_fp8(x, dtype=torch.float8_e4m3fn, scale=1.0):
    """What an fp8 cache gives back."""
    largest = torch.finfo(dtype).max
    return (x.float() / scale).clamp(-largest, largest).to(dtype).float() * scale


def make_layer(config, index=0, head_size=32, **options):
    name = f"layers.{index}.attn"
    return Attention(4, head_size, 1.0, 1, cache_config=config.cache_config, prefix=name, **options)
