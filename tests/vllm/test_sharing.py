"""Layers that read the blocks of another layer."""

import image_models
import pytest
import tiny_models
import torch
from engines import configured, engine, greedy, random_prompts, take_runs
from layers import HEADS, KV_HEADS, NAME, Layer, make_layer
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from oracle import assert_close, attend


def record_calls(layers):
    """The query, key, value and output of each layer's calls, by its name."""
    calls = {name: [] for name in layers}

    def record(layer, inputs, out):
        tensors = [x if x is None else x.clone() for x in (*inputs, out)]
        calls[layer.layer_name].append(tensors)

    for layer in layers.values():
        layer.register_forward_hook(record)
    return calls


def check_gemma4_drafts(folder):
    """The target has image spans and the drafter has none, so their configurations differ."""
    model = image_models.gemma4(folder / "target")
    drafter = tiny_models.gemma4_drafter(folder / "drafter")
    speculation = {"model": drafter.path, "num_speculative_tokens": 2}
    prompt = [token % image_models.FIRST_WORD for token in random_prompts(70)[0]]
    with engine(model, speculative_config=speculation, **model.options) as llm:
        (layers,) = llm.collective_rpc(
            lambda worker: worker.vllm_config.compilation_config.static_forward_context
        )
        layers = dict(layers)  # The engine empties its own as it stops.
        calls = record_calls(layers)
        llm.generate({"prompt_token_ids": prompt}, greedy(2), use_tqdm=False)

    drafts = [layer for name, layer in layers.items() if name.startswith("draft_model")]
    assert len(drafts) == 2
    for layer in drafts:
        q, _, _, out = calls[layer.layer_name][0]
        _, k, v, _ = calls[layer.kv_sharing_target_layer_name][0]
        q, k, v, out = (x.reshape(len(prompt), -1, layer.head_size) for x in (q, k, v, out))
        assert_close(out, attend(q, k, v, scale=1.0, window=layer.sliding_window)[0])


def test_gemma4_drafts_read_what_the_target_wrote(tmp_path):
    check_gemma4_drafts(tmp_path)


@pytest.mark.extended
def test_gemma4_drafts_where_we_step_aside(tmp_path, stepped_aside):
    check_gemma4_drafts(tmp_path)


@pytest.mark.parametrize(
    ("cache_type", "skipped", "alike", "served"),
    [
        ("splitfuse_k8v4", "23", "", {"int8"}),
        ("fp8", "01", "0123", {"float32"}),
        ("fp8", "23", "", {"float8_e4m3fn"}),
    ],
)
def test_readers_follow_the_layer_that_writes(cache_type, skipped, alike, served, tmp_path):
    """Layers 2 and 3 read the blocks of 0 and 1, so their own cache type must not matter."""
    model = tiny_models.gemma4(tmp_path)
    answers = []
    for layers in (skipped, alike):
        cache = {"kv_cache_dtype": cache_type, "kv_cache_dtype_skip_layers": list(layers)}
        with engine(model, **cache) as llm:
            request = {"prompt_token_ids": random_prompts(70)[0]}
            (result,) = llm.generate(request, greedy(3), use_tqdm=False)
            assert {run["cache"] for run in take_runs(llm)} == served
        answers.append((result.outputs[0].token_ids, result.outputs[0].cumulative_logprob))
    assert answers[0] == answers[1]


def test_a_reader_takes_the_scales_of_the_layer_that_writes(llama):
    with configured(llama, kv_cache_dtype="fp8") as config:
        reader = Attention(HEADS, 64, 64**-0.5, KV_HEADS, prefix="model.layers.1.attn")
        reader.kv_sharing_target_layer_name = NAME
        writer = Layer(config)
        writer.attention._k_scale.fill_(0.25)
        writer.attention._v_scale.fill_(3.0)
        reader.kv_cache, step = writer.attention.kv_cache, writer.build()
        expected = writer.run(step)
        with set_forward_context({reader.layer_name: step}, config):
            assert torch.equal(reader(writer.q.flatten(1), None, None), expected.flatten(1))


def test_a_reader_with_a_backend_of_its_own_is_refused(llama):
    with configured(llama) as config, pytest.raises(ValueError, match="only one of the two"):
        reader = make_layer(config, 1, attn_backend=CPUAttentionBackend)
        reader.kv_sharing_target_layer_name = NAME
        Layer(config)
