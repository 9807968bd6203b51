"""Tiny random models give the logits of eager attention, with every cache and any padding."""

import pytest
import torch
import transformers
from tiny_models import (
    FAMILIES,
    assert_same_logits,
    generate,
    mask_from,
    tiny,
    tokens,
    using,
    with_cache,
)
from transformers import DynamicCache, StaticCache

from splitfuse.transformers import PagedCache

CACHES = {
    "dynamic": lambda config: DynamicCache(config=config),
    "static": lambda config: StaticCache(config, max_cache_len=40),
    "paged": lambda config: PagedCache(config, page_size=4, max_rollback=0),
}
PADDINGS = {
    "none": mask_from("x" * 24, "x" * 24),
    "ends": mask_from("." * 11 + "x" * 13, "x" * 21 + "..."),
    "gaps": mask_from("..xxxx..xxxxx.xxxxxxxxxx", "x" * 24),
}


def logits_in_steps(model, ids, mask, cache):
    """A prefill, decodes, a chunk longer than the window, and decodes again."""
    ends = [4, 5, 6, 7, 9, 21, 22, 23, 24]
    steps = [
        model(ids[:, start:end], attention_mask=mask[:, :end], **with_cache(cache)).logits
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    return torch.cat(steps, dim=1)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_eager(family, cache, padding):
    model, ids, mask = tiny(family), tokens(2, 24), PADDINGS[padding]
    eager = logits_in_steps(using(model, "eager"), ids, mask, DynamicCache(config=model.config))
    ours = logits_in_steps(using(model, "splitfuse"), ids, mask, CACHES[cache](model.config))
    assert_same_logits(ours[mask == 1], eager[mask == 1])


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(("family", "layer_kinds"), [("Llama", 1), ("Mistral", 1), ("GptOss", 2)])
def test_generate_plans_once_a_step_and_builds_no_mask(family, layer_kinds, cache, plans, request):
    model, ids, mask = tiny(family), tokens(2, 9), mask_from("...xxxxxx", "xxxxxxxxx")
    eager = generate(model, "eager", ids, attention_mask=mask)
    request.getfixturevalue("no_dense_tensors")
    ours = generate(model, "splitfuse", ids, CACHES[cache](model.config), attention_mask=mask)
    assert torch.equal(ours, eager)
    assert len(plans) == 10 * layer_kinds


def test_encoder_with_a_two_sided_window():
    config = transformers.ModernBertConfig(
        vocab_size=97,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        local_attention=6,
        initializer_range=0.3,
        **dict.fromkeys(f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep")),
    )
    model = transformers.ModernBertModel(config).eval()
    for mask in PADDINGS.values():
        ours, eager = (
            using(model, name)(tokens(2, 24), attention_mask=mask).last_hidden_state[mask == 1]
            for name in ("splitfuse", "eager")
        )
        assert_same_logits(ours, eager)


@pytest.mark.parametrize("padding", PADDINGS)
def test_cross_attention_and_position_bias(padding):
    mask = PADDINGS[padding]

    def logits(attention):
        torch.manual_seed(0)
        config = transformers.T5Config(
            vocab_size=97, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4
        )
        model = transformers.AutoModelForSeq2SeqLM.from_config(
            config, attn_implementation=attention
        )
        return model.eval()(tokens(2, 24), mask, decoder_input_ids=tokens(2, 5)).logits

    assert_same_logits(logits("splitfuse"), logits("eager"))


@pytest.mark.filterwarnings("ignore:splitfuse is not used")
def test_a_model_with_attention_of_its_own_gets_the_eager_mask():
    mask = PADDINGS["ends"]

    def logits(attention):
        torch.manual_seed(0)
        config = transformers.BloomConfig(vocab_size=97, hidden_size=32, initializer_range=0.3)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        return model.eval()(tokens(2, 24), attention_mask=mask).logits

    assert torch.equal(logits("splitfuse"), logits("eager"))
