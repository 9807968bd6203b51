"""Masks that are not plain patterns, and the keywords of the attention function."""

import pytest
import torch
from tiny_models import assert_same_logits, generate, tiny, tokens, using
from transformers import AttentionInterface, masking_utils

from oracle import assert_close, attend
from splitfuse.transformers import PagedCache

attention = AttentionInterface()["splitfuse"]
LOWEST = torch.finfo(torch.float32).min


def layer():
    return tiny("Llama").model.layers[0].self_attn


def qkv(q_len=9, kv_len=9):
    torch.manual_seed(0)
    return torch.randn(1, 4, q_len, 8), torch.randn(1, 2, kv_len, 8), torch.randn(1, 2, kv_len, 8)


def assert_attends_like(out, inputs, **options):
    expected, _ = attend(*(states[0].transpose(0, 1) for states in inputs), **options)
    assert_close(out[0], expected)


@pytest.mark.parametrize("kind", ["bool", "additive", "per head"])
def test_a_callers_4d_mask_replaces_causality(kind):
    model, ids = tiny("Llama"), tokens(2, 11)
    torch.manual_seed(0)
    seen = (torch.rand(2, 1, 11, 11) < 0.5) | torch.eye(11, dtype=torch.bool)
    additive = torch.where(seen, torch.randn(1, 4, 11, 11) if kind == "per head" else 0.0, LOWEST)
    eager = using(model, "eager")(ids, attention_mask=additive).logits
    ours = using(model, "splitfuse")(ids, attention_mask=seen if kind == "bool" else additive)
    assert_same_logits(ours.logits, eager)


@pytest.mark.parametrize("told_by", ["positions", "bounds", "both"])
@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_packed_sequences_do_not_see_each_other(family, told_by):
    model, ids = tiny(family), tokens(1, 13)
    eager = torch.cat([using(model, "eager")(part).logits for part in ids.split([4, 9], 1)], 1)
    bounds = torch.tensor([0, 4, 13], dtype=torch.int32)
    ours = using(model, "splitfuse")(
        ids,
        position_ids=torch.tensor([[*range(4), *range(9)]]),
        use_cache=told_by == "bounds",  # With a cache, Transformers does not look at positions.
        **({} if told_by == "positions" else {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}),
    )
    assert_same_logits(ours.logits, eager)


def step_mask(create, **options):
    config = using(tiny("Mistral"), "splitfuse").config
    return create(config, torch.empty(1, 9, 0), None, None, **options)


def test_an_overlay_on_a_window_is_not_taken_for_the_window():
    mask = step_mask(
        masking_utils.create_sliding_window_causal_mask,
        or_mask_function=lambda batch, head, query, key: key == 0,
    )
    seen = torch.ones(9, 9).tril().triu(-5).bool()
    seen[:, 0] = True
    assert_attends_like(attention(layer(), *qkv(), mask)[0], qkv(), mask=seen)


def test_a_model_may_change_the_mask_in_place():
    mask = step_mask(masking_utils.create_causal_mask)
    mask[..., 2] = LOWEST
    seen = torch.ones(9, 9, dtype=torch.bool)
    seen[:, 2] = False
    assert_attends_like(attention(layer(), *qkv(), mask)[0], qkv(), mask=seen)


@pytest.mark.parametrize(
    ("keywords", "meaning"),
    [
        ({}, {}),
        ({"is_causal": False}, {"causal": False}),
        ({"sliding_window": 3}, {"window": 3}),
        ({"sliding_window": 3, "is_causal": False}, {"window": (2, 2), "causal": False}),
        ({"scaling": 0.9, "softcap": 2.0}, {"scale": 0.9, "softcap": 2.0}),
        ({"s_aux": torch.arange(4.0)}, {"sink_logits": torch.arange(4.0)}),
        ({"position_bias": torch.eye(5, 9)[None, None]}, {"bias": torch.eye(5, 9)}),
        ({"dropout": 0.0, "output_attentions": False, "token_type_ids": tokens(1, 5)}, {}),
    ],
)
def test_keywords_without_a_mask(keywords, meaning):
    inputs = qkv(q_len=5)
    assert_attends_like(attention(layer(), *inputs, None, **keywords)[0], inputs, **meaning)


@pytest.mark.parametrize(
    "keywords", [{"dropout": 0.1}, {"output_attentions": True}, {"block_table": torch.zeros(1, 2)}]
)
def test_what_cannot_be_honoured_is_refused_by_name(keywords):
    with pytest.raises(ValueError, match=f"keyword {next(iter(keywords))} of LlamaAttention"):
        attention(layer(), *qkv(), None, **keywords)


class Gated(torch.nn.Module):
    """A layer whose eager attention, below, reads a keyword that we do not know."""


def eager_attention_forward(module, query, key, value, attention_mask, gate=None, **kwargs):
    raise NotImplementedError


@pytest.mark.parametrize("module", [Gated(), torch.nn.Identity()])
def test_an_unknown_keyword_is_refused_unless_eager_attention_ignores_it(module):
    with pytest.raises(ValueError, match="keyword gate"):
        attention(module, *qkv(), None, gate=torch.ones(4))


def test_training_is_refused():
    with torch.enable_grad(), pytest.raises((TypeError, ValueError), match="grad"):
        using(tiny("Llama"), "splitfuse")(tokens(1, 4))


def test_autocast():
    model, ids = tiny("Llama"), tokens(1, 12)
    exact = using(model, "eager")(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        eager, ours = (using(model, name)(ids).logits for name in ("eager", "splitfuse"))
    assert (ours - exact).norm() < 2 * (eager - exact).norm()


def test_a_compiled_model(monkeypatch):
    model, ids = tiny("Llama"), tokens(1, 5)
    eager = generate(model, "eager", ids, max_new_tokens=3)
    monkeypatch.setattr(model, "forward", torch.compile(model.forward, backend="eager"))
    ours = generate(model, "splitfuse", ids, PagedCache(model.config), max_new_tokens=3)
    assert torch.equal(ours, eager)
