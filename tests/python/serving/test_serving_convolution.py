import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d, pad

import splitfuse as sf
from oracle import assert_close


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_chunks_of_a_batch_equal_torchs_convolution(dtype):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 12, 100, generator=generator).to(getattr(torch, dtype))
    weight = torch.randn(100, 1, 3, generator=generator)
    expected = conv1d(pad(x.double().mT, (2, 0)), weight.double(), groups=100).mT + x

    sequences = sf.Sequences(8, 4, conv_width=3, num_state_rows=8)
    ids, state = [sequences.add(), sequences.add()], x.new_full((8, 100), torch.nan)
    taps = weight[:, 0].T.contiguous()
    for first, second in [((0, 7), (0, 1)), ((7, 8), (1, 1)), ((8, 12), (1, 12))]:
        step = sequences.extend(ids, [first[1] - first[0], second[1] - second[0]])
        inputs = torch.cat([x[0, slice(*first)], x[1, slice(*second)]])
        out = sf.convolve(inputs, taps, step, state, residual=True)
        assert out.dtype == x.dtype
        wanted = torch.cat([expected[0, slice(*first)], expected[1, slice(*second)]])
        assert_close(out[:, None], wanted[:, None], dtype)


def test_a_host_names_its_own_state_rows():
    weight = np.array([[1], [10], [100]], np.float32)
    x, state = np.array([[3], [4]], np.float32), np.array([[2], [1]], np.float32)
    out = np.empty_like(x)
    result = sf.convolve(
        x, weight, sf.Batch([2], [4]), state, reads=[[1, 0]], writes=[1, 0], out=out
    )
    assert result is out
    assert (out.tolist(), state.tolist()) == ([[321], [432]], [[4], [3]])
    assert sf.convolve(x, weight, sf.Batch([2], [2]), zero_start=True).tolist() == [[0], [0]]


def test_bad_arguments_are_named():
    x = np.ones((2, 1), np.float32)
    sequences = sf.Sequences(1, 4, conv_width=2, num_state_rows=2)
    step = sequences.extend([sequences.add()], [2])
    state = np.zeros_like(x)
    with pytest.raises(TypeError, match="step is of type list"):
        sf.convolve(x, x, [2])
    with pytest.raises(ValueError, match="a Step has its own"):
        sf.convolve(x, x, step, state, writes=[0, 1])
    state.flags.writeable = False
    with pytest.raises(ValueError, match="state is read-only"):
        sf.convolve(x, x, step, state)
