"""When the plug-in takes over, stands aside, hands a layer back or stops the engine."""

import logging
from dataclasses import replace

import pytest
import tiny_models
import torch
import vllm
from engines import configured, engine, generate, take_runs
from vllm.config import KVTransferConfig
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import PlatformEnum, current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import get_attn_backend

import splitfuse.vllm

CPU_ATTN = AttentionBackendEnum.CPU_ATTN
CONNECTOR = {
    "kv_transfer_config": KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")
}


@pytest.fixture
def log(caplog, monkeypatch):
    logger = logging.getLogger("vllm.splitfuse")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    vllm.logger._print_warning_once.cache_clear()
    return caplog


@pytest.fixture
def takes_over():
    """Registers the plug-in afresh, and tells whether it replaced the stock backend."""
    load_general_plugins()
    ours = CPU_ATTN.get_path()
    CPU_ATTN.clear_override()

    def register():
        splitfuse.vllm.register()
        return CPU_ATTN.is_overridden()

    yield register
    register_backend(CPU_ATTN, ours)


def make_layer(config, index=0):
    return Attention(4, 32, 1.0, 1, cache_config=config.cache_config, prefix=f"layers.{index}.attn")


def test_off_switch(takes_over, monkeypatch):
    monkeypatch.setenv("SPLITFUSE_VLLM", "0")
    assert not takes_over()
    monkeypatch.setenv("SPLITFUSE_VLLM", "off")
    with pytest.raises(ValueError, match="SPLITFUSE_VLLM .'off'. must be one of 0, 1, force"):
        takes_over()


def test_an_untested_release_needs_force(takes_over, monkeypatch, log):
    monkeypatch.setattr(vllm, "__version__", "0.36.0+cpu")
    assert not takes_over()
    assert "this is 0.36.0+cpu (SPLITFUSE_VLLM=force" in log.text
    monkeypatch.setenv("SPLITFUSE_VLLM", "force")
    assert takes_over()


def test_other_platforms_are_left_alone(takes_over, monkeypatch, log):
    monkeypatch.setattr(current_platform, "_enum", PlatformEnum.CUDA)
    assert not takes_over()
    assert "splitfuse" not in log.text


def test_a_hand_back_is_logged_once(llama, log):
    with configured(llama, **CONNECTOR) as config:
        assert all(make_layer(config, index).impl.handed_back for index in range(2))
    assert log.text.count("hands attention under a KV connector back") == 1


def test_image_spans_are_handed_back(llama, log):
    with configured(llama) as config:
        model = config.model_config
        model.model_arch_config = replace(model.model_arch_config, is_mm_prefix_lm=True)
        assert make_layer(config).impl.handed_back
    assert "image spans" in log.text


def test_latent_attention_keeps_the_stock_backend(llama, log):
    with configured(llama):
        backend = get_attn_backend(576, torch.bfloat16, "auto", use_mla=True)
    assert backend.__module__.startswith("vllm.")
    assert "hands latent attention (MLA) back" in log.text


@pytest.mark.stock_kernels
@pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="vLLM's fp8 needs AVX-512")
def test_fp8_layers_go_back_while_the_others_stay(tmp_path, log):
    model = tiny_models.llama(tmp_path)
    cache = {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["0"]}
    with engine(model, poison=False, **cache) as llm:
        generate(llm, model, tolerance=0.3)
        assert {run["cache"] for run in take_runs(llm)} == {"float32"}
    assert "hands the fp8 cache back" in log.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "int4_per_token_head"}, "--kv-cache-dtype int4_per_token_head"),
        ({"kv_cache_dtype": "int8_per_token_head"} | CONNECTOR, "together with attention under"),
        ({"hf_overrides": {"rswa_window": 8}}, "reference sliding windows"),
    ],
)
def test_refusals(llama, options, message):
    with configured(llama, **options) as config, pytest.raises(ValueError, match=message):
        make_layer(config)


def test_batch_invariance_is_refused(llama, monkeypatch):
    with configured(llama) as config, pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT"):
        monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
        make_layer(config)


def test_context_parallelism_is_refused_where_it_would_be_wrong(llama, tmp_path, has_stock_kernels):
    options = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    if has_stock_kernels:
        message = "on vLLM's V1 model runner"
    else:
        message = "a draft model with 2 KV heads"
        draft = {"method": "draft_model", "model": llama.path, "num_speculative_tokens": 1}
        options["speculative_config"] = draft
    model = tiny_models.llama(tmp_path, num_key_value_heads=1)
    with configured(model, **options) as config, pytest.raises(ValueError, match=message):
        make_layer(config)
