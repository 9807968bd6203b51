"""PyTorch learns what a call does, or the call is refused."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import splitfuse as sf
import splitfuse.torch

ops = torch.ops.splitfuse
LENGTHS = torch.tensor([4])


def rows():
    return torch.randn(4, 1, 8)


def attend(x):
    return sf.attention(x, sf.KVCache.wrap(x, x, "NHD"), sf.Batch([4], [4]))


def attend_by_operator(x):
    return ops.attention(x, x, x, LENGTHS, LENGTHS, layout="NHD")[0]


def write_and_read(x):
    cache = sf.KVCache(1, 4, 1, 8, "float32")
    cache.write(x, x, [0, 1, 2, 3])
    return cache.read(torch.arange(4))[0]


CALLS = [
    attend,
    write_and_read,
    lambda x: sf.merge([x], [torch.zeros(4, 1)])[0],
    lambda x: sf.convolve(x[:, 0], torch.ones(2, 8), sf.Batch([4], [4])),
]
TRACERS = [lambda call, x: make_fx(call)(x)]
if hasattr(torch.jit, "trace"):  # PyTorch 2.13 has it, and 2.16 does not.
    TRACERS.append(torch.jit.trace)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", TRACERS)
def test_a_trace_holds_the_operator_or_is_refused(trace):
    x = rows()
    assert torch.equal(trace(attend_by_operator, rows())(x), attend(x))
    for call in CALLS:
        with pytest.raises(ValueError, match="cannot be traced.*torch.ops.splitfuse"):
            trace(call, rows())


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        attend_by_operator,
        lambda x: ops.merge([x], [torch.zeros(4, 1)])[0],
        lambda x: ops.convolve(x[:, 0], torch.ones(2, 8), LENGTHS, LENGTHS)[:, None],
    ],
)
def test_a_compiled_gradient_is_refused(call, fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + call(x), backend="aot_eager", fullgraph=fullgraph)
    x = rows().requires_grad_()
    with pytest.raises((ValueError, RuntimeError), match="no backward pass"):
        compiled(x)
    with torch.no_grad():
        assert torch.equal(compiled(x), x + call(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", [*CALLS, attend_by_operator])
def test_a_tangent_is_refused(call):
    with forward_ad.dual_level():
        call(rows())
        with pytest.raises((ValueError, RuntimeError), match="forward"):
            call(forward_ad.make_dual(rows(), rows()))


def test_a_cache_that_was_wrapped_without_gradients_is_refused_with_them():
    keys = rows().requires_grad_()
    with torch.no_grad():
        cache = sf.KVCache.wrap(keys, keys, "NHD")
    with pytest.raises(ValueError, match="keys requires grad"):
        sf.attention(rows(), cache, sf.Batch([4], [4]))


def wrapped(x):
    return sf.KVCache.wrap(torch.zeros_like(x), x, "NHD")


@pytest.mark.parametrize(
    "change",
    [
        lambda x: ops.write(rows(), x, rows(), rows(), torch.arange(4), layout="NHD"),
        lambda x: wrapped(x).write(rows(), rows(), [0, 1, 2, 3]),
        lambda x: wrapped(x).copy_slots([0], [1]),
        lambda x: sf.attention(rows(), wrapped(rows()), sf.Batch([4], [4]), out=x),
        lambda x: sf.attention(rows(), wrapped(rows()), sf.Batch([4], [4]), lse=x[..., 0]),
        lambda x: sf.merge([rows()], [torch.zeros(4, 1)], out=x),
        lambda x: ops.convolve(
            rows()[:, 0], torch.ones(2, 8), LENGTHS, LENGTHS, x[:, 0], writes=torch.arange(4)
        ),
    ],
)
def test_autograd_notices_that_a_saved_tensor_was_written(change):
    x = rows()
    loss = (rows().requires_grad_() * x).sum()
    attend(x)
    assert x._version == 0
    change(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        change(rows())


def test_the_profiler_shows_each_call():
    with torch.profiler.profile() as profile:
        for call in CALLS:
            call(rows())
        with pytest.raises(ValueError, match="window"):
            sf.attention(rows(), wrapped(rows()), sf.Batch([4], [4]), window=0)
    names = [event.name for event in profile.events() if event.name.startswith("splitfuse.")]
    calls = ["attention", "KVCache.write", "KVCache.read", "merge", "convolve", "attention"]
    assert names == [f"splitfuse.{call}" for call in calls]


@pytest.mark.parametrize(("dtype", "number"), [(torch.float16, 2**-15), (torch.float32, 2**-130)])
def test_flushing_subnormal_numbers_changes_no_result(isa, dtype, number):
    values, slots = torch.full((4, 1, 8), number, dtype=dtype), torch.arange(4)
    cache = sf.KVCache(1, 4, 1, 8, dtype)
    try:
        assert torch.set_flush_denormal(True)
        cache.write(values, values, slots)
        results = [sf.attention(torch.zeros(4, 1, 8), cache, sf.Batch([4], [4]))]
        results.append(cache.read(slots)[1])
        assert (torch.tensor(2.0**-126) / 2).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert [result.unique().tolist() for result in results] == [[number]] * 2
