"""Accuracy, hidden keys and invariance, on CUDA tensors."""

import pytest
import torch
from gpu_cases import bits, draw_case, seeds

import oracle


def same_bits(first, second):
    return all(torch.equal(bits(a), bits(b)) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("seed", seeds(on_gpu=240, emulated=12))
def test_every_option_meets_the_accuracy_promise(seed):
    case = draw_case(seed)
    for request, (out, lse) in zip(case.requests, case.run(), strict=True):
        expected, expected_lse = case.expected(request)
        oracle.assert_close(out, expected)
        oracle.assert_lse_close(lse, expected_lse, out.dtype)


@pytest.mark.parametrize("seed", seeds(on_gpu=120, emulated=3))
def test_later_keys_change_no_bit(seed):
    case = draw_case(seed)
    case.options |= {"causal": True}
    before = case.run(out_dtype="float32")
    for number in (torch.nan, -torch.inf, torch.finfo(case.requests[0].v.dtype).max):
        for each in case.requests:
            first_hidden = len(each.k) - (len(each.q) + 1) // 2
            each.k[first_hidden:] = each.v[first_hidden:] = number
        for clean, spoilt in zip(before, case.run(out_dtype="float32"), strict=True):
            blind = len(clean[0]) // 2
            assert same_bits([x[:blind] for x in clean], [x[:blind] for x in spoilt])
            assert number == number or spoilt[0][blind:].isnan().all()


@pytest.mark.parametrize("seed", seeds(on_gpu=120, emulated=4))
def test_a_request_has_the_same_bits_alone_and_on_other_pages(seed):
    case = draw_case(seed)
    in_batch = case.run(out_dtype="float32")[-1]
    assert same_bits(case.alone(-1).run(out_dtype="float32")[0], in_batch)
