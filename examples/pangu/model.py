"""A small decoder of the openPangu shape, with seeded weights, that runs on splitfuse."""

from dataclasses import dataclass

import torch
from torch.nn.functional import rms_norm, silu

import splitfuse as sf


@dataclass(frozen=True)
class Config:
    vocab_size: int = 48
    hidden_size: int = 72
    num_layers: int = 4
    num_q_heads: int = 4
    num_kv_heads: int = 2
    head_dim: int = 192
    rope_dim: int = 64
    value_dim: int = 128
    num_sinks: int = 5
    window: int = 17  # On even layers.
    conv_width: int = 3


class Layer:
    """The weights of one layer."""

    def __init__(self, config: Config, generator: torch.Generator) -> None:
        def draw(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator)

        def linear(inputs: int, outputs: int) -> torch.Tensor:
            return draw(inputs, outputs) / inputs**0.5

        hidden, kv_heads = config.hidden_size, config.num_kv_heads
        self.q = linear(hidden, config.num_q_heads * config.head_dim)
        self.k = linear(hidden, kv_heads * config.head_dim)
        self.v = linear(hidden, kv_heads * config.value_dim)
        self.o = linear(config.num_q_heads * config.value_dim, hidden)
        # Sink keys are normalised like any other, but have no position.
        self.sink_keys = norm(draw(config.num_sinks, kv_heads, config.head_dim))
        self.sink_values = draw(config.num_sinks, kv_heads, config.value_dim)
        self.conv = linear(config.conv_width, hidden)
        self.gate = linear(hidden, 2 * hidden)
        self.up = linear(hidden, 2 * hidden)
        self.down = linear(2 * hidden, hidden)


def norm(x: torch.Tensor) -> torch.Tensor:
    return rms_norm(x, x.shape[-1:], eps=1e-6)


def rotate(x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """RoPE on the first channels of each head, in adjacent pairs."""
    rope_dim = 2 * turns.shape[-1]
    pairs = torch.view_as_complex(x[..., :rope_dim].unflatten(-1, (-1, 2)))
    return torch.cat([torch.view_as_real(pairs * turns).flatten(-2), x[..., rope_dim:]], dim=-1)


class Decoder:
    """The weights, and each layer's KV cache and convolution state."""

    def __init__(self, config: Config, num_pages: int, page_size: int, num_state_rows: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.config = config
        self.embedding = torch.randn(config.vocab_size, config.hidden_size, generator=generator)
        self.head = torch.randn(config.hidden_size, config.vocab_size, generator=generator)
        self.layers = [Layer(config, generator) for _ in range(config.num_layers)]

        shape = num_pages, page_size, config.num_kv_heads, config.head_dim
        self.caches = [
            sf.KVCache(*shape, "float32", value_dim=config.value_dim) for _ in self.layers
        ]
        self.states = torch.empty(config.num_layers, num_state_rows, config.hidden_size)
        # One plan for the even layers and one for the odd, updated in place at each step.
        self.plans = [
            sf.Plan(sf.Batch([], [], []), self.caches[0], config.num_q_heads, window=window)
            for window in (config.window, None)
        ]

    def forward(self, tokens: torch.Tensor, step: sf.Step) -> torch.Tensor:
        """The logits after each of a step's tokens."""
        config = self.config
        for plan in self.plans:
            plan.update(step.batch)
        frequencies = 10_000 ** -(torch.arange(0, config.rope_dim, 2) / config.rope_dim)
        turns = torch.exp(1j * torch.from_numpy(step.positions)[:, None, None] * frequencies)

        x = self.embedding[tokens]
        for index, (layer, cache) in enumerate(zip(self.layers, self.caches, strict=True)):
            h = norm(x)
            q = rotate((h @ layer.q).unflatten(1, (-1, config.head_dim)), turns)
            k = rotate(norm((h @ layer.k).unflatten(1, (-1, config.head_dim))), turns)
            v = (h @ layer.v).unflatten(1, (-1, config.value_dim))
            cache.copy_pages(*step.page_copies)
            cache.write(k, v, step.slots)
            attended = self.plans[index % 2].run(
                q, cache, sink_keys=layer.sink_keys, sink_values=layer.sink_values
            )
            x = x + attended.flatten(1) @ layer.o

            h = sf.convolve(norm(x), layer.conv, step, self.states[index])
            x = x + (silu(h @ layer.gate) * (h @ layer.up)) @ layer.down
        return norm(x) @ self.head

    def copy_slots(self, copies: sf.SlotCopies) -> None:
        for cache in self.caches:
            cache.copy_slots(copies.sources, copies.targets)
