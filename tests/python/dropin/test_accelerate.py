"""Whose SDPA calls `accelerate()` takes, and when."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from dropin_support import fallbacks, served
from torch.nn.functional import scaled_dot_product_attention as imported_earlier

import splitfuse as sf
from splitfuse.torch import accelerate, scaled_dot_product_attention

pytestmark = pytest.mark.usefixtures("forced")


class Layer(torch.nn.Module):
    def forward(self, x, mask=None):
        heads = x.view(*x.shape[:2], 2, -1).transpose(1, 2)
        out = imported_earlier(heads, heads, value=heads, attn_mask=mask, scale=0.1)
        return out.transpose(1, 2).view(x.shape)


@pytest.fixture
def x():
    return torch.randn(2, 9, 32)


def test_it_serves_calls_only_within_its_scope_and_thread(x):
    expected = Layer()(x)
    with pytest.raises(KeyError), accelerate():
        torch.testing.assert_close(Layer()(x), expected)
        with ThreadPoolExecutor() as pool:
            pool.submit(Layer(), x).result()
        raise KeyError
    Layer()(x)
    assert (served(), fallbacks()) == (1, {})


def test_it_decorates_a_function(x):
    layer = accelerate()(Layer().forward)
    torch.testing.assert_close(layer(x), layer(x))
    Layer()(x)
    assert served() == 2


def test_a_call_counts_once_however_it_is_nested(x):
    with accelerate(), accelerate():
        for function in (imported_earlier, scaled_dot_product_attention):
            function(x, x, x)
            function(x, x, x, dropout_p=0.1)
    assert (served(), fallbacks()) == (2, {"dropout": 2})


@pytest.mark.parametrize("batch_first", [False, True])
def test_pytorchs_own_layers(x, batch_first):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 16, batch_first=batch_first).eval()
    padding = torch.arange(9) >= torch.tensor([[9], [4]])
    x = x if batch_first else x.transpose(0, 1)
    expected = layer(x, src_key_padding_mask=padding)
    with accelerate():
        torch.testing.assert_close(layer(x, src_key_padding_mask=padding), expected)
    assert (served(), fallbacks()) == (1, {})


def test_training_is_as_without_it(x):
    layer, gradients = torch.nn.TransformerEncoderLayer(32, 2, 16), []
    for context in (accelerate(), torch.enable_grad()):
        torch.manual_seed(0)
        with torch.enable_grad(), context:
            gradients.append(torch.autograd.grad(layer(x).square().sum(), layer.parameters()))
    torch.testing.assert_close(*gradients, atol=0, rtol=0)
    assert (served(), sum(fallbacks().values())) == (0, 1)


def test_a_compiled_model_stays_one_graph(x, monkeypatch):
    compiled = torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = [(x, None), (torch.randn(3, 5, 32), torch.rand(5, 5) < 0.8)]
    for arguments in inputs:
        expected = Layer()(*arguments)
        with accelerate():
            torch.testing.assert_close(compiled(*arguments), expected)
    assert (served(), fallbacks()) == (2, {})

    monkeypatch.delenv("SPLITFUSE_SDPA")
    sf.reset_stats()
    with accelerate():
        out = compiled(x, None)
        with torch.enable_grad():
            compiled(x.requires_grad_(), None).sum().backward()
    torch.testing.assert_close(out, Layer()(x))
    assert x.grad.any()
    assert (served(), fallbacks()) == (0, {"a call too small to gain": 1})


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_no_splitfuse_but_can_use_it(x, strict):
    with accelerate():
        program = torch.export.export(Layer(), (x,), strict=strict)
    assert "splitfuse" not in program.graph_module.code
    module, expected = program.module(), Layer()(x)
    sf.reset_stats()
    with accelerate():
        torch.testing.assert_close(module(x), expected)
    assert served() == 1
