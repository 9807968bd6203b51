"""The values of --kv-cache-dtype: in one layer against the oracle, and in engines."""

import json
from pathlib import Path

import pytest
import tiny_models
import torch
from engines import BLOCK_SIZE, configured, engine, generate, take_runs
from layers import CONNECTOR, HEADS, KV_HEADS, LENGTHS, Layer, make_layer, to_fp8
from safetensors.torch import load_file, save_file

import splitfuse as sf
from oracle import assert_close

INTEGER_TYPES = {
    "int8_per_token_head": ("int8", "int8"),
    "splitfuse_k8v4": ("int8", "int4"),
    "int4_per_token_head": ("int4", "int4"),
}
FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def stored(cache_type, k, v):
    """What a cache gives back of [tokens, kv_heads, dim] tensors."""
    if cache_type in FP8_TYPES:
        return to_fp8(k, FP8_TYPES[cache_type]), to_fp8(v, FP8_TYPES[cache_type])
    if cache_type not in INTEGER_TYPES:
        return k.float(), v.float()
    keys, values = INTEGER_TYPES[cache_type]
    options = {"value_dim": v.shape[2], "value_dtype": values, "rotate": True}
    cache, slots = sf.KVCache(1, *k.shape, keys, **options), torch.arange(len(k))
    cache.write(k, v, slots)
    return cache.read(slots)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("cache_type", "head_dim", "value_dim", "token_bytes"),
    [
        ("auto", 72, 40, None),
        ("fp8", 72, 40, 72 + 40),
        ("fp8_e4m3", 64, 64, 64 + 64),
        ("fp8_e5m2", 72, 40, 72 + 40),
        ("int8_per_token_head", 72, 40, 72 + 40 + 8),
        ("splitfuse_k8v4", 72, 48, 72 + 24 + 8),
        ("int4_per_token_head", 80, 48, 40 + 24 + 8),
    ],
)
def test_accuracy_in_place(llama, dtype, cache_type, head_dim, value_dim, token_bytes):
    with configured(llama, dtype=dtype, kv_cache_dtype=cache_type) as config:
        layer = Layer(config, head_dim, value_dim)
        out = layer.run(layer.build())
    layer.k, layer.v = stored(cache_type, layer.k, layer.v)
    assert all(map(torch.equal, layer.pages().read(layer.slots), (layer.k, layer.v)))
    assert_close(out, layer.expected(), "int8" if token_bytes else dtype)
    assert (layer.padding == 0xFF).all()
    if token_bytes:
        assert layer.page_bytes == KV_HEADS * BLOCK_SIZE * token_bytes


@pytest.mark.parametrize("cache_type", ["fp8", *INTEGER_TYPES])
def test_every_option_of_a_layer_at_once(llama, cache_type):
    slopes, sinks = [2.0**-head for head in range(HEADS)], torch.linspace(-1, 3, HEADS)
    rows = tuple(torch.randn(2, 5, KV_HEADS, 64, generator=torch.Generator().manual_seed(1)))
    with configured(llama, kv_cache_dtype=cache_type) as config:
        layer = Layer(
            config, alibi_slopes=slopes, sinks=sinks, logits_soft_cap=2, per_layer_sliding_window=30
        )
        layer.attention.impl.sink_rows = lambda: rows
        out = layer.run(layer.build(mm_req_doc_ranges={0: [(20, 45)]}))
    masks = [torch.ones(n, n, dtype=torch.bool).tril().triu(-29) for n in LENGTHS]
    masks[0][20:46, 20:46] = True
    layer.k, layer.v = stored(cache_type, layer.k, layer.v)
    options = {"alibi_slopes": slopes, "sink_logits": sinks, "softcap": 2.0}
    expected = layer.expected([False] * 3, masks, sink_keys=rows[0], sink_values=rows[1], **options)
    assert_close(out, expected, "int8")


def test_fp8_scales_may_change_and_may_differ_between_heads(llama):
    with configured(llama, kv_cache_dtype="fp8") as config:
        layer = Layer(config)
        k, v = layer.k, layer.v
        for scales in (torch.tensor([2.0**-8, 4.0]), torch.tensor([[0.5, 64.0], [2.0**-8, 1.0]])):
            layer.k, layer.v = k, v
            layer.attention._k_scale, layer.attention._v_scale = scales
            out = layer.run(layer.build())
            layer.k = to_fp8(k, scale=scales[0].view(-1, 1))
            layer.v = to_fp8(v, scale=scales[1].view(-1, 1))
            assert_close(out, layer.expected(), "int8")


def test_int4_refuses_a_head_size_by_name(llama):
    refused = pytest.raises(ValueError, match="k8v4 with a head size of 40: int4 needs a multiple")
    with configured(llama, kv_cache_dtype="splitfuse_k8v4") as config, refused:
        Layer(config, 40, 40)


def test_fp8_under_a_connector(llama, monkeypatch):
    with configured(llama, kv_cache_dtype="fp8", kv_transfer_config=CONNECTOR) as config:
        monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: True)
        assert make_layer(config).impl.handed_back
        monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: False)
        monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
        with pytest.raises(ValueError, match="fp8 together with attention under"):
            make_layer(config, 1)


# A reference that rounds as the cache does has one layer. In a second, the last bits of the first
# would decide which way some numbers round.
@pytest.mark.parametrize(
    ("cache_type", "token_bytes"),
    [("splitfuse_k8v4", 32 + 16 + 8), ("int4_per_token_head", 16 + 16 + 8), ("fp8_e5m2", 32 + 32)],
)
def test_tokens_and_room_with_a_window_and_sinks(cache_type, token_bytes, tmp_path):
    def round_rows(k, v):
        rows = stored(cache_type, k[0].transpose(0, 1), v[0].transpose(0, 1))
        return (x.transpose(0, 1)[None] for x in rows)

    model = tiny_models.granite(tmp_path, num_hidden_layers=1, layer_types=["sliding_attention"])
    model = tiny_models.with_rounded_cache(model, round_rows)
    with engine(model, kv_cache_dtype=cache_type) as llm:
        generate(llm, model, tolerance=0.02)
        formats = INTEGER_TYPES.get(cache_type, ("float8_e5m2",) * 2)
        assert {(run["cache"], run["values"]) for run in take_runs(llm)} == {formats}
        cache = llm.llm_engine.vllm_config.cache_config
        block_bytes = KV_HEADS * BLOCK_SIZE * token_bytes
        assert cache.num_gpu_blocks == cache.kv_cache_memory_bytes // block_bytes


@pytest.mark.parametrize("strategy", ["attn_head", "tensor"])
def test_a_checkpoint_with_fp8_scales(strategy, tmp_path):
    """The small scales make the cache saturate, so a scale that went unused would show."""
    model = tiny_models.llama(tmp_path, num_hidden_layers=1)
    scales = torch.tensor([[0.003, 0.1], [0.002, 0.004]])
    scales = scales[..., None, None] if strategy == "attn_head" else scales[..., :1]
    weights = load_file(tmp_path / "model.safetensors")
    for name, scale in zip("kv", scales, strict=True):
        weights[f"model.layers.0.self_attn.{name}_scale"] = scale.clone()
    save_file(weights, tmp_path / "model.safetensors")
    config = Path(model.path, "config.json")
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "dense",
        "config_groups": {},
        "kv_cache_scheme": {
            "type": "float",
            "num_bits": 8,
            "symmetric": True,
            "strategy": strategy,
        },
    }
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization})
    )

    def round_rows(k, v):
        return to_fp8(k, scale=scales[0]), to_fp8(v, scale=scales[1])

    model = tiny_models.with_rounded_cache(model, round_rows)
    with engine(model) as llm:
        generate(llm, model, tolerance=0.02)
        assert {run["cache"] for run in take_runs(llm)} == {"float8_e4m3fn"}


# From here on, the tolerances allow for the cache's rounding, which the references leave out.
def test_qwen2_with_a_large_key_bias(tmp_path, monkeypatch):
    model = tiny_models.qwen2(tmp_path, key_bias=300)
    with engine(model, kv_cache_dtype="int8_per_token_head", enable_prefix_caching=False) as llm:
        generate(llm, model, tolerance=0.1)
        assert {run["cache"] for run in take_runs(llm)} == {"int8"}
        # Rotation alone is not enough. The centre is worked out again when weights are loaded.
        monkeypatch.setattr("splitfuse.vllm._attention.key_center", lambda *_: None)
        llm.collective_rpc("reload_weights")
        with pytest.raises(AssertionError, match="not close"):
            generate(llm, model, tolerance=0.1)


def test_int8_cache_with_sink_rows(tmp_path):
    model = tiny_models.openpangu(tmp_path)
    with engine(model, kv_cache_dtype="int8_per_token_head") as llm:
        generate(llm, model, tolerance=0.1)
        assert {run["cache"] for run in take_runs(llm)} == {"int8"}


def test_int8_cache_for_some_layers(tmp_path):
    model = tiny_models.granite(tmp_path)
    cache = {"kv_cache_dtype": "int8_per_token_head", "kv_cache_dtype_skip_layers": ["0"]}
    with engine(model, **cache) as llm:
        generate(llm, model, tolerance=0.1)
        assert {run["cache"] for run in take_runs(llm)} == {"int8", "float32"}


def test_bfloat16_cache_under_float32_weights(llama):
    with engine(llama, kv_cache_dtype="splitfuse_bfloat16") as llm:
        generate(llm, llama, tolerance=0.05)
        assert {run["cache"] for run in take_runs(llm)} == {"bfloat16"}
