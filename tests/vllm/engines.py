"""Starts real vLLM engines in the tests' own process, and checks what they generate."""

import functools
import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from tiny_models import VOCABULARY
from vllm import LLM, EngineArgs, ModelRegistry, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

BLOCK_SIZE = 32
CHUNK = 96

# vLLM expects one engine in a process: this step scans all modules, and trips over later imports.
_platform = type(current_platform)
_platform.register_triton_kernel_overrides = staticmethod(
    functools.cache(_platform.register_triton_kernel_overrides)
)


def engine_options(model, **changes):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    load_general_plugins()
    # Given the class itself, vLLM does not start a process just to inspect it.
    (name,) = json.loads(Path(model.path, "config.json").read_text())["architectures"]
    model_class = ModelRegistry._try_load_model_cls(name)
    assert model_class is not None
    ModelRegistry.register_model(name, model_class)
    return {
        "model": model.path,
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "block_size": BLOCK_SIZE,
        "max_model_len": 256,
        "max_num_seqs": 4,
        "max_num_batched_tokens": CHUNK,
        "kv_cache_memory_bytes": 16 << 20,
        "disable_log_stats": False,
        "worker_extension_cls": "probe.Probe",
    } | changes


@contextmanager
def engine(model, poison=True, **changes):
    with patch("gc.collect", int):  # Full collections would be most of a tiny engine's life.
        llm = LLM(**engine_options(model, **changes))
        try:
            if poison:
                llm.collective_rpc("fill_cache_with_nan")
            llm.collective_rpc("take_runs")
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()


@contextmanager
def configured(model, **changes):
    """An engine's configuration, current as it is while the engine makes its layers."""
    config = EngineArgs(**engine_options(model, **changes)).create_engine_config()
    with set_current_vllm_config(config):
        yield config


def random_prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


# Longer than a chunk, than the windows and than a block; and a single token.
PROMPTS = random_prompts(150, 1, 61)


def greedy(new_tokens):
    return SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0, detokenize=False
    )


def check_tokens(result, logits, tolerance=1e-3):
    """Each token is the best by the reference's `logits`, and has its log-probability.

    The reference has read the tokens that vLLM chose, so a near tie cannot derail the comparison.
    """
    tokens, logprobs = list(result.outputs[0].token_ids), result.outputs[0].logprobs
    actual = torch.tensor([step[t].logprob for step, t in zip(logprobs, tokens, strict=True)])
    expected = logits.log_softmax(-1)
    chosen = expected[range(len(tokens)), tokens]
    torch.testing.assert_close(actual, chosen, atol=tolerance, rtol=0)
    torch.testing.assert_close(chosen, expected.amax(-1), atol=2 * tolerance, rtol=0)


def generate(llm, model, prompts=PROMPTS, new_tokens=6, tolerance=1e-3):
    """Generates greedily, and checks every token."""
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = llm.generate(requests, greedy(new_tokens), use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor(prompt + list(result.outputs[0].token_ids))
        assert len(ids) == len(prompt) + new_tokens
        check_tokens(result, model.reference(ids)[len(prompt) - 1 : -1], tolerance)
    return results


def take_runs(llm):
    """The first rank's calls of Plan.run since the last time."""
    return llm.collective_rpc("take_runs")[0]


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")
