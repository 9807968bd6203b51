"""A model that cannot use splitfuse says so."""

import warnings

import pytest
import torch
import transformers

SIZES = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def build(config, attention="splitfuse"):
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


@pytest.mark.parametrize(
    ("config", "layer"),
    [
        (transformers.GPTNeoConfig(**SIZES, attention_types=[[["global"], 1]]), "GPTNeo"),
        (transformers.GitConfig(**SIZES, vision_config=VISION), "Git"),
    ],
)
def test_a_model_that_picks_its_layers_by_name_is_refused(config, layer):
    with pytest.raises(ValueError, match=f"{layer}SelfAttention cannot use splitfuse: it has"):
        build(config)
    assert build(config, "eager").config._attn_implementation == "eager"


@pytest.mark.parametrize("family", ["MPNet", "Bloom", "Mamba"])
def test_a_model_that_never_calls_us_warns_once(family):
    config = getattr(transformers, f"{family}Config")(**SIZES)
    auto = (
        transformers.AutoModelForMaskedLM
        if family == "MPNet"
        else transformers.AutoModelForCausalLM
    )
    with pytest.warns(UserWarning, match=f"splitfuse is not used by {family}For") as caught:
        auto.from_config(config, attn_implementation="splitfuse")
    assert sum("splitfuse" in str(warning.message) for warning in caught) == 1


def test_a_part_that_never_calls_us_is_named():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.BloomConfig(**SIZES),
    )
    with pytest.warns(UserWarning, match="splitfuse is not used by BloomModel:"):
        build(config)


def test_switching_warns_too():
    model = build(transformers.MambaConfig(**SIZES), "eager")
    with pytest.warns(UserWarning, match="splitfuse is not used by MambaModel"):
        model.set_attn_implementation("splitfuse")


@pytest.mark.parametrize(("family", "attention"), [("Llama", "splitfuse"), ("MPNet", "eager")])
def test_otherwise_nothing_is_said(family, attention):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*splitfuse")
        model = build(getattr(transformers, f"{family}Config")(**SIZES), attention)
    assert model.config._attn_implementation == attention


def test_a_model_that_needs_a_bool_mask_is_refused():
    config = transformers.NemotronAsrStreamingEncoderConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    with pytest.raises(ValueError, match="takes the additive attention mask for a bool one"):
        build(config).eval()(torch.randn(1, 64, config.num_mel_bins))
