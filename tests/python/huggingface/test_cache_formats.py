"""`PagedCache` in every format, and its choice of rotation and centre."""

import copy

import pytest
import torch
import transformers
from tiny_models import mask_from, tiny, tokens, using, with_cache

from splitfuse._formats import FORMATS, QUANTIZED_FORMATS
from splitfuse.transformers import PagedCache

pytestmark = pytest.mark.filterwarnings("error:this model's keys")
SLOWEST_PAIR = 31


def qwen2(bias=0.0, pair=SLOWEST_PAIR):
    """With Qwen2's head size and RoPE, and a key bias in one channel pair of the first head."""
    torch.manual_seed(0)
    config = transformers.Qwen2Config(
        vocab_size=97,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        initializer_range=0.1,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    model = transformers.Qwen2ForCausalLM(config).eval()
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data[[pair, pair + 32]] = bias
    return model


def error(model, cache, steps, mask=None):
    """The largest relative error of a real token's logits, against a float32 cache."""
    mask = torch.ones(1, sum(steps), dtype=torch.long) if mask is None else mask
    ids, positions = tokens(*mask.shape), (mask.cumsum(1) - 1).clamp(min=0)
    exact = using(model, "splitfuse")(ids, attention_mask=mask, position_ids=positions).logits
    parts, start = [], 0
    for end in torch.tensor(steps).cumsum(0).tolist():
        inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        parts.append(model(ids[:, start:end], **inputs, **with_cache(cache)).logits)
        start = end
    errors = (torch.cat(parts, 1) - exact).norm(dim=-1) / exact.norm(dim=-1)
    return errors[mask.bool()].max().item()


def centers(cache):
    return [layer.pages.cache.key_center for layer in cache.layers]


@pytest.mark.parametrize(
    ("dtype", "value_dtype"),
    [*((name, None) for name in FORMATS), ("int8", "int4"), (None, torch.float8_e4m3fn)],
)
def test_each_format_stores_what_it_is_given(dtype, value_dtype):
    """The cache of a model's first layer is that of the core library, on the same keys."""
    model = qwen2()
    cache = PagedCache(model.config, dtype, value_dtype=value_dtype, page_size=4)
    stock = transformers.DynamicCache(config=model.config)
    ids = tokens(2, 20)
    using(model, "eager")(ids, **with_cache(stock))
    for part in ids[:, :19].split([3, 15, 1], 1):
        using(model, "splitfuse")(part, **with_cache(cache))
    twin = copy.deepcopy(cache)
    ours = model(ids[:, 19:], **with_cache(cache)).logits
    eager = using(model, "eager")(ids[:, 19:], **with_cache(twin)).logits

    names = dtype or "float32", str(value_dtype or dtype).removeprefix("torch.")
    held = cache.layers[0].pages.cache
    assert (held.dtype, held.value_dtype) == names
    assert held.rotate == any(name in QUANTIZED_FORMATS for name in names)
    assert centers(cache) == [None, None]
    bits = {"float32": 20, "float16": 10, "bfloat16": 8, "int8": 7, "q8_0": 7, "float8_e4m3fn": 4}
    for side, name in zip(("keys", "values"), names, strict=True):
        found, given = (getattr(each.layers[0], side) for each in (cache, stock))
        assert (found - given).norm() < 2 ** -bits.get(name, 3) * given.norm()
    if names[0] not in ("int4", "q4_0", "float8_e4m3fn", "float8_e5m2"):
        assert (ours - eager).norm() < 0.02 * eager.norm()


@pytest.mark.parametrize("bias", [120, 300])
@pytest.mark.parametrize(
    ("steps", "mask"),
    [
        ([200, 1, 1], None),
        ([1, 1, 1, 1, 1, 60, 1], None),
        ([30, 1, 1], mask_from("." * 28 + "xxxx", "." * 9 + "x" * 23)),
        ([5, 27], mask_from("." * 20 + "x" * 12)),
    ],
    ids=["a prompt", "one first token", "left padding", "only padding at first"],
)
def test_a_large_key_bias_keeps_the_logits(bias, steps, mask):
    model = qwen2(bias)
    cache = PagedCache(model.config, "int8")
    assert error(model, cache, steps, mask) < 0.03
    for center in centers(cache):
        assert (center.abs() > 9).nonzero().tolist() == [[0, SLOWEST_PAIR], [0, SLOWEST_PAIR + 32]]
        assert not center[1].any()


def test_rotation_alone_would_not_keep_them():
    model = qwen2(300)
    plain = PagedCache(model.config, "int8", rotate=False, key_center=None)
    rotated = PagedCache(model.config, "int8", key_center=None)
    assert error(model, plain, [64]) > error(model, rotated, [64]) > 0.03
    assert centers(plain) == centers(rotated) == [None, None]


def test_the_centre_follows_a_pair_that_turns():
    model, steps = qwen2(120, pair=20), [8] + [127] * 16  # It turns by 21 degrees.
    following, first = PagedCache(model.config, "int8"), PagedCache(model.config, "int8")
    error(model, first, steps[:1])
    fixed = PagedCache(model.config, "int8", key_center=centers(first))
    assert error(model, following, steps) < 0.03 < error(model, fixed, steps)
    torch.testing.assert_close(centers(fixed), centers(first), rtol=0, atol=0)


def test_a_pair_that_turns_right_round_loses_its_centre_with_a_warning():
    model = qwen2(300, pair=8)
    cache = PagedCache(model.config, "int8")
    with pytest.warns(RuntimeWarning, match="keep the keys in .float16"):
        error(model, cache, [2, 30, 400])
    assert centers(cache) == [None, None]


def test_no_centre_that_would_spoil_a_short_first_key():
    keys = torch.randn(1, 2, 50, 64, generator=torch.Generator().manual_seed(0))
    keys[..., 5] += 30
    keys[0, 1, 0] *= 0.01
    cache = PagedCache(qwen2().config, "int4")
    cache.update(keys, keys, 0)
    assert cache.layers[0].pages.cache.key_center.nonzero().tolist() == [[0, 5]]


def test_four_bit_keys_lose_a_modest_mean_but_not_that_of_their_padding():
    keys = torch.randn(2, 2, 400, 64, generator=torch.Generator().manual_seed(0))
    keys[:, 0] += 1
    keys[1, :, :350] = -3
    cache, wider = (PagedCache(qwen2().config, dtype) for dtype in ("int4", "int8"))
    for each in (cache, wider):
        each.update(keys, keys, 0)
    assert wider.layers[0].pages.cache.key_center is None
    center = cache.layers[0].pages.cache.key_center
    assert (center[0] - 1).abs().max() < 0.25
    assert not center[1].any()

    later = keys[[0, 0]] * -1
    cache.update(later, later, 0)  # The mean has turned round, so the centre would do harm.
    assert cache.layers[0].pages.cache.key_center is None


def test_a_new_centre_spares_values_other_heads_beams_and_earlier_results():
    states = torch.randn(2, 2, 80, 64, generator=torch.Generator().manual_seed(0))
    keys = states.clone()
    keys[:, 0, :, 5] += 100 + torch.arange(80)
    keys[0, :, 40] = torch.nan
    cache = PagedCache(qwen2().config, "int8", value_dtype="int4", page_size=4)
    lent = cache.update(keys[:, :, :6], states[:, :, :6], 0)
    layer = cache.layers[0]
    before, first = (layer.keys.clone(), layer.values.clone()), layer.pages.cache.key_center
    layer.reorder_cache(torch.tensor([1, 1]))
    cache.update(keys[:, :, 6:], states[:, :, 6:], 0)

    assert layer.pages.cache.key_center[0, 5] > first[0, 5] + 20
    torch.testing.assert_close(lent, before, rtol=0, atol=0)
    assert torch.equal(layer.values[:, :, :6], before[1][[1, 1]])
    assert torch.equal(layer.keys[:, 1, :6], before[0][[1, 1], 1])
    torch.testing.assert_close(layer.keys[:, :, :6], keys[[1, 1], :, :6], rtol=0, atol=0.15)


def test_a_window_keeps_its_centre_near_its_keys():
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=8)
    cache = PagedCache(config, "int8", page_size=4, max_rollback=0)
    keys = torch.randn(1, 1, 2000, 64, generator=torch.Generator().manual_seed(0))
    keys[..., 5] += 300 + torch.arange(2000) / 10
    for part in keys.split(20, 2):
        cache.update(part, part, 0)
    assert abs(cache.layers[0].pages.cache.key_center[0, 5] - 500) < 26


def test_misuse_is_named():
    config = tiny("Llama").config
    for options, cause in [
        ({"value_dtype": "int2"}, "value_dtype is int2, but must be one of"),
        ({"key_center": "mean"}, "key_center is 'mean'"),
        ({"key_center": False}, "key_center is False"),
        ({"key_center": [None]}, "1 entries, but the model has 2 layers"),
    ]:
        with pytest.raises(ValueError, match=cause):
            PagedCache(config, "int8", **options)
    with pytest.raises(TypeError, match="rotate is 'no'"):
        PagedCache(config, rotate="no")
    states = torch.ones(1, 2, 3, 8)
    with pytest.raises(ValueError, match="values have size 8, but int4 needs a multiple of 16"):
        PagedCache(config, "int8", value_dtype="int4").update(states, states, 0)
    with pytest.raises(ValueError, match=r"key_center has shape \[2, 4\]"):
        PagedCache(config, "int8", key_center=torch.ones(2, 2, 4)).update(states, states, 0)
