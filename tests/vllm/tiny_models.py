"""Random models, saved for vLLM, each with a reference that shares no code with it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from oracle import attend

VOCABULARY = 256
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW_THEN_FULL = ["sliding_attention", "full_attention"]


@dataclass
class Model:
    path: str
    # From token ids [tokens] to logits, or an encoder's states, [tokens, width].
    reference: Callable[[torch.Tensor], torch.Tensor]


def randomised(config, auto=transformers.AutoModelForCausalLM, noise=0.0, attention="eager"):
    """Weights are large, so that attention is far from uniform and one wrong key shows."""
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation=attention).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=1.3 * weight.shape[-1] ** -0.5)
        elif "sinks" in name:
            weight.normal_(mean=2.0)
    for weight in model.parameters():
        weight.mul_(1 + noise * torch.randn_like(weight))
    return model


def from_transformers(folder, config, *arguments, **options):
    model = randomised(config, *arguments, **options)
    model.save_pretrained(folder)
    return Model(str(folder), lambda ids, **inputs: model(ids[None], **inputs)[0][0])


def with_rounded_cache(model, round_rows):
    """Its reference keeps `round_rows(k, v)`, of [1, kv_heads, tokens, dim] tensors."""

    class Cache(transformers.DynamicCache):
        def update(self, k, v, *args, **kwargs):
            return super().update(*round_rows(k, v), *args, **kwargs)

    return Model(model.path, lambda ids: model.reference(ids, past_key_values=Cache()))


def llama(folder, noise=0.0, **changes):
    return from_transformers(folder, transformers.LlamaConfig(**COMMON | changes), noise=noise)


def qwen2(folder, key_bias, kv_heads=2, sharpness=1.0, **changes):
    """As in the real ones, the keys have a large bias in the pair of channels that turns least."""
    rope = {"rope_type": "default", "rope_theta": 1e6}
    options = {"hidden_size": 128, "num_key_value_heads": kv_heads, "rope_parameters": rope}
    model = randomised(transformers.Qwen2Config(**COMMON | options | changes))
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.mul_(sharpness)
        bias = layer.self_attn.k_proj.bias.view(kv_heads, 32).normal_()
        bias[:, 15::16] = key_bias * torch.tensor([[1.0, -0.5], [-0.7, 1.0]])[:kv_heads]
    model.save_pretrained(folder)
    return Model(str(folder), lambda ids: model(ids[None])[0][0])


def granite(folder, **changes):
    """Sink logits, and a window on every other layer."""
    options = {"sliding_window": 40, "layer_types": WINDOW_THEN_FULL, "attention_multiplier": 0.2}
    return from_transformers(folder, transformers.GraniteSWAConfig(**COMMON | options | changes))


def gemma2(folder):
    """A soft cap, and a window on every other layer."""
    options = {"sliding_window": 40, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 16}
    config = transformers.Gemma2Config(**COMMON | options | {"tie_word_embeddings": True})
    return from_transformers(folder, config)


def gemma4_config(**changes):
    """The last two layers read the caches of the first two, whose head sizes differ."""
    options = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": 2 * WINDOW_THEN_FULL,
        "sliding_window": 40,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 16,
        "tie_word_embeddings": True,
    }
    return transformers.Gemma4TextConfig(**COMMON | options | changes)


def gemma4(folder):
    return from_transformers(folder, gemma4_config())


def gemma4_drafter(folder):
    """Has no keys or values of its own: every layer reads the target model's."""
    text = gemma4_config(
        num_hidden_layers=2,
        layer_types=WINDOW_THEN_FULL,
        vocab_size_per_layer_input=0,
        hidden_size_per_layer_input=0,
    )
    config = transformers.Gemma4AssistantConfig(
        text_config=text, backbone_hidden_size=COMMON["hidden_size"]
    )
    return from_transformers(folder, config)


def falcon(folder):
    """ALiBi, with one KV head."""
    shape = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.FalconConfig(vocab_size=VOCABULARY, alibi=True, bias=False, **shape)
    return from_transformers(folder, config, attention="sdpa")  # Its eager one adds ALiBi twice.


def bloom(folder):
    """ALiBi."""
    config = transformers.BloomConfig(vocab_size=VOCABULARY, hidden_size=128, n_layer=2, n_head=4)
    return from_transformers(folder, config)


def llama4(folder):
    """Attention within chunks, which vLLM turns into several requests."""
    options = {
        "attention_chunk_size": 64,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "interleave_moe_layer_step": 4,
        "intermediate_size_mlp": 64,
    }
    return from_transformers(folder, transformers.Llama4TextConfig(**COMMON | options))


def lfm2(folder):
    """A convolution layer, whose state shares the blocks with attention."""
    options = {"layer_types": ["conv", "full_attention"], "hidden_size": 128}
    in_vllms_words = {"conv_dim": 128, "block_dim": 128, "tie_word_embeddings": True}
    return from_transformers(folder, transformers.Lfm2Config(**COMMON | options | in_vllms_words))


def mimo(folder):
    """Keys of 192 and values of 128 channels, a window and sink logits."""
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "partial_rotary_factor": 0.334}
    options = {
        "head_dim": 192,
        "v_head_dim": 128,
        "sliding_window": 40,
        "layer_types": WINDOW_THEN_FULL,
        "mlp_layer_types": ["dense", "dense"],
        "rope_parameters": dict.fromkeys(WINDOW_THEN_FULL, rope),
    }
    in_vllms_words = {
        "hybrid_layer_pattern": [1, 0],
        "sliding_window_size": 40,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "swa_rope_theta": 10_000.0,
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.334,
        "add_swa_attention_sink_bias": True,
        "layernorm_epsilon": 1e-5,
    }
    config = transformers.MiMoV2FlashConfig(**COMMON | options)
    config.update(in_vllms_words)
    return from_transformers(folder, config)


def deepseek_v3(folder, **changes):
    """Latent attention. Requests with more than 64 new tokens take the expanded route."""
    shape = {key: COMMON[key] for key in COMMON if key != "head_dim"}
    options = {
        "num_key_value_heads": 4,
        "q_lora_rank": 48,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 40,
        "qk_rope_head_dim": 16,
        "v_head_dim": 24,
        "first_k_dense_replace": 2,  # No experts.
    }
    return from_transformers(folder, transformers.DeepseekV3Config(**shape | options | changes))


def deepseek_v3_with_drafts(folder):
    """Has one layer, and a draft layer (MTP) that is its copy and reads only the embeddings."""
    model = deepseek_v3(folder, num_hidden_layers=1, num_nextn_predict_layers=1)
    weights = load_file(Path(folder) / "model.safetensors")
    embeddings, width = weights["model.embed_tokens.weight"], COMMON["hidden_size"]
    draft = {
        "embed_tokens.weight": embeddings,
        "enorm.weight": torch.full((width,), embeddings.std()),
        "hnorm.weight": torch.ones(width),
        "eh_proj.weight": torch.eye(width, 2 * width),
        "shared_head.norm.weight": weights["model.norm.weight"],
        "shared_head.head.weight": weights["lm_head.weight"],
    }
    draft |= {name.split(".0.")[1]: x for name, x in weights.items() if ".0." in name}
    weights |= {f"model.layers.1.{name}": x.clone() for name, x in draft.items()}
    save_file(weights, Path(folder) / "model.safetensors")
    return model


def modernbert(folder):
    """An encoder, with a two-sided window on every other layer."""
    shape = {key: COMMON[key] for key in COMMON if key not in ("num_key_value_heads", "head_dim")}
    config = transformers.ModernBertConfig(
        **shape,
        layer_types=WINDOW_THEN_FULL[::-1],
        local_attention=20,
        cls_token_id=1,
        sep_token_id=2,
    )
    # vLLM wants a tokenizer for a pooling model, even if it is given token ids.
    words = WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    return from_transformers(folder, config, transformers.AutoModel)


def openpangu(folder):
    """Sink rows, heads of 192 and 128, and a window. Transformers has no such model."""
    heads, kv_heads, hidden, num_sinks, windows = 4, 2, 64, 20, [41, None]
    transformers.LlamaConfig(
        **COMMON | {"head_dim": 192},
        architectures=["PanguEmbeddedForCausalLM"],
        dtype="float32",
        qk_rope_dim=64,
        qk_nope_dim=128,
        v_channels=128,
        param_sink_number=num_sinks,
        param_sink_with_value=True,
        interleaved_sliding_window=windows,
    ).save_pretrained(folder)

    torch.manual_seed(0)
    widths = [heads * 192, kv_heads * 192, kv_heads * 128]
    matrices = {
        "self_attn.qkv_proj": (sum(widths), hidden),
        "self_attn.o_proj": (hidden, heads * 128),
        "mlp.gate_proj": (hidden, hidden),
        "mlp.up_proj": (hidden, hidden),
        "mlp.down_proj": (hidden, hidden),
    }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    weights = {
        "model.embed_tokens.weight": torch.randn(VOCABULARY, hidden) / 8,
        "model.norm.weight": torch.ones(hidden),
        "lm_head.weight": torch.randn(VOCABULARY, hidden) / 8,
    }
    for index in range(len(windows)):
        layer = f"model.layers.{index}."
        for name, shape in matrices.items():
            weights[f"{layer}{name}.weight"] = torch.randn(shape) * 1.3 * shape[1] ** -0.5
        for name, size in (norms | {"self_attn.k_layernorm": 192}).items():
            weights[f"{layer}{name}.weight"] = 0.5 + torch.rand(size)
        weights[f"{layer}self_attn.param_sink_key"] = torch.randn(num_sinks, kv_heads, 192)
        weights[f"{layer}self_attn.param_sink_value"] = torch.randn(num_sinks, kv_heads, 128)
    save_file(weights, Path(folder) / "model.safetensors")

    def norm(x, name):
        return torch.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], eps=1e-6)

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def rotate(x):  # The first 64 channels, in adjacent pairs.
        angles = torch.outer(torch.arange(len(x)), 10_000 ** -torch.arange(0, 1, 1 / 32))
        pairs = torch.view_as_complex(x[..., :64].unflatten(-1, (32, 2)).contiguous())
        turned = torch.view_as_real(pairs * torch.exp(1j * angles)[:, None]).flatten(-2)
        return torch.cat([turned, x[..., 64:]], dim=-1)

    def reference(ids):
        x = weights["model.embed_tokens.weight"][ids]
        for index, window in enumerate(windows):
            layer = f"model.layers.{index}."
            own = f"{layer}self_attn."
            q, k, v = linear(norm(x, f"{layer}input_layernorm"), f"{own}qkv_proj").split(widths, -1)
            out, _ = attend(
                rotate(q.unflatten(-1, (heads, -1))),
                rotate(norm(k.unflatten(-1, (kv_heads, -1)), f"{own}k_layernorm")),
                v.unflatten(-1, (kv_heads, -1)),
                window=window,
                sink_keys=norm(weights[f"{own}param_sink_key"], f"{own}k_layernorm"),
                sink_values=weights[f"{own}param_sink_value"],
            )
            x = x + linear(torch.as_tensor(out).float().flatten(1), f"{own}o_proj")
            y = norm(x, f"{layer}post_attention_layernorm")
            gate = torch.nn.functional.silu(linear(y, f"{layer}mlp.gate_proj"))
            x = x + linear(gate * linear(y, f"{layer}mlp.up_proj"), f"{layer}mlp.down_proj")
        return linear(norm(x, "model.norm"), "lm_head")

    return Model(str(folder), reference)
