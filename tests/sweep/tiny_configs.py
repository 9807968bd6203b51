"""Shrinks any model's default configuration, going by the names of its fields.

Windows, chunks and top-k budgets become shorter than the sweep's prompts, so that they take effect.
"""

import copy
import dataclasses
import re

from transformers import PreTrainedConfig

VOCABULARY = 200
FIRST_SPECIAL_TOKEN = 120
WINDOW = 4

# The first pattern that matches the whole name gives the greatest value that a field may keep.
_LIMITS = {
    r"(text_|encoder_|decoder_|src_|tgt_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"ngram_vocab_size_base|.*_vocab_size": 256,
    r"sliding_window(_size)?|attention_chunk_size|keep_window_size|local_attention": WINDOW,
    r"attention_window(_size)?|local_attention_window_len|local_radius|global_block_size": WINDOW,
    r"index_topk|index_block_size": WINDOW,
    r"indexer_budget|canvas_length": 2 * WINDOW,
    r"index_topk_blocks|index_num_heads": 2,
    r"index_local_blocks|n_group|topk_group|n_shared_experts|first_k_dense_replace": 1,
    r"max_window_layers": 1,
    r".*experts_per_tok(en)?|moe_topk|moe_k|top_k(_experts)?|moe_top_k": 2,
    r"(n|num|moe_num)_(routed_|local_)?experts|zero_expert_num": 4,
    r"(mamba_n|mamba_num)_heads": 8,
    r"mamba_(d_head|head_dim)": 16,
    r".*(key_value|kv)_heads|linear_num_key_heads|o_groups|(mamba_)?n_groups": 2,
    r".*heads|n_head": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_dim|d_kv|d_head|dim_head|attention_head_size|kv_channels": 16,
    r".*_rank|hc_lowrank|.*state_size|mamba_d_state|hidden_size_per_layer_input": 16,
    r"mamba_chunk_size": 8,
    r".*intermediate_(size|dim).*|.*ffn_(dim|hidden_size)|d_ff|d_inner|mlp_dim|dff": 64,
    r".*feedforward.*|.*feed_forward_hidden_size|share_expert_dim": 64,
    r".*hidden_(size|dim)(_global)?|d_model|n_embd|.*embed(ding)?_(dim|size)|emb_dim|dim": 64,
    r".*projection_dim|.*output_dim|output_proj_dims|adapter_out_dim|mamba_d_ssm": 64,
    r"(base|latent)_channels": 32,
    r"encoder_hash_byte_group_vocab|codebook_size|num_embeddings": 256,
    r"adapter_(in|out)put_size|codebook_dim": 64,
    r"num_queries|num_query_tokens|.*_latents": 8,
}
_DEPTH = re.compile(r"(.*_)?layers|n_layer|depth|num_blocks")
_IS_TOKEN = re.compile(r".*_token_(id|index)|image_patch_id")
_LAYER_LISTS = re.compile(r".*layer_types|layers_block_type|indexer_types|no_rope_layers")
# Features that are off by default, and which change what attention is asked for.
_SWITCHES = {"use_sliding_window": True, "attn_logit_softcapping": 1.5}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_HYBRID = ["linear_attention", "full_attention"]
# What the defaults of a model type leave unset, or what the rules above get wrong.
_BY_MODEL_TYPE = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": FIRST_SPECIAL_TOKEN}},
    "deepseek_v2": _EXPERTS | {"num_key_value_heads": 4},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dory": {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
    | dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 1),
    "dots1": _EXPERTS,
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimi": {"upsample_groups": 64, "num_filters": 4, "vector_quantization_hidden_dimension": 64},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": WINDOW, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64},
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Models constrain their sizes in many ways, so several recipes are tried in turn."""

    depth: int | None = 2  # None keeps the number of layers.
    narrow: bool = True
    grouped_heads: bool = True
    keep_head_dim: bool = False
    small_images: bool = True
    switches: bool = True


RECIPES = [
    Recipe(),
    Recipe(grouped_heads=False),
    Recipe(keep_head_dim=True),
    Recipe(keep_head_dim=True, grouped_heads=False),
    Recipe(small_images=False, grouped_heads=False, switches=False),
    Recipe(depth=None, keep_head_dim=True, grouped_heads=False, small_images=False, switches=False),
    Recipe(narrow=False, small_images=False),
]


def shrink(default, recipe, special_tokens=None):
    """A configuration of the same class as `default`."""
    special_tokens = {} if special_tokens is None else special_tokens
    arguments = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name, field.default)
        if not field.init or value is dataclasses.MISSING:
            continue
        if isinstance(value, PreTrainedConfig):
            arguments[name] = shrink(value, recipe, special_tokens)
        elif _IS_TOKEN.fullmatch(name):
            is_unset_padding = name == "pad_token_id" and value is None
            arguments[name] = 0 if is_unset_padding else _special_token(value, special_tokens)
        elif recipe.switches and name in _SWITCHES:
            arguments[name] = _SWITCHES[name]
        elif recipe.switches and name == "sliding_window" and "use_sliding_window" in vars(default):
            arguments[name] = WINDOW
        elif type(value) is int:
            if field.default is not None or not name.endswith(("qk_head_dim", "d_ssm")):
                arguments[name] = _smaller(default, name, value, recipe)
        elif isinstance(value, dict) and name == "rope_parameters":
            arguments[name] = _rotation(default, value, recipe)
        elif field.default is not None and not isinstance(value, list | tuple):
            arguments[name] = copy.deepcopy(value)
        elif name in ("depths", "hidden_sizes", "out_features", "out_indices"):
            arguments[name] = [min(count, 2) for count in value] if name == "depths" else value
    if recipe.depth is not None:
        arguments |= _one_layer_of_each_kind(default, arguments)
    if "out_features" in arguments and "depths" not in arguments and recipe.depth is not None:
        del arguments["out_features"]
    return type(default)(**arguments | _BY_MODEL_TYPE.get(default.model_type, {}))


def _smaller(default, name, value, recipe):
    if _DEPTH.fullmatch(name) and name != "max_window_layers":
        if "shared" in name or "dense" in name:
            return value if recipe.depth is None else min(value, int("dense" in name))
        return min(value, recipe.depth or value)
    if name == "image_size" and recipe.small_images:
        patch_size = vars(default).get("patch_size")
        return min(value, 4 * patch_size) if type(patch_size) is int else value
    if name == "mm_tokens_per_image":
        return 4
    limit = next((size for names, size in _LIMITS.items() if re.fullmatch(names, name)), value)
    if not recipe.narrow and not re.search("vocab|window|topk", name):
        return value
    if recipe.keep_head_dim and re.search("head_dim|rotary_dim", name):
        return value
    if not recipe.grouped_heads and re.search("(key_value|kv)_heads", name):
        return 4
    return min(value, limit)


def _special_token(value, renamed):
    if isinstance(value, list | tuple):
        return [_special_token(token, renamed) for token in value]
    if type(value) is not int or value < 3:
        return value
    return renamed.setdefault(value, FIRST_SPECIAL_TOKEN + len(renamed))


def _rotation(default, parameters, recipe):
    """Multimodal rotations divide a head's channels among three axes."""
    parameters = copy.deepcopy(parameters)
    is_multimodal = "mrope_section" in parameters or re.search(
        r"vl|omni|glm4v|glm_ocr|glm_image|qwen3_5|cosmos", default.model_type
    )
    if is_multimodal and "rope_theta" in parameters and not recipe.keep_head_dim:
        num_pairs = int(8 * parameters.get("partial_rotary_factor", 1))
        side = num_pairs // 3
        parameters["mrope_section"] = [num_pairs - 2 * side, side, side]
        if "ernie" in default.model_type:
            parameters["mrope_section"].reverse()
    return parameters


def _one_layer_of_each_kind(default, arguments):
    depth = vars(default).get("num_hidden_layers")
    lists = {
        field.name: value
        for field in dataclasses.fields(default)
        if _LAYER_LISTS.fullmatch(field.name)
        and isinstance(value := vars(default).get(field.name), list | tuple)
        and len(value) == depth
    }
    if not lists:
        return {}
    if arguments.get("use_sliding_window") and set(lists.get("layer_types", ())) == {
        "full_attention"
    }:
        lists["layer_types"] = ["sliding_attention", *lists["layer_types"][1:]]
    kinds = list(zip(*lists.values(), strict=True))
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) > 1 else kept * 2
    chosen = {name: [values[index] for index in kept] for name, values in lists.items()}
    return chosen | {"num_hidden_layers": len(kept)}
