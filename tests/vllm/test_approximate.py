"""SPLITFUSE_APPROXIMATE=1: in one layer against the oracle, and in engines."""

from functools import partial

import layers
import pytest
import tiny_models
import torch
from engines import BLOCK_SIZE, configured, engine, generate, random_prompts
from layers import CONNECTOR, HEADS, KV_HEADS, NAME, LatentLayer, Layer, make_layer
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention

import splitfuse as sf
from oracle import attend
from splitfuse.vllm._blocks import sketch_room

LENGTH, MAX_LENGTH = 2400, 2560
NUM_BLOCKS = LENGTH // BLOCK_SIZE
LONG = {"max_position_embeddings": MAX_LENGTH}
INT8_ISAS = ("avx512_vnni", "avx512_bf16", "avx512_zen5", "amx")
INT8_KERNELS = {"int8_matrix"} if sf.isa() in INT8_ISAS else set()
NO_EFFECT = "SPLITFUSE_APPROXIMATE=1 has no effect on vLLM's own backend"


@pytest.fixture(autouse=True)
def _switch_on(monkeypatch):
    monkeypatch.setenv("SPLITFUSE_APPROXIMATE", "1")


@pytest.fixture(scope="module")
def long_engine(tmp_path_factory):
    model = tiny_models.llama(tmp_path_factory.mktemp("long"), **LONG)
    return partial(configured, model, max_model_len=MAX_LENGTH)


@pytest.fixture
def one_long_request(monkeypatch):
    """In the first half of the blocks, backwards."""
    monkeypatch.setattr(layers, "LENGTHS", [LENGTH])
    monkeypatch.setattr(layers, "NUM_BLOCKS", 2 * NUM_BLOCKS)
    monkeypatch.setattr(layers, "TABLE", torch.arange(NUM_BLOCKS, dtype=torch.int32).flip(0)[None])


def approximate_kernels():
    """Those that ran since the last time."""
    kernels = {"sketch", "int8_matrix"} & set(sf.stats())
    sf.reset_stats()
    return kernels


def run_last(layer, count):
    sf.reset_stats()
    cached = (LENGTH - count,)
    return layer.run(layer.build(1, cached), cached)


def prefilled(config, **options):
    """A layer with peaked attention, and the output for its last 256 tokens."""
    layer = Layer(config, **options)
    layer.q[-1] *= 4
    old, attention = slice(LENGTH - 256), layer.attention
    attention.impl.do_kv_cache_update(
        attention, layer.k[old], layer.v[old], attention.kv_cache, layer.slots[old]
    )
    return layer, run_last(layer, 256)


def relative_error(out, expected):
    expected = torch.as_tensor(expected)
    return (out.double() - expected).norm() / expected.norm()


@pytest.mark.usefixtures("one_long_request")
@pytest.mark.parametrize(
    ("dtype", "cache_type", "row_bytes"),
    [
        ("float32", "auto", 512 + 256),
        ("bfloat16", "auto", 256 + 128),
        ("float32", "splitfuse_float16", 256 + 128),
        ("bfloat16", "fp8", 128 + 64),
        ("float32", "fp8_e5m2", 128 + 64),
        ("bfloat16", "int8_per_token_head", 128 + 64 + 8),
        ("float32", "splitfuse_k8v4", 128 + 32 + 8),
        ("float32", "int4_per_token_head", 64 + 32 + 8),
    ],
)
def test_both_approximations_on_every_cache_type(long_engine, dtype, cache_type, row_bytes):
    with long_engine(dtype=dtype, kv_cache_dtype=cache_type) as config:
        layer, prompt = prefilled(config, head_dim=128)
        assert approximate_kernels() == INT8_KERNELS
        decode = run_last(layer, 1)
        assert approximate_kernels() == {"sketch"}
    expected = attend(layer.q[-8:], *layer.pages().read(layer.slots))[0]
    assert relative_error(prompt[-8:], expected) < 0.05
    assert relative_error(decode, expected[-1:]) < 0.05
    assert layer.page_bytes == KV_HEADS * BLOCK_SIZE * (row_bytes + 72)
    assert (layer.padding == 0xFF).all()


@pytest.mark.usefixtures("one_long_request")
def test_the_sketch_follows_copied_blocks_and_serves_a_reader(long_engine):
    with long_engine() as config:
        reader = Attention(HEADS, 64, 64**-0.5, KV_HEADS, prefix="model.layers.1.attn")
        reader.kv_sharing_target_layer_name = NAME
        layer, _ = prefilled(config)
        expected = run_last(layer, 1)

        reader.kv_cache = blocks = layer.attention.kv_cache
        blocks[NUM_BLOCKS:] = blocks[:NUM_BLOCKS]
        blocks[:NUM_BLOCKS] = 0
        layers.TABLE += NUM_BLOCKS
        layer.slots += LENGTH
        sf.reset_stats()
        with set_forward_context({reader.layer_name: layer.build(1, (LENGTH - 1,))}, config):
            assert torch.equal(reader(layer.q[-1:].flatten(1), None, None), expected.flatten(1))
    assert approximate_kernels() == {"sketch"}


@pytest.mark.usefixtures("one_long_request")
def test_nothing_changes_without_the_switch(long_engine, monkeypatch):
    monkeypatch.setenv("SPLITFUSE_APPROXIMATE", "0")
    with long_engine() as config:
        layer, _ = prefilled(config)
    assert not approximate_kernels() and not layer.pages().has_sketch
    assert layer.page_bytes == KV_HEADS * BLOCK_SIZE * 512


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"per_layer_sliding_window": 2047}, "sliding windows under 2048"),
        ({"head_dim": 72, "value_dim": 56}, "a head size that 16 does not divide"),
        ({"alibi_slopes": [0.5] * HEADS}, "ALiBi"),
        ({"logits_soft_cap": 2}, "a soft cap"),
    ],
)
def test_a_model_that_cannot_gain_has_no_sketch(long_engine, log, options, reason):
    with long_engine() as config:
        layer = Layer(config, **options)
        layer.run(layer.build())
    assert layer.page_bytes == KV_HEADS * BLOCK_SIZE * 512
    assert log.text.count(f"only the int8 prefill, and skips no keys, with {reason}") == 1


def test_other_reasons_to_keep_no_sketch(llama, long_engine, log):
    with configured(llama) as config:
        assert not make_layer(config).impl.keeps_sketch
    with long_engine():
        assert Attention(32, 32, 1.0, 1, prefix="layers.0.attn").impl.keeps_sketch
        assert not Attention(33, 32, 1.0, 1, prefix="layers.1.attn").impl.keeps_sketch
    assert "--max-model-len under 2048" in log.text and "over 32 query heads" in log.text


@pytest.mark.v2_runner
def test_context_parallelism_gets_only_the_prefill(tmp_path, log):
    model = tiny_models.llama(tmp_path, num_key_value_heads=1, **LONG)
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    with configured(model, max_model_len=MAX_LENGTH, **ranks) as config:
        assert not make_layer(config).impl.keeps_sketch
    assert "skips no keys, with decode context parallelism" in log.text


def test_the_layers_of_a_hybrid_model_need_no_padding(long_engine):
    with long_engine() as config:
        make_layer(config, 1)
        windowed = Layer(config, per_layer_sliding_window=9)
        out = windowed.run(windowed.build())
    assert relative_error(out, windowed.expected(window=9)) < 1e-5
    assert not windowed.pages().has_sketch
    assert windowed.page_bytes == KV_HEADS * BLOCK_SIZE * (512 + 36)
    assert sketch_room(512) == 2 * sketch_room(256)


@pytest.mark.usefixtures("one_long_request")
def test_latent_attention_expands_in_int8(tmp_path, log, monkeypatch):
    monkeypatch.setattr(LatentLayer, "KEY_DIM", 128)
    monkeypatch.setattr(LatentLayer, "LATENT_DIM", 80)  # Wide enough that expanding pays.
    with configured(tiny_models.deepseek_v3(tmp_path)) as config:
        layer = LatentLayer(config, rope_dim=64)
        out = run_last(layer, LENGTH)
    assert approximate_kernels() == INT8_KERNELS
    assert relative_error(out, layer.expected([True], [None])) < 0.05
    assert "skips no keys, with latent attention" in log.text


def test_a_hand_back_is_told_and_keeps_the_stock_blocks(long_engine, log):
    with long_engine() as config:
        assert make_layer(config).impl.keeps_sketch  # An earlier engine has no say.
    with long_engine(kv_transfer_config=CONNECTOR) as config:
        assert Layer(config).page_bytes == KV_HEADS * BLOCK_SIZE * 512
    assert log.text.count(NO_EFFECT) == 1


def test_stepping_aside_is_told(stepped_aside, log):
    assert any(NO_EFFECT in record.message for record in log.get_records("setup"))


def test_other_values_are_refused(takes_over, monkeypatch):
    monkeypatch.setenv("SPLITFUSE_APPROXIMATE", "yes")
    with pytest.raises(ValueError, match="SPLITFUSE_APPROXIMATE .'yes'. must be one of 0, 1"):
        takes_over()


@pytest.mark.extended
@pytest.mark.parametrize(
    "make_model",
    [
        partial(tiny_models.granite, attention_multiplier=0.4),
        partial(tiny_models.qwen2, key_bias=300, sharpness=2.0, num_hidden_layers=1),
    ],
    ids=["window_then_full", "key_bias"],
)
def test_an_engine_stays_close_also_on_a_cached_prefix(make_model, tmp_path):
    model = make_model(tmp_path, **LONG)
    (prompt,) = random_prompts(2210)
    with engine(model, max_model_len=MAX_LENGTH, max_num_batched_tokens=1024) as llm:
        sf.reset_stats()
        for cached in (0, 2208):
            (result,) = generate(llm, model, [prompt], new_tokens=4, tolerance=0.1)
            assert result.num_cached_tokens == cached
            assert approximate_kernels() == {"sketch"} | INT8_KERNELS
            prompt = prompt + random_prompts(200, seed=1)[0]
        cache = llm.llm_engine.vllm_config.cache_config
        block_bytes = KV_HEADS * BLOCK_SIZE * (2 * 32 * 4 + 20)
        assert cache.num_gpu_blocks == cache.kv_cache_memory_bytes // block_bytes
