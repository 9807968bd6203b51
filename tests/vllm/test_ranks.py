"""Tensor parallelism and decode context parallelism, on two worker processes."""

import pytest
import tiny_models
from engines import PROMPTS, counter, engine, generate, take_runs

DCP = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}


@pytest.fixture(autouse=True)
def _one_thread_for_each_rank(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.extended
def test_tensor_parallelism(tmp_path):
    model = tiny_models.openpangu(tmp_path)
    with engine(model, tensor_parallel_size=2) as llm:
        generate(llm, model)
        for runs in llm.collective_rpc("take_runs"):
            assert {run["heads"] for run in runs} == {2}


@pytest.mark.v2_runner
def test_decode_context_parallelism_with_sinks_and_a_shared_prefix(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLITFUSE_VLLM_SHARE_PREFIXES", "1")
    model = tiny_models.granite(tmp_path, num_key_value_heads=1, layer_types=2 * ["full_attention"])
    with engine(model, **DCP) as llm:
        generate(llm, model)  # One prompt is a single token, which leaves a shard empty.
        results = generate(llm, model, [[*PROMPTS[0], last] for last in (5, 6, 7)], new_tokens=3)
        assert all(result.num_cached_tokens for result in results)
        assert {run["heads"] for run in take_runs(llm)} == {4}


@pytest.mark.extended
@pytest.mark.v2_runner
def test_decode_context_parallelism_with_latent_attention(tmp_path):
    model = tiny_models.deepseek_v3(tmp_path)
    with engine(model, **DCP) as llm:
        generate(llm, model)
        assert {run["heads"] for run in take_runs(llm)} == {4}


@pytest.mark.extended
@pytest.mark.v2_runner
def test_decode_context_parallelism_with_centred_keys(tmp_path):
    model = tiny_models.qwen2(tmp_path, key_bias=120, kv_heads=1)
    with engine(model, kv_cache_dtype="int8_per_token_head", **DCP) as llm:
        generate(llm, model, tolerance=0.1)
        assert {(run["heads"], run["cache"]) for run in take_runs(llm)} == {(4, "int8")}


@pytest.mark.extended
@pytest.mark.v2_runner
def test_decode_context_parallelism_with_alibi(tmp_path):
    model = tiny_models.falcon(tmp_path)
    with engine(model, **DCP) as llm:
        generate(llm, model)
        assert all("alibi_slopes" in run["options"] for run in take_runs(llm))


@pytest.mark.extended
@pytest.mark.v2_runner
@pytest.mark.parametrize("draft_ranks", [1, 2])
def test_decode_context_parallelism_with_a_draft_model(draft_ranks, tmp_path):
    model = tiny_models.llama(tmp_path / "target", num_key_value_heads=1)
    draft = tiny_models.llama(tmp_path / "draft", num_key_value_heads=1, noise=0.04)
    speculation = {
        "method": "draft_model",
        "model": draft.path,
        "num_speculative_tokens": 3,
        "draft_decode_context_parallel_size": draft_ranks,
    }
    with engine(model, speculative_config=speculation, cp_kv_cache_interleave_size=4, **DCP) as llm:
        generate(llm, model, new_tokens=16)
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert accepted > counter(llm, "spec_decode_num_draft_tokens") / 4
