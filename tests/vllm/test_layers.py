"""One of vLLM's attention layers against the float64 oracle, in steps that engines rarely make."""

import pytest
import torch
from engines import configured
from layers import CONNECTOR, LENGTHS, Layer

from oracle import assert_close


@pytest.mark.parametrize("causal", [False, [False, True, True]])
def test_a_window_opens_to_the_right_for_requests_that_are_not_causal(llama, causal):
    with configured(llama) as config:
        layer = Layer(config, per_layer_sliding_window=9)
        out = layer.run(layer.build(causal=causal and torch.tensor(causal)))
    assert_close(out, layer.expected(causal or [False] * 3, window=(8, 8)))


def test_steps_may_be_built_ahead_and_may_have_padding(llama):
    with configured(llama) as config:
        layer = Layer(config)
        whole, first_request = layer.build(), layer.build(num_reqs=1)
        outs = [layer.run(step) for step in (whole, first_request, whole)]
    assert_close(outs[0], layer.expected())
    assert torch.equal(outs[1][: LENGTHS[0]], outs[0][: LENGTHS[0]])
    assert not outs[1][LENGTHS[0] :].any()
    assert torch.equal(outs[2], outs[0])


def test_reference_windows_that_a_model_did_not_declare_are_refused(llama):
    with configured(llama) as config, pytest.raises(ValueError, match="reference sliding windows"):
        Layer(config).build(rswa_prefix_lens=torch.ones(3))


@pytest.mark.stock_kernels
def test_a_layer_under_a_connector_is_served_by_the_stock_backend(llama):
    with configured(llama, kv_transfer_config=CONNECTOR) as config:
        layer = Layer(config, stale_byte=0, per_layer_sliding_window=9)
        step = layer.build()
        out = layer.run(step)
    assert step.scheduler_metadata is not None
    torch.testing.assert_close(out, layer.expected(window=9).float(), atol=1e-3, rtol=0)


def test_narrow_values_under_a_connector_are_refused(llama):
    refused = pytest.raises(ValueError, match="unequal key and value sizes together with")
    with configured(llama, kv_transfer_config=CONNECTOR) as config, refused:
        Layer(config, value_dim=32)
