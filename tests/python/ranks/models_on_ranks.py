"""What each of 4 ranks does in test_ranks_models.py."""

import pytest
import torch
import torch.distributed as dist
import transformers
from rank_support import SMOLLM2, communicators, fork_ranks
from transformers import AutoModelForCausalLM, AutoTokenizer

from splitfuse.transformers.cache import CACHE_KEYWORD
from splitfuse.transformers.parallel import spread

PROMPT = "Count on: " + ", ".join(map(str, range(1, 20))) + ","
NEW_TOKENS = 8
TINY = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}


def tiny(family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | options)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def smollm2(by_size):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(SMOLLM2)(PROMPT, return_tensors="pt").input_ids
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    stock = model.generate(ids, **options) if dist.get_rank() == 0 else None
    max_length, bytes_per_token = 8192, 30 * 2 * 3 * 64 * 4
    for size, communicator in by_size.items():
        if communicator is None:
            continue
        with spread(model, communicator, max_length=max_length) as cache:
            tokens = model.generate(ids, **options, **{CACHE_KEYWORD: cache})
        assert stock is None or torch.equal(tokens, stock)
        assert abs(cache.num_local_tokens - (tokens.shape[1] - 1) / size) < 1
        assert cache.num_bytes == max_length * bytes_per_token // size


def padded_batch_in_chunks(communicator, make_model):
    """Compares the logits of every real token with those of eager attention on one rank."""
    ids = torch.randint(1, 97, (2, 91), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1, :13] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)

    def logits(model, cache):
        parts = []
        for chunk in (slice(0, 53), slice(53, 90), slice(90, 91)):
            inputs = {"attention_mask": mask[:, : chunk.stop], "position_ids": positions[:, chunk]}
            parts.append(model(ids[:, chunk], **inputs, **{CACHE_KEYWORD: cache}).logits)
        return torch.cat(parts, 1)[mask.bool()]

    model = make_model()
    expected = logits(model, transformers.DynamicCache(config=model.config))
    model = make_model()
    with spread(model, communicator, max_length=91) as cache:
        torch.testing.assert_close(logits(model, cache), expected, rtol=1e-4, atol=1e-4)
    assert model.config._attn_implementation == "eager"


def quantised_keys_with_a_bias(communicator):
    """The bias turns, so the ranks change their centre together more than once."""
    rope = {"rope_type": "default", "rope_theta": 1e4}
    model, ids = tiny("qwen2", head_dim=64, rope_parameters=rope), torch.arange(1, 97).repeat(2, 2)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data[[31, 63]] = 300
    expected = model(ids).logits
    for options, is_close in [({}, True), ({"key_center": None}, False)]:
        formats = {"dtype": "int8", "value_dtype": "float16", **options}
        with spread(model, communicator, max_length=192, **formats) as cache:
            steps = ids.split([1, 2, 60, 1, 128], 1)
            found = torch.cat([model(part, **{CACHE_KEYWORD: cache}).logits for part in steps], 1)
        assert ((found - expected).norm() < 0.03 * expected.norm()) == is_close
        assert cache.num_bytes == 2 * 2 * 2 * 128 * (64 + 4 + 2 * 64)


def refusals(communicator):
    model, ids = tiny("llama"), torch.ones(1, 20, dtype=torch.long)
    with spread(model, communicator, max_length=24) as cache:
        given = {CACHE_KEYWORD: cache}
        with pytest.raises(ValueError, match="pass the cache"):
            model(ids)
        with pytest.raises(ValueError, match="output_hidden_states"):
            model(ids, output_hidden_states=communicator.rank == 1, **given)
        with pytest.raises(ValueError, match="40 tokens, but max_length is 24"):
            model(ids.repeat(1, 2), **given)
        with pytest.raises(ValueError, match="beam search"):
            model.generate(ids, num_beams=2, max_new_tokens=3, **given)
    hybrid = tiny("lfm2", layer_types=["conv", "full_attention"])
    with (
        pytest.raises(ValueError, match="layer 0 needs"),
        spread(hybrid, communicator, max_length=9),
    ):
        pass


@torch.inference_mode()
def main():
    by_size = communicators(1, 2, 4)
    for make_model in (
        lambda: tiny("llama", max_position_embeddings=32, rope_parameters=dict(DYNAMIC_ROPE)),
        lambda: tiny("gemma2", sliding_window=9, attn_logit_softcapping=2.0),
        lambda: tiny("gpt_oss", sliding_window=9, num_local_experts=2, num_experts_per_tok=1),
        lambda: tiny("gpt2"),
    ):
        padded_batch_in_chunks(by_size[4], make_model)
    quantised_keys_with_a_bias(by_size[4])
    refusals(by_size[4])
    smollm2(by_size)
    dist.barrier()


if __name__ == "__main__":
    exit_codes = fork_ranks(4, main)
    print(exit_codes)
    raise SystemExit(any(exit_codes))
