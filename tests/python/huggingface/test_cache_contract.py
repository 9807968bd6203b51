"""`PagedCache` does what the stock dynamic cache does, beyond what plain decoding needs."""

import copy
import io
import pickle

import pytest
import torch
import transformers
from tiny_models import assert_same_logits, generate, tiny, tokens, using, with_cache
from transformers import DynamicCache, EncoderDecoderCache

from splitfuse.transformers import PagedCache


def paged(config, *dtype, **options):
    return PagedCache(config, *dtype, **{"page_size": 4} | options)


def forward(model, ids, cache):
    attention = "splitfuse" if isinstance(cache, PagedCache) else "eager"
    return using(model, attention)(ids, **with_cache(cache)).logits


def filled(model, length=11):
    """Ours and the stock cache, after the same prompt."""
    caches = paged(model.config), DynamicCache(config=model.config)
    for cache in caches:
        forward(model, tokens(2, length), cache)
    return caches


def assert_go_on_alike(model, ours, stock, num_rows=2):
    for length in (1, 7):
        ids = tokens(num_rows, length, seed=length)
        assert_same_logits(forward(model, ids, ours), forward(model, ids, stock))


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_results_outlive_their_step_behind_a_window(dtype):
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=4)
    kept, read_at_once = PagedCache(config, dtype), PagedCache(config, dtype)
    results, expected = [], []
    for states in torch.randn(700, 1, 2, 4, 8):
        results.append(kept.update(states, -states, 0))
        expected.append([side.clone() for side in read_at_once.update(states, -states, 0)])
    assert kept.layers[0].pages.num_pages < 700 * 4 / 128
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda cache: cache.crop(-5),
        lambda cache: cache.crop(-9),
        lambda cache: cache.reorder_cache(torch.tensor([1, 1])),
        lambda cache: cache.reset(),
    ],
)
def test_results_outlive_the_tokens_that_are_dropped(change):
    cache, states = paged(tiny("Llama").config), torch.randn(2, 2, 9, 8)
    results = [*cache.update(states, states, 0), cache.layers[0].keys]
    change(cache)
    for later in torch.randn(8, 2, 2, 1, 8):
        cache.update(later, later, 0)
    torch.testing.assert_close(results, [states] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["Gemma2", "DeepseekV3"])
def test_layers_show_what_the_stock_ones_do(family):
    model = tiny(family)
    assert paged(model.config).layers[0].keys is None
    assert not paged(model.config).is_initialized
    ours, stock = filled(model)
    assert ours.is_initialized
    for cache in (ours, stock):
        cache.batch_select_indices(torch.tensor([1, 0, 1]))
    for (*our_states, our_window), (*states, window) in zip(ours, stock, strict=True):
        torch.testing.assert_close(our_states, states, rtol=1e-4, atol=1e-4)
        assert our_window == window
    assert_go_on_alike(model, ours, stock, num_rows=3)


@pytest.mark.parametrize(
    "read",
    [
        lambda keys: keys.numpy(),
        lambda keys: keys.tolist(),
        lambda keys: torch.from_dlpack(keys),
        lambda keys: pickle.loads(pickle.dumps(keys)),
        copy.deepcopy,
    ],
)
def test_keys_can_be_read_like_any_tensor(read):
    cache, states = paged(tiny("Llama").config), torch.randn(1, 2, 5, 8)
    cache.update(states, -states, 0)
    assert torch.equal(torch.as_tensor(read(cache.layers[0].keys)), states)


def edit_in_place(layer):
    layer.keys[0, :, -1:] = layer.keys[0, :, :1]
    layer.values.mul_(2)


def replace(layer):
    layer.keys, layer.values = layer.keys.flip(2), layer.values + 1


def drop_early_tokens(layer):
    if not layer.is_sliding:
        layer.keys, layer.values = layer.keys[:, :, 3:], layer.values[:, :, 3:]


def reorder(layer):
    layer.reorder_cache(torch.tensor([1, 0]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", [edit_in_place, replace, drop_early_tokens, reorder])
def test_a_change_to_one_layer_counts(edit, mode):
    model = tiny("Gemma2")
    with mode():
        caches = filled(model)
        for cache in caches:
            cache.reorder_cache(torch.tensor([0, 1]))
            edit(cache.layers[1])
            edit(cache.layers[0])
        assert_go_on_alike(model, *caches)


def test_an_edit_does_not_reach_a_row_that_shares_its_pages():
    model = tiny("Llama")
    caches = filled(model)
    for cache in caches:
        cache.reorder_cache(torch.tensor([0, 0]))
        edit_in_place(cache.layers[1])
    assert_go_on_alike(model, *caches)


def saved_and_loaded(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache)), saved_and_loaded]
)
def test_a_copy_goes_on_like_the_original(duplicate, dtype):
    model = tiny("Gemma2")
    original = duplicate(paged(model.config, dtype, max_rollback=3))
    for ids in tokens(2, 30).split(5, 1):
        forward(model, ids, original)
    original.reorder_cache(torch.tensor([1, 1, 0]))
    other = duplicate(original)
    assert other.get_seq_length() == 30
    for ours, theirs in zip(other, original, strict=True):
        torch.testing.assert_close(ours[:2], theirs[:2], rtol=0, atol=0)
    with pytest.raises(ValueError, match="cannot take back 20 tokens"):
        other.crop(-20)
    for cache in (other, original):
        cache.crop(-3)
    assert_same_logits(*(forward(model, tokens(3, 9), cache) for cache in (other, original)))


def test_layers_share_their_plans_after_loading(plans):
    model = tiny("Llama")
    loaded = saved_and_loaded(filled(model)[0])
    plans.clear()
    forward(model, tokens(2, 1), loaded)
    assert len(plans) == 1


def test_only_the_tokens_are_saved():
    cache, states = PagedCache(tiny("Llama").config, page_size=4096), torch.randn(1, 2, 3, 8)
    cache.update(states, states, 0)
    assert len(pickle.dumps(cache)) < 4096


_SEQ2SEQ = {"vocab_size": 97, "d_model": 32, "decoder_start_token_id": 1, "eos_token_id": None}
_BART_LIKE = _SEQ2SEQ | {"init_std": 0.3, "pad_token_id": 0, "encoder_layers": 1}
_BART_LIKE |= {"decoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
_BART_LIKE |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
_ENCODER_DECODERS = {
    "T5": _SEQ2SEQ | {"d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4},
    "Bart": _BART_LIKE | {"forced_eos_token_id": None},
    "Whisper": _BART_LIKE | {"num_mel_bins": 4, "max_source_positions": 9},
}


def encoder_decoder(family, attention):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        **_ENCODER_DECODERS[family], attn_implementation=attention
    )
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()
    return model, torch.randn(2, 4, 18) if family == "Whisper" else tokens(2, 9)


@pytest.mark.parametrize("family", _ENCODER_DECODERS)
def test_encoder_decoders(family, request):
    ids = tokens(2, 8, seed=1)
    eager, source = encoder_decoder(family, "eager")
    expected = eager(source, decoder_input_ids=ids).logits

    model, source = encoder_decoder(family, "splitfuse")
    cache = EncoderDecoderCache(paged(model.config), paged(model.config))
    request.getfixturevalue("no_dense_tensors")
    for start, end in [(0, 3), (3, 4), (4, 5)]:
        logits = model(source, decoder_input_ids=ids[:, start:end], **with_cache(cache)).logits
        assert_same_logits(logits, expected[:, start:end])
    cache.batch_select_indices(torch.tensor([1]))
    logits = model(source[1:], decoder_input_ids=ids[1:, 5:], **with_cache(cache)).logits
    assert_same_logits(logits, expected[1:, 5:])


@pytest.mark.parametrize("family", ["T5", "Bart"])
def test_one_cache_for_self_and_cross_attention_is_refused(family):
    model, source = encoder_decoder(family, "splitfuse")
    with pytest.raises(ValueError, match="EncoderDecoderCache"):
        generate(model, "splitfuse", source, paged(model.config))


def test_offloading_is_refused():
    with pytest.raises(ValueError, match="offloading is True"):
        PagedCache(tiny("Llama").config, offloading=True)
