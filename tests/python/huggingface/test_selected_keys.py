"""Models whose indexer chooses the keys attend to those alone, with every cache."""

import pickle

import pytest
import torch
from tiny_models import assert_same_logits, generate, mask_from, tiny, tokens, using, with_cache
from transformers import AttentionInterface, DynamicCache

from splitfuse.transformers import PagedCache

attention = AttentionInterface()["splitfuse"]
MASK = mask_from("x" * 24, "." * 6 + "x" * 18)


@pytest.fixture(params=["DeepseekV32", "GlmMoeDsa", "MiniMaxM3VLText"])
def model(request):
    model = tiny(request.param)
    assert model.model.layers[0].self_attn.indexer is not None
    return model


@pytest.mark.parametrize("mask", [torch.ones_like(MASK), MASK], ids=["unpadded", "padded"])
def test_forward(model, mask):
    ours, eager = (
        using(model, name)(tokens(2, 24), attention_mask=mask).logits[mask == 1]
        for name in ("splitfuse", "eager")
    )
    assert_same_logits(ours, eager)


@pytest.mark.parametrize("num_beams", [1, 2])
def test_paged_cache_keeps_the_indexers_keys(model, num_beams):
    options = {"attention_mask": MASK, "num_beams": num_beams, "max_new_tokens": 6}
    cache = PagedCache(model.config, page_size=4)
    ours = generate(model, "splitfuse", tokens(2, 24), cache, **options)
    assert torch.equal(ours, generate(model, "eager", tokens(2, 24), **options))
    assert cache.layers[0].pages is not None
    assert not hasattr(DynamicCache(config=model.config).layers[0], "pages")


def test_the_indexers_keys_are_saved_and_cropped_too(model):
    ids, caches = tokens(2, 24), (PagedCache(model.config), DynamicCache(config=model.config))
    results = []
    for name, cache in zip(("splitfuse", "eager"), caches, strict=True):
        using(model, name)(ids[:, :20], **with_cache(cache))
        loaded = pickle.loads(pickle.dumps(cache))
        loaded.crop(-3)
        results.append(model(ids[:, 17:], **with_cache(loaded)).logits)
    assert_same_logits(*results)


def eager_attention_forward(module, query, key, value, attention_mask, position_ids=None, **kwargs):
    raise NotImplementedError


class Custom(torch.nn.Module):
    """Sends keywords that its eager attention, above, does not read."""

    def forward(self, states, **kwargs):
        return attention(self, states, states, states, None, **kwargs)

    def with_blocks(self, states):
        return self(states, visible_blocks=torch.zeros(1, 4, 1, dtype=torch.long))

    def with_indices(self, states):
        return self(states, indices=torch.zeros(1, 4, 1, dtype=torch.long))


def test_a_keyword_that_the_layer_sends_is_never_dropped():
    states = torch.randn(1, 2, 4, 8)
    with pytest.raises(ValueError, match="keyword visible_blocks of Custom"):
        Custom().with_blocks(states)
    with pytest.raises(ValueError, match="keyword indices of Custom: the layer has no indexer"):
        Custom().with_indices(states)


def test_a_usually_harmless_keyword_is_refused_if_the_reference_reads_it():
    with pytest.raises(ValueError, match="keyword position_ids of Custom"):
        Custom()(torch.randn(1, 2, 4, 8), position_ids=torch.arange(4))


def test_a_keyword_that_only_passes_through_is_ignored():
    model, spare = tiny("Llama"), {"indices": torch.zeros(1, 9, 1, dtype=torch.long)}
    ours, eager = (using(model, name)(tokens(1, 9), **spare) for name in ("splitfuse", "eager"))
    assert_same_logits(ours.logits, eager.logits)
