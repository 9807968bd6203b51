"""The drop-in against PyTorch's SDPA: the same numbers, shapes, strides and errors."""

import itertools
import math
import random
from collections import Counter

import pytest
import torch
from dropin_support import fallbacks, served
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa
from torch.utils.flop_counter import FlopCounterMode

import splitfuse as sf
from oracle import assert_close, attend
from splitfuse.torch import _fallback
from splitfuse.torch import scaled_dot_product_attention as sdpa

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def scattered(rng, tensor):
    """The same numbers at other strides."""
    match rng.choice(["contiguous", "contiguous", "tokens first", "sliced", "any order", "steps"]):
        case "tokens first" if tensor.ndim > 2:
            return tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
        case "sliced":
            return torch.cat([tensor] * 3, -1)[..., tensor.shape[-1] : 2 * tensor.shape[-1]]
        case "any order":
            order = rng.sample(range(tensor.ndim), tensor.ndim)
            return tensor.permute(order).contiguous().movedim(list(range(tensor.ndim)), order)
        case "steps":
            return tensor.repeat_interleave(2, -1)[..., ::2]
    return tensor


def broadcastable(rng, shape, least_rank):
    shape = [1 if rng.random() < 0.3 else size for size in shape]
    return shape[rng.randint(0, len(shape) - least_rank) :]


def draw(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, gqa = rng.choice(DTYPES), rng.random() < 0.3
    axes = [rng.randint(1, 3) for _ in range(rng.choice([0, 1, 2, 2, 2, 2, 3, 4]) or int(gqa))]
    q_len, kv_len = (rng.choice([1, 2, 7, 33, 70, 150]) for _ in range(2))
    dim = rng.choice([8, 19, 32, 64, 80])
    value_dim = dim if rng.random() < 0.8 else rng.choice([5, 48])
    all_axes = [list(axes) for _ in range(3)]
    if rng.random() < 0.4:
        all_axes = [broadcastable(rng, axes, int(gqa)) for _ in range(3)]
    if gqa:
        heads = [axes[-1] * rng.randint(1, 3), axes[-1], axes[-1]]
        all_axes = [[*each[:-1], count] for each, count in zip(all_axes, heads, strict=True)]
    last_axes = (q_len, dim), (kv_len, dim), (kv_len, value_dim)
    # Values away from 0 do not cancel, which the accuracy promise exempts.
    q, k, v = (
        scattered(rng, (torch.randn(*lead, *last) + mean).to(dtype))
        for lead, last, mean in zip(all_axes, last_axes, (0, 0, 1), strict=True)
    )
    if rng.random() < 0.1 and not gqa:
        q, k, v = (each.expand(*axes, -1, -1) for each in (q, k, v))

    options = {"enable_gqa": gqa, "scale": rng.choice([None, None, 0.05, -0.1])}
    kind = rng.choice(["none", "causal", "bool", "padding", "bias", "float32 bias"])
    k_axes = (*k.shape[:-3], 1) if gqa else k.shape[:-2]
    shape = broadcastable(rng, [*torch.broadcast_shapes(q.shape[:-2], k_axes), q_len, kv_len], 2)
    seen = torch.rand(shape) < 0.7
    if kind == "causal":
        options["is_causal"] = True
    elif kind == "bool":
        options["attn_mask"] = scattered(rng, seen)
    elif kind == "padding":
        lengths = torch.randint(0, kv_len + 1, (*shape[:-2], 1, 1))
        options["attn_mask"] = (torch.arange(kv_len) < lengths).expand(*shape[:-1], kv_len)
    elif kind != "none":
        bias = torch.randn(shape).masked_fill(~seen, -math.inf)
        options["attn_mask"] = scattered(rng, bias.to(dtype if kind == "bias" else torch.float32))
    return (q, k, v), options


def in_float64(tensors, options):
    mask = options.get("attn_mask")
    wide = {"attn_mask": mask.double()} if mask is not None and mask.is_floating_point() else {}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return pytorch_sdpa(*(each.double() for each in tensors), **options | wide)


def strides_that_matter(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_random_calls_agree_with_pytorch(forced, first_seed):
    for seed in range(first_seed, first_seed + 100):
        tensors, options = draw(seed)
        sf.reset_stats()
        out, theirs = sdpa(*tensors, **options), pytorch_sdpa(*tensors, **options)
        assert (served(), fallbacks()) == (1, {}), seed
        assert (out.shape, out.dtype) == (theirs.shape, theirs.dtype), seed
        assert strides_that_matter(out) == strides_that_matter(theirs), seed
        assert_close(out, in_float64(tensors, options))


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        return type(error), str(error)


def assert_same_outcome(tensors, options):
    ours, theirs = (outcome(each, *tensors, **options) for each in (sdpa, pytorch_sdpa))
    if isinstance(theirs, tuple):
        assert isinstance(ours, tuple) and ours == theirs, theirs
        return "error"
    assert not isinstance(ours, tuple), ours
    torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0.03)
    return "result"


def test_damaged_calls_end_as_in_pytorch(forced):
    outcomes = Counter()
    for seed in range(400):
        rng = random.Random(seed)
        tensors, options = draw(seed)
        arguments = dict(zip(("query", "key", "value"), tensors, strict=True)) | options
        arguments["scale"] = None  # A negative one gives NaN in PyTorch's causal kernel.
        name = rng.choice([name for name, each in arguments.items() if torch.is_tensor(each)])
        tensor = arguments[name]
        axis = rng.randrange(tensor.ndim)
        # PyTorch's fused kernel does not compare V's length with K's, so it could overread.
        if name in ("key", "value") and axis == tensor.ndim - 2:
            continue
        arguments |= rng.choice(
            [
                {name: torch.cat([tensor, tensor], axis)},
                {name: tensor.select(axis, 0)},
                {name: tensor[None]},
                {name: tensor.half()},
                {name: tensor.int()},
                {"enable_gqa": not options["enable_gqa"]},
                {"is_causal": True},
            ]
        )
        outcomes[assert_same_outcome((), arguments)] += 1
    assert min(outcomes["error"], outcomes["result"]) > 80


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"enable_gqa": True}], ids=str)
def test_empty_sizes(forced, options):
    for batch, heads, q_len, kv_len, dim, value_dim in itertools.product([0, 2], repeat=6):
        sizes = (q_len, dim), (kv_len, dim), (kv_len, value_dim)
        tensors = [torch.randn(batch, heads, *each) for each in sizes]
        assert assert_same_outcome(tensors, options) == "result"
    assert (served(), fallbacks()) == (1, {"an empty tensor": 63})


@pytest.mark.parametrize(("q_len", "kv_len"), [(2, 5), (5, 2), (1, 40)])
def test_causality_is_aligned_top_left(forced, q_len, kv_len):
    v = torch.arange(kv_len).float()[:, None]
    out = sdpa(torch.zeros(q_len, 4), torch.randn(kv_len, 4), v, is_causal=True)
    assert out[:, 0].tolist() == pytest.approx([min(row, kv_len - 1) / 2 for row in range(q_len)])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [32, 40, 64, 72, 80])
def test_a_padded_encoder_batch_agrees_with_the_oracle(forced, dtype, dim):
    q, k, v = torch.randn(3, 50, 3, 2, dim).to(dtype).unbind(2)
    lengths = [50, 1, 23]
    for row, length in enumerate(lengths):
        k[row, length:] = v[row, length:] = math.nan
    mask = torch.arange(50) < torch.tensor(lengths)[:, None, None, None]
    out = sdpa(*(each.transpose(1, 2) for each in (q, k, v)), mask).transpose(1, 2)
    for row, length in enumerate(lengths):
        assert_close(out[row], attend(q[row], k[row, :length], v[row, :length], causal=False)[0])


def test_the_least_finite_bias_is_a_number(forced):
    q, k, v = torch.randn(3, 1, 2, 20, 16)
    bias = torch.zeros(20, 20)
    bias[3], bias[:, 15:] = (torch.finfo().min,) * 2
    torch.testing.assert_close(sdpa(q, k, v, bias), pytorch_sdpa(q, k, v, bias))
    assert served() == 1


def test_autocast_sets_the_type(forced):
    q, k, v = torch.randn(3, 1, 2, 20, 16)
    with torch.autocast("cpu"):
        out, theirs = (each(q, k.bfloat16(), v, torch.eye(20)) for each in (sdpa, pytorch_sdpa))
    assert (out.dtype, served()) == (torch.bfloat16, 1)
    torch.testing.assert_close(out, theirs, atol=0.02, rtol=0)


def with_gradients(attend, x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(attend(x, x, x).sum(), x)[0]


def with_tangent(attend, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x[0, 0], x[1, 0])
        return torch.autograd.forward_ad.unpack_dual(attend(dual, dual, dual)).tangent


def nested(attend, x):
    rows = torch.nested.nested_tensor([x[0], x[1, :, :5]])
    return attend(rows, rows, rows).unbind()[1]


def counted(attend, x):
    with FlopCounterMode(display=False) as counter:
        attend(x[0], x[0], x[0])
    return torch.tensor(counter.get_total_flops())


LEFT_TO_PYTORCH = [
    ("gradients", with_gradients),
    ("dropout", lambda attend, x: attend(x, x, x, dropout_p=0.5)),
    ("float64", lambda attend, x: attend(*[x.double()] * 3)),
    ("device", lambda attend, x: attend(*[x.to("meta")] * 3)),
    ("subclass", lambda attend, x: attend(x[:, :, :3], x, x, causal_lower_right(3, 8))),
    ("nested", nested),
    ("transform", lambda attend, x: torch.vmap(attend)(x, x, x)),
    ("tangent", with_tangent),
    ("limits", lambda attend, x: attend(*[x.repeat(1, 1, 1, 65)] * 3)),
    ("dispatch mode", counted),
    ("tracer", lambda attend, x: make_fx(lambda y: attend(y, y, y))(-x)(x)),
]


@pytest.mark.filterwarnings("ignore:.*(nested tensors|batching rule)")
@pytest.mark.parametrize(("word", "use"), LEFT_TO_PYTORCH, ids=[w for w, _ in LEFT_TO_PYTORCH])
def test_what_cannot_be_served_goes_to_pytorch_with_its_reason(forced, word, use):
    x, results = torch.randn(2, 2, 8, 16), []
    for function in (sdpa, pytorch_sdpa):
        torch.manual_seed(1)
        results.append(use(function, x))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    ((reason, calls),) = fallbacks().items()
    assert word in reason
    assert (calls, served()) == (1, 0)


@pytest.mark.parametrize(
    ("shape", "dtype", "has_amx", "word"),
    [
        ((2, 3, 16, 64), torch.float32, False, "too small"),
        ((1, 1, 256, 512), torch.float32, False, "256 channels"),
        ((64, 6, 4, 72), torch.float32, False, "whole vectors"),
        ((64, 6, 4, 80), torch.float32, False, None),
        ((2, 3, 197, 64), torch.bfloat16, True, "AMX"),
        ((2, 3, 197, 64), torch.bfloat16, False, None),
        ((1, 12, 197, 64), torch.float32, True, None),
        ((64, 12, 8, 32), torch.bfloat16, True, None),
    ],
)
def test_what_would_be_slower_goes_to_pytorch(monkeypatch, shape, dtype, has_amx, word):
    monkeypatch.setattr(_fallback, "_HAS_AMX", has_amx)
    x = torch.randn(shape).to(dtype)
    sdpa(x, x, x)
    if word is None or (word == "AMX" and "amx" in sf.isa()):
        assert (served(), fallbacks()) == (1, {})
        return
    (reason,) = fallbacks()
    assert word in reason
    stats = sf.stats()["pytorch"]
    assert (stats["calls"], stats["tokens"]) == (1, shape[0] * shape[2])
    assert stats["seconds"] > 0
    monkeypatch.setenv("SPLITFUSE_SDPA", "force")
    sf.reset_stats()
    sdpa(x, x, x)
    assert (served(), fallbacks()) == (1, {})
