"""Continuous batching gives the tokens of eager attention, and gathers nothing."""

import pytest
import torch
import transformers
from tiny_models import generate, tiny, tokens, using
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import cache_allocators

from splitfuse.transformers import batching
from splitfuse.transformers.cache import CACHE_KEYWORD

# Some share a prefix, and some are longer than a step or than the window.
PROMPTS = [tokens(length, seed=length % 2).tolist() for length in (21, 3, 33, 1, 10, 17)]


def generate_batch(model, attention, page_size=4):
    results = using(model, attention).generate_batch(
        PROMPTS,
        GenerationConfig(max_new_tokens=9, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(page_size=page_size, num_blocks=128, max_batch_tokens=16),
        progress_bar=False,
    )
    assert model.config._attn_implementation == attention
    assert [result.error for result in results.values()] == [None] * len(PROMPTS)
    answers = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [answers[tuple(prompt)] for prompt in PROMPTS]


def one_by_one(model):
    prompts = (torch.tensor([prompt]) for prompt in PROMPTS)
    return [generate(model, "eager", ids, max_new_tokens=9)[0, -9:].tolist() for ids in prompts]


@pytest.mark.parametrize(
    ("family", "page_size"), [("Llama", 4), ("Mistral", 4), ("Gemma2", 12), ("GptOss", 5)]
)
def test_in_place(family, page_size, monkeypatch):
    for name in ("FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator"):
        monkeypatch.setattr(getattr(cache_allocators, name), "update", None)  # It gathers.
    assert generate_batch(tiny(family), "splitfuse", page_size) == one_by_one(tiny(family))


@pytest.mark.skipif(CACHE_KEYWORD != "cache", reason="Transformers 5.19 cannot batch latents")
def test_latents_are_gathered():
    assert generate_batch(tiny("DeepseekV3"), "splitfuse") == one_by_one(tiny("DeepseekV3"))


def test_pages_of_an_unknown_kind_are_gathered(monkeypatch):
    monkeypatch.setattr(batching, "_FULL", "")
    monkeypatch.setattr(batching, "_RING", "")
    assert generate_batch(tiny("Gemma2"), "splitfuse") == one_by_one(tiny("Gemma2"))


def test_stock_attention_is_left_alone(plans):
    assert generate_batch(tiny("Llama"), "sdpa") == one_by_one(tiny("Llama"))
    assert not plans


def test_a_models_own_mask_is_not_dropped():
    results = using(tiny("Doge"), "splitfuse").generate_batch(
        [tokens(length).tolist() for length in (21, 5, 13)],
        GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(page_size=4, num_blocks=128, max_batch_tokens=16),
        progress_bar=False,
    )
    assert len(results) == 3
    for result in results.values():
        assert "DogeAttention has an attention mask of its own" in result.error


@pytest.mark.filterwarnings("ignore:splitfuse is not used")
@pytest.mark.parametrize("family", ["Bart", "Bloom", "Roberta"])
def test_a_model_that_would_mix_requests_is_refused(family):
    sizes = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = getattr(transformers, f"{family}Config")(**sizes, is_decoder=True, decoder_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="splitfuse")
    with pytest.raises(ValueError, match=f"cannot run {family}ForCausalLM in generate_batch"):
        generate_batch(model, "splitfuse")
