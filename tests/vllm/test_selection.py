"""When the plug-in takes over, stands aside, hands a layer back or stops the engine."""

import pytest
import tiny_models
import torch
import vllm
from engines import configured
from layers import CONNECTOR, make_layer
from vllm.model_executor.layers.attention import EncoderOnlyAttention
from vllm.platforms import CpuArchEnum, PlatformEnum, current_platform

UNDER_A_CONNECTOR = {"kv_transfer_config": CONNECTOR}


def test_off_switch(takes_over, monkeypatch):
    monkeypatch.setenv("SPLITFUSE_VLLM", "0")
    assert not takes_over()
    monkeypatch.setenv("SPLITFUSE_VLLM", "off")
    with pytest.raises(ValueError, match="SPLITFUSE_VLLM .'off'. must be one of 0, 1, force"):
        takes_over()


@pytest.mark.parametrize("release", ["0.32.0", "0.33.1rc2.dev7+g0a1b", "0.36.0+cpu", "1.0", "dev"])
def test_any_later_release_is_served(release, takes_over, monkeypatch, log):
    monkeypatch.setattr(vllm, "__version__", release)
    assert takes_over()
    assert not log.messages


def test_an_earlier_release_needs_force(takes_over, monkeypatch, log):
    monkeypatch.setattr(vllm, "__version__", "0.31.9")
    assert not takes_over()
    assert "this is 0.31.9 (SPLITFUSE_VLLM=force" in log.text
    monkeypatch.setenv("SPLITFUSE_VLLM", "force")
    assert takes_over()


@pytest.mark.parametrize("cpu", ["AMX", "ARM", "POWERPC", "S390X", "RISCV"])
def test_cpus_on_which_we_are_not_known_to_win(cpu, takes_over, monkeypatch, log):
    if cpu == "AMX":
        monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    else:
        monkeypatch.setattr(current_platform, "get_cpu_architecture", lambda: CpuArchEnum[cpu])
    assert not takes_over()
    (line,) = log.messages
    assert cpu in line and "SPLITFUSE_VLLM=force" in line
    monkeypatch.setenv("SPLITFUSE_VLLM", "force")
    assert takes_over()


def test_stepping_aside_keeps_what_the_stock_backend_lacks(llama, stepped_aside, log):
    with configured(llama) as config:
        assert type(make_layer(config).impl).__module__.startswith("vllm.")
        assert not log.messages
        assert not make_layer(config, 1, head_size=40).impl.handed_back
    with configured(llama, kv_cache_dtype="int8_per_token_head") as config:
        assert not make_layer(config).impl.handed_back
    refused = pytest.raises(ValueError, match="reference sliding windows")
    with configured(llama, hf_overrides={"rswa_window": 8}) as config, refused:
        make_layer(config)


def test_other_platforms_are_left_alone(takes_over, monkeypatch, log):
    monkeypatch.setattr(current_platform, "_enum", PlatformEnum.CUDA)
    assert not takes_over()
    assert "splitfuse" not in log.text


def test_a_hand_back_is_logged_once(llama, log):
    with configured(llama, **UNDER_A_CONNECTOR) as config:
        assert all(make_layer(config, index).impl.handed_back for index in range(2))
    assert log.text.count("hands attention under a KV connector back") == 1


def test_encoders_have_no_cache_to_hand_back(llama):
    with configured(llama, **UNDER_A_CONNECTOR):
        assert not EncoderOnlyAttention(4, 32, 1.0, prefix="layers.0.attn").impl.handed_back


@pytest.mark.parametrize("has_kernels", [True, False])
def test_fp8_where_we_step_aside(has_kernels, llama, stepped_aside, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: has_kernels)
    with configured(llama, kv_cache_dtype="fp8") as config:
        assert type(make_layer(config).impl).__module__.startswith("vllm.") == has_kernels
        assert not make_layer(config, 1, head_size=80).impl.handed_back


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8_per_token_head"}, "--kv-cache-dtype fp8_per_token_head"),
        (
            {"kv_cache_dtype": "int8_per_token_head"} | UNDER_A_CONNECTOR,
            "together with attention under",
        ),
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
