"""Tiny random models of several families, and ways to run them with either attention."""

from functools import cache

import torch
import transformers
from transformers import AutoModelForCausalLM

from splitfuse.transformers.cache import CACHE_KEYWORD

WINDOW = 6
_SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,  # Scores must be large enough for attention to be selective.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_WINDOWED = {
    "head_dim": 16,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
_FAMILIES = {
    "Llama": {},
    "Mistral": {"sliding_window": WINDOW},
    "Gemma2": _WINDOWED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "Gemma3Text": _WINDOWED | {"query_pre_attn_scalar": 9},
    "Qwen3": _WINDOWED | {"use_sliding_window": True},
    "GptOss": _WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "DeepseekV3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
    },
    # Attends in chunks, which is not a pattern that positions can express.
    "Llama4Text": {
        "head_dim": 16,
        "attention_chunk_size": WINDOW,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 32,
    },
}
FAMILIES = list(_FAMILIES)

_INDEXED = _FAMILIES["DeepseekV3"] | {"index_topk": 4, "index_head_dim": 16, "index_n_heads": 8}
# These choose for themselves which keys a query sees.
_SELECTIVE_FAMILIES = {
    "DeepseekV32": _INDEXED,
    "GlmMoeDsa": _INDEXED,
    "MiniMaxM3VLText": {
        "head_dim": 16,
        "rotary_dim": 8,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 4,
        "index_topk_blocks": 2,
        "dense_intermediate_size": 32,
        "mlp_layer_types": ["dense", "dense"],
        "sparse_attention_config": {"sparse_attention_freq": [1, 1]},
    },
    "Doge": {"keep_window_size": 4},
}


@cache
def tiny(family, seed=0):
    torch.manual_seed(seed)
    options = _SIZES | (_FAMILIES | _SELECTIVE_FAMILIES)[family]
    config = getattr(transformers, f"{family}Config")(**options)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def using(model, attention):
    model.set_attn_implementation(attention)
    assert model.config._attn_implementation == attention
    return model


def tokens(*shape, seed=0):
    return torch.randint(1, 97, shape, generator=torch.Generator().manual_seed(seed))


def mask_from(*rows):
    """A 2D attention mask from strings in which "." is padding."""
    return torch.tensor([[int(mark != ".") for mark in row] for row in rows])


def with_cache(cache):
    return {} if cache is None else {CACHE_KEYWORD: cache}


def generate(model, attention, ids, cache=None, **options):
    options = {"max_new_tokens": 10, "do_sample": False} | options
    options.setdefault("attention_mask", torch.ones_like(ids))
    return using(model, attention).generate(ids, **with_cache(cache), **options)


def assert_same_logits(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
