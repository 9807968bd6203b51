"""`PagedCache(approximate=True)`: it reaches the library, and its sketch follows the keys."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers
from tiny_models import assert_same_logits, tiny, tokens, using, with_cache

import splitfuse as sf
from splitfuse.transformers import PagedCache

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LENGTH = 2300  # Long enough for keys to be skipped.


def qwen2(bias=0.0, **options):
    """Its attention is peaked. The bias is in the channels that RoPE turns least."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 32, "head_dim": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 1e7}
    config = transformers.Qwen2Config(
        **sizes | options, initializer_range=0.22, rope_parameters=rope
    )
    model = transformers.Qwen2ForCausalLM(config).eval()
    if bias:
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias.data.view(2, 2, 32)[..., -1] = bias
    return using(model, "splitfuse")


def filled(model, rows=1, dtype=None, steps=(LENGTH,), **options):
    cache = PagedCache(model.config, dtype, **{"approximate": True} | options)
    for part in tokens(rows, sum(steps)).split(steps, 1):
        model(part, logits_to_keep=1, **with_cache(cache))
    return cache


def decode(model, cache, rows=1):
    """The next logits, and whether any key was skipped for them."""
    sf.reset_stats()
    logits = model(tokens(1, 1, seed=1).expand(rows, 1), **with_cache(cache)).logits
    return logits, "sketch" in sf.stats()


def error(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_only_the_switch_approximates(dtype, no_dense_tensors):
    model = qwen2()
    plain = filled(model, dtype=dtype, approximate=False)
    exact, skips = decode(model, plain)
    assert not skips
    assert not plain.approximate
    found, skips = decode(model, filled(model, dtype=dtype))
    assert skips
    assert 0 < error(found, exact) < 0.15


def test_a_prefill_asks_for_int8_products(isa):
    model, counts = qwen2(), []
    for approximate in (False, True):
        sf.reset_stats()
        filled(model, steps=(600,), approximate=approximate)
        counts.append(repr(sf.stats()).count("int8"))
    assert counts[0] == 0 < counts[1]


def through_a_file(cache, folder):
    cache.save(folder / "cache")
    return PagedCache.load(folder / "cache")


@pytest.mark.parametrize(("dtype", "page_size"), [(None, 128), ("int4", 16), ("bfloat16", 21)])
def test_copies_go_on_with_the_same_bits(dtype, page_size, tmp_path):
    model = qwen2()
    cache = filled(model, 2, dtype, page_size=page_size)
    twins = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), through_a_file(cache, tmp_path)
    expected, skips = decode(model, cache, 2)
    assert skips
    for twin in twins:
        assert twin.approximate
        assert torch.equal(decode(model, twin, 2)[0], expected)


def test_beams_and_crops_keep_the_sketch():
    model = qwen2()
    cache = filled(model, 2)
    expected, _ = decode(model, copy.deepcopy(cache), 2)
    model(tokens(2, 200, seed=2), **with_cache(cache))
    cache.crop(-200)
    cache.reorder_cache(torch.tensor([1, 1, 0]))  # Two rows share a page, until they write.
    found, skips = decode(model, cache, 3)
    assert skips
    assert_same_logits(found, expected[[1, 1, 0]])


@pytest.mark.parametrize("bias", [0, 300])
def test_the_sketch_is_that_of_the_keys_after_growing_and_new_centres(bias):
    cache = PagedCache(qwen2().config, approximate=True, page_size=16)
    torch.manual_seed(0)
    keys = torch.randn(1, 2, 400, 64)
    keys[:, 0, :, 5] += bias * torch.linspace(1, 1.3, 400)
    centers = []
    for part in keys.split([3, 20, 77, 300], 2):
        cache.update(part, part, 0)
        centers.append(cache.layers[0].pages.encoding.key_center)
    assert (centers[0] is not centers[-1]) == (bias > 0)

    at_once = PagedCache(qwen2().config, approximate=True, key_center=[centers[-1], None])
    at_once.update(keys, keys, 0)
    found, expected = (
        each.layers[0].snapshot().tokens["sketch"].clone() for each in (cache, at_once)
    )
    assert torch.equal(found[:, :, 1], expected[:, :, 1])
    # Under a new centre the keys were rounded again, which may tip a level here and there.
    assert (found[..., :-1] != expected[..., :-1]).float().mean() <= (0.01 if bias else 0)


def test_a_key_bias_is_taken_out_for_the_sketch():
    model = qwen2(bias=300)
    assert not decode(model, filled(model, key_center=None))[1]
    found, skips = decode(model, filled(model, steps=(5, LENGTH - 5)))
    assert skips
    assert error(found, decode(model, filled(model, approximate=False))[0]) < 0.15


def test_a_short_window_has_no_sketch_and_a_long_one_skips(tmp_path):
    layers = {"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}
    short = filled(qwen2(sliding_window=64, **layers), steps=(9,))
    assert not any(layer.pages.cache.has_sketch for layer in short.layers)
    model = qwen2(sliding_window=2100, **layers)
    cache = filled(model, steps=(LENGTH, 300), max_rollback=0)
    twin = through_a_file(cache, tmp_path)
    expected, skips = decode(model, cache)
    assert skips
    assert torch.equal(decode(model, twin)[0], expected)


@pytest.mark.parametrize(
    ("family", "attention", "cause"),
    [("Llama", "splitfuse", "keys have size 8"), ("Qwen3", "eager", "copied out of their pages")],
)
def test_a_layer_that_stays_exact_says_so(family, attention, cause):
    model, ids = using(tiny(family), attention), tokens(2, 9)
    with pytest.warns(RuntimeWarning, match=f"approximate is True.*{cause}"):
        found = model(ids, **with_cache(PagedCache(model.config, approximate=True))).logits
    assert_same_logits(found, model(ids).logits)


@pytest.mark.parametrize("family", ["MiniMaxM3VLText", "DeepseekV32", "Gemma2", "GptOss"])
def test_other_kinds_of_layers_still_run(family):
    model, ids = tiny(family), tokens(2, 20)
    expected = using(model, "eager")(ids).logits
    cache = PagedCache(model.config, approximate=True)
    using(model, "splitfuse")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "approximate is True")
        parts = [model(part, **with_cache(cache)).logits for part in ids.split([19, 1], 1)]
    assert_same_logits(torch.cat(parts, 1), expected)


def test_the_switch_is_a_bool():
    with pytest.raises(TypeError, match=r"approximate is 0\.1, but must be True or False"):
        PagedCache(qwen2().config, approximate=0.1)
