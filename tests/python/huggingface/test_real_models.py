"""SmolLM2 and GPT-2 from the hub: tokens, perplexity, and accuracy on real outlier channels."""

from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from tiny_models import generate, using, with_cache
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import splitfuse as sf
from oracle import assert_close, assert_lse_close, attend
from splitfuse.transformers import PagedCache

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The three primary colours are",
    "A lighthouse keeper wrote in his diary every night for forty years. On the last page he",
]
TEXT_LENGTH = 3072
NUM_QUERIES = 32
HARDEST_LAYERS = (4, 16, 19)  # They had the largest errors in a run over all 30.


@cache
def load(name):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer


@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS], ids=["alone", "padded"])
@pytest.mark.parametrize("name", [SMOLLM, "openai-community/gpt2"])
def test_greedy_tokens_equal_eager(name, prompts):
    model, tokenizer = load(name)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    ids, mask = inputs.input_ids, inputs.attention_mask
    options = {"attention_mask": mask, "max_new_tokens": 16, "pad_token_id": tokenizer.pad_token_id}
    eager = generate(model, "eager", ids, **options)
    for kv_cache in (None, PagedCache(model.config, page_size=16)):
        assert torch.equal(generate(model, "splitfuse", ids, kv_cache, **options), eager)


def perplexity(attention, kv_cache):
    """On the Python language reference, which comes with the interpreter."""
    model, tokenizer = load(SMOLLM)
    text = " ".join(topics["specialnames"].split())
    ids = tokenizer(text, truncation=True, max_length=TEXT_LENGTH, return_tensors="pt").input_ids
    assert ids.shape[1] == TEXT_LENGTH
    return using(model, attention)(ids, labels=ids, **with_cache(kv_cache)).loss.exp().item()


@cache
def stock_run():
    """The perplexity with stock attention, and each layer's K, V and last rows of Q."""
    layers, stock = [], ALL_ATTENTION_FUNCTIONS["sdpa"]

    def record(module, q, k, v, *args, **kwargs):
        layers.append([x[0].transpose(0, 1).clone() for x in (q[:, :, -NUM_QUERIES:], k, v)])
        return stock(module, q, k, v, *args, **kwargs)

    ALL_ATTENTION_FUNCTIONS["sdpa"] = record
    try:
        return perplexity("sdpa", DynamicCache()), layers
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


def test_int8_raises_perplexity_by_under_one_percent():
    stock, _ = stock_run()
    int8 = perplexity("splitfuse", PagedCache(load(SMOLLM)[0].config, "int8"))
    print(f"perplexity: stock {stock:.4f}, int8 {int8:.4f} ({int8 / stock - 1:+.2%})")
    assert int8 != stock
    assert abs(int8 / stock - 1) < 0.01


@cache
def stored_layers(q_dtype, kv_dtype):
    """Queries and caches, and the float64 result for what they hold."""
    cases, slots = [], np.arange(TEXT_LENGTH)
    for q, k, v in (stock_run()[1][layer] for layer in HARDEST_LAYERS):
        q = q.to(getattr(torch, q_dtype))
        kv_cache = sf.KVCache(TEXT_LENGTH // 64, 64, *k.shape[1:], kv_dtype)
        kv_cache.write(k, v, slots)
        cases.append((q, kv_cache, *attend(q, *kv_cache.read(slots))))
    return cases


@pytest.mark.parametrize(
    "dtypes",
    [("float32", stored) for stored in ("float32", "bfloat16", "float16", "int8")]
    + [("bfloat16", "bfloat16"), ("bfloat16", "int8"), ("float16", "float16")],
    ids="-".join,
)
def test_real_activations_meet_the_accuracy_promise(dtypes, isa):
    for q, kv_cache, expected, expected_lse in stored_layers(*dtypes):
        for q_len in (NUM_QUERIES, 1):
            batch = sf.Batch([q_len], [TEXT_LENGTH], [list(range(kv_cache.num_pages))])
            out, lse = sf.attention(q[-q_len:], kv_cache, batch, return_lse=True)
            assert_close(out, expected[-q_len:], *dtypes)
            assert_lse_close(lse, expected_lse[-q_len:], *dtypes)
