"""What vLLM's scheduler does to a batch: chunks, cached prefixes, preemption and speculation."""

import pytest
import tiny_models
from engines import BLOCK_SIZE, CHUNK, counter, engine, generate, random_prompts, take_runs


def test_chunked_prefill_shares_one_plan_between_layers_and_steps(llama):
    with engine(llama) as llm:
        generate(llm, llama, random_prompts(150, 1, 61), new_tokens=6)
        runs = take_runs(llm)
    assert max(run["tokens"] for run in runs) == CHUNK
    assert sum(run["tokens"] for run in runs) == 2 * (150 + 1 + 61 + 3 * 5)  # Two layers.
    assert len({run["plan"] for run in runs}) == 1


def test_cached_prefixes_are_read_once_on_request(llama, monkeypatch):
    (prefix,) = random_prompts(6 * BLOCK_SIZE)
    prompts = [prefix + rest for rest in random_prompts(3, 9, 20, 1, seed=1)]
    decode_cost = {}
    for setting in "01":
        monkeypatch.setenv("SPLITFUSE_VLLM_SHARE_PREFIXES", setting)
        with engine(llama, enable_prefix_caching=True) as llm:
            generate(llm, llama, [[*prefix, 5]], new_tokens=1)
            results = generate(llm, llama, prompts)
            decodes = [run for run in take_runs(llm) if run["tokens"] == run["requests"] == 4]
        assert [result.num_cached_tokens for result in results] == [len(prefix)] * 4
        decode_cost[setting] = decodes[-1]["cost"]
    assert decode_cost["1"] < decode_cost["0"]


def test_preemption(llama):
    # Each request outgrows its one block, and there are not two for each.
    with engine(llama, num_gpu_blocks_override=5, max_model_len=2 * BLOCK_SIZE) as llm:
        generate(llm, llama, random_prompts(30, 29, 31, 28), new_tokens=8)
        assert counter(llm, "num_preemptions") > 0


def test_ngram_speculation(llama):
    # Whatever token comes next has been seen before, so there is always something to propose.
    prompts = [list(range(tiny_models.VOCABULARY)), list(range(tiny_models.VOCABULARY))[::-1]]
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
    with engine(llama, speculative_config=speculation, max_model_len=320) as llm:
        generate(llm, llama, prompts, new_tokens=10)
        assert counter(llm, "spec_decode_num_draft_tokens") > 0


def test_speculation_with_a_draft_model(llama, tmp_path):
    draft = tiny_models.llama(tmp_path, noise=0.04)
    speculation = {"method": "draft_model", "model": draft.path, "num_speculative_tokens": 3}
    with engine(llama, speculative_config=speculation) as llm:
        generate(llm, llama, new_tokens=16)
        drafted = counter(llm, "spec_decode_num_draft_tokens")
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        # Drafts must not reach past the end of the block table.
        generate(llm, llama, random_prompts(248, 255), new_tokens=1)
        generate(llm, llama, random_prompts(248), new_tokens=8)
    # A drafter with wrong attention would be right by chance alone.
    assert drafted / 4 < accepted < drafted


@pytest.mark.extended
@pytest.mark.v2_runner
def test_warm_up_steps(tmp_path):
    model = tiny_models.granite(tmp_path)
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
    with engine(model, poison=False, speculative_config=speculation) as llm:
        llm.collective_rpc("run_warm_up_steps")
        assert take_runs(llm)
        generate(llm, model)
