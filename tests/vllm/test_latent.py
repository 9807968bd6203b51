"""Latent attention (MLA): a tiny DeepSeek-V3 in engines, and one layer against the oracle."""

from unittest.mock import patch

import pytest
import tiny_models
import torch
from engines import (
    BLOCK_SIZE,
    CHUNK,
    PROMPTS,
    configured,
    counter,
    engine,
    generate,
    random_prompts,
    take_runs,
)
from layers import CONNECTOR, LENGTHS, LatentLayer, new_rows, to_fp8
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.selector import _cached_get_attn_backend, get_attn_backend

import splitfuse as sf
from oracle import assert_close


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return tiny_models.deepseek_v3(tmp_path_factory.mktemp("deepseek"))


def test_deepseek_v3(deepseek, monkeypatch):
    monkeypatch.setattr("splitfuse.vllm._latent_attention._KEYS_AT_ONCE", 50)
    with engine(deepseek) as llm, patch.object(sf, "attention", wraps=sf.attention) as expanded:
        generate(llm, deepseek)
        assert expanded.called
        runs = take_runs(llm)
        assert runs and all("q_rope" in run["options"] for run in runs)

        # On a cached prefix, a short rest is absorbed and a long one is expanded.
        prefix = PROMPTS[0][: 4 * BLOCK_SIZE]
        for length, is_expanded in ((20, False), (CHUNK, True)):
            expanded.reset_mock()
            (result,) = generate(llm, deepseek, [prefix + random_prompts(length, seed=1)[0]], 2)
            assert result.num_cached_tokens == len(prefix)
            assert expanded.called == is_expanded


def test_deepseek_v3_with_an_fp8_cache(tmp_path):
    model = tiny_models.deepseek_v3(tmp_path, num_hidden_layers=1)
    model = tiny_models.with_rounded_cache(model, lambda k, v: (to_fp8(k), to_fp8(v)))
    with engine(model, kv_cache_dtype="fp8") as llm:
        generate(llm, model, tolerance=0.02)
        assert {run["cache"] for run in take_runs(llm)} == {"float8_e4m3fn"}


def test_deepseek_v3_with_its_draft_layer(tmp_path):
    model = tiny_models.deepseek_v3_with_drafts(tmp_path)
    with engine(model, speculative_config={"method": "mtp", "num_speculative_tokens": 2}) as llm:
        generate(llm, model, new_tokens=16)
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert accepted > counter(llm, "spec_decode_num_draft_tokens") / 4


@pytest.mark.extended
def test_deepseek_v3_compiled_in_bfloat16_with_its_own_sizes(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    model = tiny_models.deepseek_v3(tmp_path, v_head_dim=128, **sizes)
    options = {"dtype": "bfloat16", "max_num_batched_tokens": 256, "block_size": None}
    compiled = {"enforce_eager": False, "kernel_config": {"enable_jit_warmup": False}}
    with engine(model, **options, **compiled) as llm:
        generate(llm, model, random_prompts(200, 3), tolerance=0.1)
        assert {run["cache"] for run in take_runs(llm)} == {"bfloat16"}


@pytest.mark.parametrize("rope_dim", [8, 0])
@pytest.mark.parametrize(
    ("cache_type", "dtype"),
    [("auto", None), ("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)],
)
def test_both_routes_in_any_order(deepseek, rope_dim, cache_type, dtype, monkeypatch):
    monkeypatch.setattr("splitfuse.vllm._latent_attention._KEYS_AT_ONCE", 24)
    with configured(deepseek, kv_cache_dtype=cache_type) as config:
        layer = LatentLayer(config, rope_dim)
        layer.attention._k_scale.fill_(0.25)
        outs = {}
        for cached, absorbed in {(0, 0, 0): 0, (50, 0, 0): 2, (69, 0, 10): 3}.items():
            step = layer.build(cached=cached)
            assert step.num_decodes == absorbed
            outs[cached] = layer.run(step, cached)
    if dtype:
        layer.latents = to_fp8(layer.latents, dtype, 0.25)
    for cached, out in outs.items():
        assert_close(out, layer.expected()[new_rows(cached)], "int8" if dtype else "float32")
    assert (layer.padding == 0xFF).all()


def test_rows_of_padding_are_cleared(deepseek):
    with configured(deepseek) as config:
        layer = LatentLayer(config)
        out = layer.run(layer.build(num_reqs=1, num_actual_tokens=sum(LENGTHS)))
    assert_close(out[: LENGTHS[0]], layer.expected()[: LENGTHS[0]])
    assert not out[LENGTHS[0] :].any()


def test_a_window(deepseek):
    with configured(deepseek) as config:
        layer = LatentLayer(config, sliding_window=9)
        assert_close(layer.run(layer.build()), layer.expected(window=9))


def test_tokens_that_see_later_ones(deepseek):
    masks = [torch.ones(length, length, dtype=torch.bool).tril() for length in LENGTHS]
    masks[0][20:46, 20:46] = True
    with configured(deepseek) as config:
        layer = LatentLayer(config)
        assert_close(layer.run(layer.build(causal=False)), layer.expected([False] * 3))
        image = layer.build(mm_req_doc_ranges={0: [(20, 45)]})
        assert_close(layer.run(image), layer.expected([False] * 3, masks))


@pytest.mark.parametrize(
    ("engine_options", "layer_options", "message"),
    [
        ({"kv_cache_dtype": "splitfuse_k8v4"}, {}, "with --kv-cache-dtype splitfuse_k8v4"),
        ({"kv_cache_dtype": "fp8", "kv_transfer_config": CONNECTOR}, {}, "fp8 together with"),
        ({}, {"sinks": torch.zeros(6)}, "the layer option sinks"),
    ],
)
def test_refusals(deepseek, engine_options, layer_options, message):
    with configured(deepseek, **engine_options) as config, pytest.raises(ValueError, match=message):
        LatentLayer(config, **layer_options)


def is_served(model, **options):
    """vLLM's own backend must also get the settings that it needs."""
    with configured(model, **options) as config:
        backend = get_attn_backend(576, torch.float32, config.cache_config.cache_dtype, True)
    served = backend.__module__.startswith("splitfuse.")
    assert config.scheduler_config.enable_chunked_prefill == served
    assert config.cache_config.block_size == (BLOCK_SIZE if served else 16)
    return served


def test_a_connector_gets_the_stock_backend(deepseek, log):
    assert not is_served(deepseek, kv_transfer_config=CONNECTOR)
    assert "hands latent attention (MLA) under a KV connector back" in log.text


def test_stepping_aside_keeps_what_the_stock_backend_lacks(deepseek, stepped_aside):
    stock_size = {"hf_overrides": {"kv_lora_rank": 512, "qk_rope_head_dim": 64}}
    assert not is_served(deepseek, **stock_size)
    assert is_served(deepseek, kv_cache_dtype="fp8", **stock_size)
    _cached_get_attn_backend.cache_clear()
    assert is_served(deepseek)


def test_a_changed_release_stops_the_engine(deepseek, takes_over, monkeypatch):
    forward = MLAAttention.forward_impl

    def with_scaled_queries(self, q, *args, **kwargs):
        return forward(self, q * self.scale, *args, **kwargs)

    monkeypatch.setattr(MLAAttention, "forward_impl", with_scaled_queries)
    takes_over()
    refused = pytest.raises(ValueError, match="wrong answer for latent attention")
    with configured(deepseek) as config, refused:
        LatentLayer(config)
