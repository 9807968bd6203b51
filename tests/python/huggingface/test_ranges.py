"""Packed sequences, chunks and image spans give eager attention's result without a square mask."""

import random

import pytest
import torch
from tiny_models import assert_same_logits, mask_from, tiny, tokens, using
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from oracle import assert_close, attend
from splitfuse.transformers import PagedCache

attention = AttentionInterface()["splitfuse"]
create_mask = AttentionMaskInterface()["splitfuse"]
LENGTH = 23


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if type(result) is torch.Tensor:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("with_bounds", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Llama4Text"])
def test_packing_takes_no_more_memory_than_a_batch(family, with_bounds):
    model, ids = using(tiny(family), "splitfuse"), tokens(40, 120)
    bounds = torch.arange(41, dtype=torch.int32) * 120
    options = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds} if with_bounds else {}
    positions = torch.arange(120).repeat(40)[None]
    with LargestTensor() as as_batch:
        expected = model(ids, use_cache=False).logits
    with LargestTensor() as packed:
        logits = model(ids.view(1, -1), position_ids=positions, use_cache=False, **options).logits
    assert_same_logits(logits.view_as(expected), expected)
    assert packed.size <= as_batch.size < ids.numel() ** 2 / 10


def test_bounds_work_with_padding():
    model, ids, mask = tiny("Llama"), tokens(1, 13), mask_from("..xxxxxxxxxxx")
    parts = ids[:, 2:].split([4, 7], 1)
    eager = torch.cat([using(model, "eager")(part).logits for part in parts], 1)
    bounds = torch.tensor([0, 6, 13], dtype=torch.int32)
    ours = using(model, "splitfuse")(ids, mask, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
    assert_same_logits(ours.logits[:, 2:], eager)


def random_mask_function(rng, depth=2):
    if depth > 0 and rng.random() < 0.8:
        combine = rng.choice([masking_utils.and_masks, masking_utils.or_masks])
        return combine(*(random_mask_function(rng, depth - 1) for _ in range(2)))
    runs = (torch.rand(2, LENGTH) < 0.25).cumsum(1)
    size = rng.randint(1, 7)
    return rng.choice(
        [
            masking_utils.causal_mask_function,
            masking_utils.bidirectional_mask_function,
            masking_utils.sliding_window_causal_mask_function(size),
            masking_utils.sliding_window_bidirectional_mask_function(size),
            masking_utils.chunked_causal_mask_function(size, torch.tensor([0, 3])),
            masking_utils.packed_sequence_mask_function(runs),
            masking_utils.blockwise_overlay(runs.where(runs % 2 == 0, -1)),
            masking_utils.blockwise_overlay(runs % 3 - 1),  # One block in several places.
        ]
    )


@pytest.mark.parametrize("storage", ["dense", "paged"])
def test_any_combination_of_mask_functions(storage):
    model, rng, num_without_mask = tiny("Llama"), random.Random(0), 0
    torch.manual_seed(0)
    paddings = [None, mask_from("...." + "x" * 19, "x" * 20 + "..."), torch.rand(2, LENGTH) < 0.8]
    for _ in range(150):
        q_len, kv_offset = rng.choice([1, 9, LENGTH]), rng.choice([0, 2])
        request = {"batch_size": 2, "q_length": q_len, "q_offset": LENGTH - q_len}
        request |= {"kv_length": LENGTH - kv_offset, "kv_offset": kv_offset}
        padding = rng.choice(paddings)
        request["attention_mask"] = None if padding is None else padding.bool()
        request["mask_function"] = random_mask_function(rng)
        seen = masking_utils.sdpa_mask(**request, allow_is_causal_skip=False)

        q, (k, v) = torch.randn(2, 4, q_len, 8), torch.randn(2, 2, 2, LENGTH - kv_offset, 8)
        given = k, v
        if storage == "paged":
            cache = PagedCache(model.config, page_size=4)
            cache.update(k, v, 0)
            given = cache.layers[0].keys, cache.layers[0].values
        mask = create_mask(**request)
        out, _ = attention(model.model.layers[0].self_attn, q, *given, mask)
        num_without_mask += mask.pattern.run_options["mask"] is None
        for row in range(2):
            inputs = (states[row].transpose(0, 1) for states in (q, k, v))
            assert_close(out[row], attend(*inputs, causal=False, mask=seen[row, 0])[0])
    assert num_without_mask > 50


@pytest.mark.parametrize(
    "overlay",
    [lambda batch, head, query, key: key % 3 == 0, masking_utils.sliding_window_overlay(3)],
)
def test_a_model_may_read_a_mask_with_an_overlay(overlay):
    ours, eager = (
        masking_utils.create_causal_mask(
            using(tiny("Llama"), name).config,
            torch.empty(1, 9, 0),
            None,
            None,
            and_mask_function=overlay,
        )
        for name in ("splitfuse", "eager")
    )
    assert torch.equal(ours, eager)
