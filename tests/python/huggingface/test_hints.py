"""Where a model gives no mask, the hints that it has for other back ends count for nothing."""

import pytest
import torch
import transformers
from tiny_models import assert_same_logits, tokens

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.3}
TEXT = SIZES | {"vocab_size": 97, "num_key_value_heads": 2, "pad_token_id": 0}


def diffusion_gemma():
    """The canvas is longer than the window, and sees all of itself."""
    text = TEXT | {"head_dim": 16, "global_head_dim": 16, "sliding_window": 4}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    text |= {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 16}
    vision = SIZES | {"num_key_value_heads": 4, "head_dim": 8, "position_embedding_size": 16}
    config = transformers.DiffusionGemmaConfig(
        text_config=text, vision_config=transformers.Gemma4VisionConfig(**vision), canvas_length=8
    )
    inputs = {"input_ids": tokens(1, 11), "decoder_input_ids": tokens(1, 8, seed=1)}
    return transformers.DiffusionGemmaForBlockDiffusion, config, inputs


def phi4_vision():
    """Its layers call themselves causal."""
    config = transformers.Phi4MultimodalVisionConfig(**SIZES, image_size=16, patch_size=4)
    return (
        transformers.Phi4MultimodalVisionModel,
        config,
        {"pixel_values": torch.randn(1, 3, 16, 16)},
    )


def bidirectional_stablelm():
    """It does not hand `is_causal` on to its layers."""
    inputs = {"input_ids": tokens(1, 11), "is_causal": False}
    return transformers.StableLmForCausalLM, transformers.StableLmConfig(**TEXT), inputs


def bridge_tower():
    """One part asks for the mask, and layers of another part call themselves causal."""
    vision = {"hidden_size": 64, "num_hidden_layers": 2, "image_size": 16, "patch_size": 4}
    text = SIZES | {"vocab_size": 97}
    config = transformers.BridgeTowerConfig(
        text_config=text, vision_config=vision, hidden_size=32, num_hidden_layers=2
    )
    inputs = {"input_ids": tokens(1, 11), "pixel_values": torch.randn(1, 3, 16, 16)}
    return transformers.BridgeTowerModel, config, inputs


@pytest.mark.filterwarnings("ignore:splitfuse is not used by BridgeTowerVisionModel")
@pytest.mark.parametrize(
    "case", [diffusion_gemma, phi4_vision, bidirectional_stablelm, bridge_tower]
)
def test_all_keys_are_seen(case, plans):
    results = []
    for attention in ("splitfuse", "eager"):
        torch.manual_seed(0)
        model_class, config, inputs = case()
        config._attn_implementation = attention
        results.append(model_class(config).eval()(**inputs)[0])
    assert plans
    assert_same_logits(*results)
