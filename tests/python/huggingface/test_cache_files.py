"""`PagedCache.save` and `load`, and the other ways to keep a cache."""

import copy
import io
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from tiny_models import tiny, tokens, using, with_cache

import splitfuse as sf
from splitfuse._formats import FORMATS
from splitfuse.transformers import PagedCache, tensor_file

# Files that earlier releases wrote. Add to them, and never write one again.
SAVED = Path(__file__).parent / "saved_caches"
SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}
SIZES |= {"initializer_range": 0.3}
WINDOWED = {"sliding_window": 50, "layer_types": ["sliding_attention", "full_attention"]}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
RECURRENT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
RECURRENT |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}


def make(family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@cache
def windowed():
    """Its keys have a bias, so that a quantised cache has a centre to keep."""
    model = make("qwen2", use_sliding_window=True, **WINDOWED)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data[15] = 100
    return model


def forward(model, ids, cache):
    return using(model, "splitfuse")(ids, **with_cache(cache)).logits


def assert_go_on_alike(model, caches, num_rows=1, lengths=(1, 1, 40, 1)):
    for length in lengths:
        first, *others = (forward(model, tokens(num_rows, length, seed=1), c) for c in caches)
        assert all(torch.equal(first, other) for other in others)


def saved_by_torch(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def duplicates(cache, path):
    cache.save(path)
    by_pickle = pickle.loads(pickle.dumps(cache))
    return [cache, PagedCache.load(path), by_pickle, copy.deepcopy(cache), saved_by_torch(cache)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prompt.safetensors"


@pytest.mark.parametrize(
    ("dtype", "value_dtype", "page_size"),
    [*((name, None, 16) for name in FORMATS), ("int8", "int4", 3), (None, None, 128)],
)
def test_every_format_goes_on_with_the_same_bits(dtype, value_dtype, page_size, path):
    model = windowed()
    options = {"value_dtype": value_dtype, "page_size": page_size, "max_rollback": 3}
    cache = PagedCache(model.config, dtype, **options)
    for ids in tokens(2, 230).split(100, 1):
        forward(model, ids, cache)
    cache.reorder_cache(torch.tensor([1, 1, 0]))
    caches = duplicates(cache, path)
    for each in caches:
        each.crop(-2)
    assert_go_on_alike(model, caches, num_rows=3)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: make("lfm2", layer_types=["conv", "full_attention"]),
        lambda: make("qwen3_next", **RECURRENT),
        lambda: tiny("DeepseekV3"),
        lambda: tiny("DeepseekV32"),
        lambda: tiny("MiniMaxM3VLText"),
        lambda: tiny("Llama4Text"),
    ],
    ids=["convolution", "recurrence", "latents", "indexer", "block indexer", "chunks"],
)
def test_every_kind_of_layer_goes_on_with_the_same_bits(make_model, path):
    model = make_model()
    cache = duplicates(PagedCache(model.config, "int8"), path)[1]
    forward(model, tokens(2, 21), cache)
    assert_go_on_alike(model, duplicates(cache, path), num_rows=2, lengths=(1, 5, 1))


def test_only_live_tokens_are_saved_in_a_file_that_safetensors_opens(path):
    model = windowed()
    cache = PagedCache(model.config, page_size=16, max_rollback=0)
    forward(model, tokens(1, 200), cache)
    metadata = {"prompt": 'Grüße, "you"\n', "$tensor": [1, None]}
    cache.save(path, metadata)
    with safe_open(path, "pt") as file:
        behind_a_window, whole = (file.get_tensor(f"layers.{i}.tokens.keys") for i in (0, 1))
    assert behind_a_window.shape[1] == 200 - 144  # From the page of the first visible key on.
    assert torch.equal(whole.transpose(1, 2), cache.layers[1].keys)
    assert path.stat().st_size < (200 + 56) * 2 * 2 * 32 * 4 + 4096
    assert PagedCache.load(path).metadata == metadata


@pytest.mark.parametrize(
    ("change", "with_config", "without"),
    [
        ({"num_key_value_heads": 4}, "num_key_value_heads is 2, but this model's is 4", "KV heads"),
        ({"head_dim": 16}, "head_dim is 32, but this model's is 16", r"are \(2, 16, 16\)"),
        ({"num_hidden_layers": 3}, "num_hidden_layers is 2", "2 layers, but the model has more"),
        ({"num_hidden_layers": 1}, "num_hidden_layers is 2", "2 layers, but the model has fewer"),
    ],
)
def test_a_model_of_another_shape_is_refused(change, with_config, without, path):
    model, other = make("llama"), make("llama", **change)
    cache = PagedCache(model.config)
    forward(model, tokens(1, 5), cache)
    cache.save(path)
    assert PagedCache.load(path, model.config).get_seq_length() == 5
    with pytest.raises(ValueError, match=f"prompt.safetensors is .* another model.*{with_config}"):
        PagedCache.load(path, other.config)
    with pytest.raises(ValueError, match=f"another model.*{without}"):
        assert_go_on_alike(other, [PagedCache.load(path)])


def test_a_failed_save_leaves_the_old_file(path):
    cache = PagedCache(windowed().config)
    cache.save(path)
    old = path.read_bytes()
    with pytest.raises(TypeError, match="metadata.when is a object"):
        cache.save(path, {"when": object()})
    assert path.read_bytes() == old


def first_layer(**entries):
    return lambda saved: saved["layers"][0].update(entries)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (first_layer(**{"class": "Popen"}), "unknown class Popen"),
        (lambda saved: saved.update(transformers="4.0.0"), "state of a .* Transformers 4.0.0"),
        (lambda saved: saved.pop("page_size"), "damaged: KeyError"),
        (
            lambda saved: saved["layers"][1]["tokens"].update(keys=torch.empty(2**40, 0, 2, 32)),
            "damaged: the keys of a layer have shape",
        ),
    ],
)
def test_a_structure_that_cannot_be_trusted_is_refused(change, cause, path):
    model = make("lfm2", layer_types=["conv", "full_attention"])
    cache = PagedCache(model.config)
    forward(model, tokens(1, 5), cache)
    cache.save(path)
    saved = tensor_file.unpack(*tensor_file.read(path, "splitfuse.PagedCache", 1))
    change(saved)
    tensor_file.write(path, "splitfuse.PagedCache", 1, saved)
    with pytest.raises(ValueError, match=f"cannot load .*{cause}"):
        PagedCache.load(path)


def test_other_files_are_refused(path):
    PagedCache(windowed().config).save(path)
    with pytest.raises(ValueError, match="holds a splitfuse.PagedCache"):
        sf.KVCache.load(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        PagedCache.load(path)
    tensor_file.write(path, "splitfuse.PagedCache", 2, {})
    with pytest.raises(ValueError, match="has version 2"):
        PagedCache.load(path)


def known_keys(bias):
    """What the saved caches were given for keys, whose negatives were their values."""
    keys = torch.arange(13 * 16.0).view(1, 1, 13, 16).sin()
    keys[..., 3] += bias
    return keys


@pytest.mark.parametrize(
    ("name", "bias", "errors"),
    [("v1.safetensors", 50, (0.02, 0.3)), ("v1.pickle", 0, (0.005, 0.005))],
)
def test_the_caches_of_earlier_releases_keep_their_meaning(name, bias, errors, path):
    file = SAVED / name
    old = pickle.loads(file.read_bytes()) if name.endswith("pickle") else PagedCache.load(file)
    keys, values = known_keys(bias), -known_keys(0)
    for each in duplicates(old, path):
        for index, first in [(0, 9), (1, 0)]:  # The first layer has a window of 4.
            assert each.get_seq_length(index) == 12
            found = each.update(keys[:, :, 12:], values[:, :, 12:], index)
            for ours, given, error in zip(found, (keys, values), errors, strict=True):
                torch.testing.assert_close(ours, given[:, :, first:], rtol=0, atol=error)


IN_A_NEW_PROCESS = """
import sys, torch, transformers
from splitfuse.transformers.cache import CACHE_KEYWORD, PagedCache
folder = sys.argv[1]
model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="splitfuse")
cache = PagedCache.load(f"{folder}/prompt.safetensors", model.config)
with torch.inference_mode():
    logits = [model(torch.tensor([ids]), **{CACHE_KEYWORD: cache}).logits for ids in ([5], [7, 9])]
torch.save(logits, f"{folder}/logits.pt")
"""


def test_a_new_process_goes_on_with_the_same_bits(path):
    model = windowed()
    cache = PagedCache(model.config, "int8", value_dtype="int4")
    forward(model, tokens(1, 600), cache)
    cache.save(path)
    model.save_pretrained(path.parent)
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, path.parent], check=True)
    expected = [forward(model, torch.tensor([ids]), cache) for ids in ([5], [7, 9])]
    torch.testing.assert_close(torch.load(path.parent / "logits.pt"), expected, rtol=0, atol=0)
