"""Random calls on CUDA tensors, as hostile as the API allows."""

import os
import random
from dataclasses import dataclass, replace

import stand_in
import torch

import oracle
import splitfuse as sf


def seeds(on_gpu, emulated):
    count = emulated if stand_in.emulator else on_gpu
    return range(max(1, int(count * float(os.environ.get("SPLITFUSE_TEST_SCALE", 1)))))


def normal(seed, dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def bits(tensor):
    return tensor.contiguous().view(torch.int32 if tensor.itemsize == 4 else torch.int16)


@dataclass
class Request:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor


@dataclass
class Case:
    requests: list[Request]
    page_size: int
    layout: str
    options: dict
    placement: int = 0

    def run(self, **extra):
        """Each request's (out, lse). Pages are shuffled, and unused slots hold NaN."""
        size, first = self.page_size, self.requests[0]
        widths = [-(-len(each.k) // size) for each in self.requests]
        order = random.Random(self.placement).sample(range(sum(widths) + 1), sum(widths))
        table = torch.full((len(widths), max(widths) + 1), -1)
        pages = torch.full((2, len(order) + 1, size, *first.k.shape[1:]), torch.nan).to(first.k)
        for row, each in enumerate(self.requests):
            table[row, : widths[row]] = torch.tensor([order.pop() for _ in range(widths[row])])
            keys = torch.arange(len(each.k))
            pages[:, table[row, keys // size], keys % size] = torch.stack([each.k, each.v])
        if self.layout == "HND":
            pages = pages.transpose(2, 3).contiguous()
        q_lens = [len(each.q) for each in self.requests]
        out, lse = sf.attention(
            torch.cat([*(each.q for each in self.requests), first.q[:1]]).cuda(),
            sf.KVCache.wrap(*pages.cuda(), self.layout),
            sf.Batch(q_lens, [len(each.k) for each in self.requests], table),
            return_lse=True,
            **{name: x.cuda() if torch.is_tensor(x) else x for name, x in self.options.items()},
            **extra,
        )
        assert out.is_cuda and lse.is_cuda
        *parts, padding = zip(*(x.cpu().split([*q_lens, 1]) for x in (out, lse)), strict=True)
        assert not padding[0].any() and padding[1].eq(-torch.inf).all()
        return parts

    def expected(self, request):
        return oracle.attend(request.q, request.k, request.v, **self.options)

    def alone(self, index):
        return replace(self, requests=[self.requests[index]], placement=self.placement + 1)


def draw_case(seed):
    draw = random.Random(seed)
    dtype = (torch.bfloat16, torch.float16)[seed % 2]
    dim = (64, 128, 256)[seed % 3]
    kv_heads, group = draw.choice([1, 2]), draw.choice([1, 2, 4, 7])
    most_tokens, most_keys = (20, 600) if stand_in.emulator else (200, 3000)

    def numbers(*shape):
        return normal(draw.getrandbits(32), dtype, *shape)

    requests = []
    for _ in range(draw.randint(1, 3)):
        q_len = draw.choice([1, draw.randint(2, 4), draw.randint(5, most_tokens)])
        kv_len = q_len + draw.randint(0, draw.choice([40, most_keys]))
        requests.append(
            Request(numbers(q_len, kv_heads * group, dim), *numbers(2, kv_len, kv_heads, dim))
        )
    sinks = numbers(2, draw.choice([1, 4, 70]), kv_heads, dim)
    choices = [
        {"causal": False},
        {"window": (draw.randint(0, 300), draw.randint(0, 5))},
        {"scale": 0.05},
        {"softcap": draw.choice([2.0, 30.0])},
        {"alibi_slopes": numbers(kv_heads * group).float().abs() / 8},
        {"sink_logits": numbers(kv_heads * group)},
        {"sink_keys": sinks[0], "sink_values": sinks[1]},
    ]
    options = {name: x for each in choices if draw.random() < 0.3 for name, x in each.items()}
    return Case(requests, draw.choice([1, 5, 16, 128]), draw.choice(["HND", "NHD"]), options, seed)
