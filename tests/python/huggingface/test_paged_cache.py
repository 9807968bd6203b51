"""Every way of decoding that edits a cache gives, on ours, the tokens of eager attention."""

import copy

import pytest
import torch
import transformers
from tiny_models import (
    assert_same_logits,
    generate,
    mask_from,
    tiny,
    tokens,
    using,
    with_cache,
)

from splitfuse.transformers import PagedCache


@pytest.fixture(params=["Llama", "Gemma2", "DeepseekV3"])
def model(request):
    return tiny(request.param)


def paged(model, **options):
    return PagedCache(model.config, **{"page_size": 4} | options)


def forward(model, ids, cache):
    return using(model, "splitfuse")(ids, **with_cache(cache)).logits


def test_beam_search(model):
    ids, mask = tokens(2, 9), mask_from("....xxxxx", "xxxxxxxxx")
    options = {"attention_mask": mask, "num_beams": 3, "num_return_sequences": 2}
    eager = generate(model, "eager", ids, **options)
    assert torch.equal(generate(model, "splitfuse", ids, paged(model), **options), eager)


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
@pytest.mark.parametrize("drafter", ["lookup", "a good model", "a bad model"])
def test_assisted_decoding(family, drafter):
    model, ids = tiny(family), tokens(1, 40).repeat(1, 2)
    eager = generate(model, "eager", ids)
    options = {"prompt_lookup_num_tokens": 5}
    if drafter != "lookup":
        assistant = copy.deepcopy(tiny(family, seed=int(drafter == "a bad model")))
        assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
        options = {"assistant_model": using(assistant, "splitfuse")}
    assert torch.equal(generate(model, "splitfuse", ids, paged(model), **options), eager)


def test_chat_turns_reuse_the_cache(model):
    cache, ids, mask = paged(model), tokens(2, 0), mask_from("", "").long()
    for turn, padding in enumerate([("..xxx", "xxxxx"), ("xxxxx", "...xx"), (".xxxx", "xxxxx")]):
        ids = torch.cat([ids, tokens(2, 5, seed=turn)], 1)
        mask = torch.cat([mask, mask_from(*padding)], 1)
        eager = generate(model, "eager", ids, attention_mask=mask, max_new_tokens=4)
        ids = generate(model, "splitfuse", ids, cache, attention_mask=mask, max_new_tokens=4)
        assert torch.equal(ids, eager)
        assert cache.get_seq_length() == ids.shape[1] - 1
        mask = torch.cat([mask, mask_from("xxxx", "xxxx")], 1)


def test_copies_of_a_prompts_cache_are_independent(model):
    prompt, original = tokens(1, 10), paged(model)
    forward(model, prompt, original)
    caches, endings = [copy.deepcopy(original), original], tokens(2, 1, 6, seed=1)
    for cache, ending in zip(caches, endings, strict=True):
        forward(model, ending[:, :3], cache)
    for cache, ending in zip(caches, endings, strict=True):
        eager = using(model, "eager")(torch.cat([prompt, ending], 1)).logits
        assert_same_logits(forward(model, ending[:, 3:], cache), eager[:, -3:])


def test_rows_can_be_repeated_chosen_cropped_and_reset(model):
    ids, cache = tokens(2, 14), paged(model)
    eager = using(model, "eager")(ids).logits
    forward(model, ids[:, :13], cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    cache.crop(-3)
    assert_same_logits(forward(model, ids[[1, 0, 0], 10:], cache), eager[[1, 0, 0], 10:])
    cache.reset()
    assert_same_logits(forward(model, ids[:1], cache), eager[:1])


def test_keys_stay_in_their_pages_until_they_are_needed():
    states = torch.randn(2, 2, 5, 8)
    with torch.inference_mode():
        keys, values = paged(tiny("Llama")).update(states, -states, 0)
        assert keys.to("cpu").to(torch.float32).contiguous() is keys
        assert keys.is_untouched
        assert torch.equal(keys[1].reshape(-1) - values[1].flatten(), 2 * states[1].flatten())


def test_stock_attention_can_read_it(model):
    ids = tokens(2, 9)
    assert torch.equal(generate(model, "eager", ids, paged(model)), generate(model, "eager", ids))


@pytest.mark.parametrize("stored", ["float32", "bfloat16", torch.float16, "int8"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16, torch.float16])
def test_any_cache_type_under_any_weights(weights, stored):
    model, ids = copy.deepcopy(tiny("Llama")), tokens(2, 20)
    exact = using(model, "eager")(ids).logits
    model.to(weights)
    cache = PagedCache(model.config, stored, page_size=4)
    ours = torch.cat([forward(model, part, cache) for part in ids.split([3, 16, 1], 1)], 1)
    assert cache.layers[0].pages.cache.dtype == str(stored).removeprefix("torch.")
    assert ours.dtype == weights
    assert (ours - exact).norm() < 0.05 * exact.norm()


def test_a_window_layer_stops_growing_and_says_when_it_cannot_go_back():
    model = tiny("Gemma2")
    cache = paged(model, max_rollback=4)
    ids = generate(model, "splitfuse", tokens(1, 3), cache, max_new_tokens=100)
    windowed, full = (layer.pages.num_pages for layer in cache.layers)
    assert windowed <= 12 < 25 <= full

    with pytest.raises(ValueError, match="cannot take back 30 tokens.*max_rollback"):
        cache.crop(-30)
    cache.crop(-4)
    eager = using(model, "eager")(ids).logits
    assert_same_logits(forward(model, ids[:, -5:], cache), eager[:, -5:])


def test_misuse_is_named():
    model = tiny("Llama")
    with pytest.raises(ValueError, match="dtype is torch.float64"):
        PagedCache(model.config, torch.float64)
    with pytest.raises(ValueError, match="page_size"):
        PagedCache(model.config, page_size=0)
    with pytest.raises(TypeError, match="config is a LlamaForCausalLM"):
        PagedCache(model)
    with pytest.raises(ValueError, match="layer 0 needs a LinearAttentionAndFull"):
        PagedCache(transformers.FalconH1Config(num_hidden_layers=1))

    cache = paged(model)
    forward(model, tokens(2, 3), cache)
    with pytest.raises(ValueError, match="has 1 rows, but the cache holds 2"):
        forward(model, tokens(1, 3), cache)
    with pytest.raises(ValueError, match="tokens_to_remove is 1"):
        cache.crop(1)
    with pytest.raises(ValueError, match="output_attentions"):
        model(tokens(2, 3), output_attentions=True, **with_cache(cache))
    with pytest.raises(ValueError, match="stops half way"):
        forward(model, tokens(2, 3), cache)
