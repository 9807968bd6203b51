"""Models whose indexer chooses the keys attend to those alone, with every cache."""

import copy
import pickle

import pytest
import torch
from tiny_models import assert_same_logits, generate, mask_from, tiny, tokens, using, with_cache
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, DynamicCache

import splitfuse as sf
from splitfuse.transformers import PagedCache
from splitfuse.transformers.indexer import run_watched

attention = AttentionInterface()["splitfuse"]
MASK = mask_from("x" * 24, "." * 6 + "x" * 18)


@pytest.fixture(params=["DeepseekV32", "GlmMoeDsa", "MiniMaxM3VLText"])
def model(request):
    model = tiny(request.param)
    assert model.model.layers[0].self_attn.indexer is not None
    return model


@pytest.mark.parametrize(
    "padded",
    ["x" * 24, "." * 6 + "x" * 18, "x" * 18 + "." * 6, "x" * 9 + "..." + "x" * 12],
    ids=["unpadded", "left", "right", "between"],
)
def test_forward(model, padded):
    mask = mask_from("x" * 24, padded)
    ours, eager = (
        using(model, name)(tokens(2, 24), attention_mask=mask).logits
        for name in ("splitfuse", "eager")
    )
    assert_same_logits(ours, eager)


# The eager attention of MiniMax-M3 lets such sequences see each other.
@pytest.mark.parametrize("family", ["DeepseekV32", "GlmMoeDsa"])
def test_sequences_in_one_row(family):
    model = tiny(family)
    positions = torch.cat([torch.arange(10), torch.arange(14)])[None]
    bounds = torch.tensor([0, 10, 24], dtype=torch.int32)
    options = {"position_ids": positions, "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    ours, eager = (
        using(model, name)(tokens(1, 24), use_cache=False, **options).logits
        for name in ("splitfuse", "eager")
    )
    assert_same_logits(ours, eager)


def test_a_static_cache(model):
    options = {"attention_mask": MASK, "cache_implementation": "static", "max_new_tokens": 4}
    ours, eager = (
        generate(model, name, tokens(2, 24), **options) for name in ("splitfuse", "eager")
    )
    assert torch.equal(ours, eager)


class SquareTensors(TorchDispatchMode):
    """Notes the operations whose result has the length on two axes."""

    def __init__(self, length):
        super().__init__()
        self.length, self.operations = length, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result) and sum(size >= self.length for size in result.shape) > 1:
            self.operations.add(str(func))
        return result


@pytest.mark.parametrize("family", ["DeepseekV32", "GlmMoeDsa"])
def test_nothing_is_square(family):
    model, ids, mask = tiny(family), tokens(2, 150), mask_from("x" * 150, "." * 7 + "x" * 143)
    squares, logits = {}, {}
    sf.reset_stats()
    for name in ("splitfuse", "eager"):
        with SquareTensors(150) as squares[name]:
            logits[name] = using(model, name)(ids, attention_mask=mask).logits
    assert_same_logits(*logits.values())
    assert squares["eager"].operations and not squares["splitfuse"].operations
    assert sf.stats()["indexer"]["calls"] == 2


def test_minimax_attends_to_its_blocks_alone():
    model = using(tiny("MiniMaxM3VLText"), "splitfuse")
    cache = PagedCache(model.config)
    model(tokens(1, 100), **with_cache(cache))
    sf.reset_stats()
    model(tokens(1, 1), **with_cache(cache))
    layers, kv_heads, keys, key_bytes = 2, 2, 2 * 4, 2 * 16 * 4
    assert sf.stats()["streaming"]["bytes_read"] == layers * kv_heads * keys * key_bytes


def indexer_of(change):
    def forward(q, k, weights):
        scores = torch.relu(torch.matmul(q, k.transpose(-1, -2)[:, None]) * 0.5)
        scores = change(torch.matmul(weights[:, :, None], scores).squeeze(-2), q)
        hidden = torch.arange(40) >= torch.arange(1, 41)[None, :, None]
        return scores.masked_fill(hidden, -torch.inf).topk(5, dim=-1)

    return forward


@pytest.mark.parametrize(
    ("change", "is_ours"),
    [
        (lambda scores, q: scores, True),
        (lambda scores, q: -scores, False),
        (lambda scores, q: scores.mul_(-1), False),
        (lambda scores, q: (q.neg_(), scores)[1], False),
    ],
    ids=["the_formula", "another", "in_place", "its_input_in_place"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_indexer_keeps_its_meaning_and_its_ties(change, is_ours, dtype):
    torch.manual_seed(0)
    shapes = (1, 40, 2, 8), (1, 40, 8), (1, 40, 2)  # With two heads, many scores are 0.
    inputs = [torch.randn(shape, dtype=dtype).float() for shape in shapes]
    expected = indexer_of(change)(*copy.deepcopy(inputs))
    sf.reset_stats()
    values, indices = run_watched(indexer_of(change), *inputs)
    assert ("indexer" in sf.stats()) == is_ours
    torch.testing.assert_close(values, expected.values)
    ours, theirs = (each.where(values > -torch.inf, -1) for each in (indices, expected.indices))
    assert torch.equal(ours.sort().values, theirs.sort().values)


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
