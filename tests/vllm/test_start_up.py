"""The start-up check, against a vLLM that is changed as a later release might change it."""

import dataclasses

import pytest
import torch
from engines import configured, engine, generate, take_runs
from layers import LENGTHS, Layer, make_layer
from vllm.multimodal.inputs import PlaceholderRange
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import backend
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl, CPUAttentionMetadataBuilder

import splitfuse as sf
from oracle import assert_close

METADATA = backend.CommonAttentionMetadata


def change_fields(monkeypatch, remove=None, add=None):
    fields = dict(METADATA.__dataclass_fields__)
    if add:
        fields[add] = dataclasses.fields(dataclasses.make_dataclass("New", [(add, int, None)]))[0]
        monkeypatch.setattr(METADATA, add, None, raising=False)
    fields.pop(remove, None)
    monkeypatch.setattr(METADATA, "__dataclass_fields__", fields)


def change_values(monkeypatch, change):
    construct = METADATA.__init__

    def changed(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        change(self)

    monkeypatch.setattr(METADATA, "__init__", changed)


def a_missing_field(monkeypatch):
    change_fields(monkeypatch, remove="mm_req_doc_ranges")
    return "has no mm_req_doc_ranges"


def lengths_without_the_new_tokens(monkeypatch):
    def change(common):
        common.seq_lens = common.seq_lens - common.query_start_loc.diff()

    change_values(monkeypatch, change)
    return "seq_lens or query_start_loc has a new meaning"


def a_table_in_reverse(monkeypatch):
    def change(common):
        common.block_table_tensor = common.block_table_tensor.flip(1)

    change_values(monkeypatch, change)
    return "slot_mapping does not follow"


def a_causal_flag_that_means_the_opposite(monkeypatch):
    change_values(monkeypatch, lambda common: setattr(common, "causal", not common.causal))
    return "wrong answer for causal attention"


def spans_that_end_after_their_last_token(monkeypatch):
    def ranges(self):
        return [(self.offset, self.offset + self.length)]

    monkeypatch.setattr(PlaceholderRange, "extract_embeds_range", ranges)
    return "wrong answer for an image"


def a_window_that_leaves_out_the_query(monkeypatch):
    construct = CPUAttentionBackendImpl.__init__

    def changed(self, *args):
        construct(self, *args)
        self.sliding_window -= self.sliding_window > 0

    monkeypatch.setattr(CPUAttentionBackendImpl, "__init__", changed)
    return "wrong answer for a sliding window"


def a_new_field_that_the_stock_backend_reads(monkeypatch):
    def build(self, common_prefix_len, common, fast_build=False):
        return common.visible_blocks

    change_fields(monkeypatch, add="visible_blocks")
    monkeypatch.setattr(CPUAttentionMetadataBuilder, "build", build)
    return "reads the new metadata field visible_blocks"


def a_missing_class(monkeypatch):
    monkeypatch.delattr(backend, "CommonAttentionMetadata")
    return "AttributeError"


@pytest.mark.parametrize("mode", ["1", "force"])
@pytest.mark.parametrize(
    "change",
    [
        a_missing_field,
        lengths_without_the_new_tokens,
        a_table_in_reverse,
        a_causal_flag_that_means_the_opposite,
        spans_that_end_after_their_last_token,
        a_window_that_leaves_out_the_query,
        a_new_field_that_the_stock_backend_reads,
        a_missing_class,
    ],
)
def test_a_changed_release_is_handed_back(change, mode, llama, takes_over, monkeypatch, log):
    monkeypatch.setenv("SPLITFUSE_VLLM", mode)
    with configured(llama) as config:
        cause = change(monkeypatch)
        takes_over()
        layers = [make_layer(config), make_layer(config, 1, per_layer_sliding_window=9)]
    assert {type(layer.impl) for layer in layers} == {CPUAttentionBackendImpl}
    (line,) = log.messages
    assert "fails the start-up check" in line and cause in line and "\n" not in line


@pytest.mark.stock_kernels
def test_an_engine_that_is_handed_back_gives_right_tokens(llama, takes_over, monkeypatch, log):
    spans_that_end_after_their_last_token(monkeypatch)
    takes_over()
    with engine(llama, poison=False) as llm:
        generate(llm, llama)
        assert not take_runs(llm)
    assert len(log.messages) == 1


def test_what_the_stock_backend_lacks_is_not_handed_back(llama, takes_over, monkeypatch):
    a_missing_field(monkeypatch)
    assert not takes_over()
    refused = pytest.raises(ValueError, match="int8_per_token_head: .* fails the start-up check")
    with configured(llama, kv_cache_dtype="int8_per_token_head") as config, refused:
        make_layer(config)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_passes_and_leaves_no_trace(dtype, llama, takes_over):
    takes_over()
    with configured(llama, dtype=dtype) as config, set_default_torch_dtype(getattr(torch, dtype)):
        random_state = torch.get_rng_state()
        sf.reset_stats()
        assert not make_layer(config).impl.handed_back
    assert not sf.stats()
    assert list(config.compilation_config.static_forward_context) == ["layers.0.attn"]
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_new_field_that_no_cpu_backend_reads_is_named(llama, takes_over, monkeypatch, log):
    change_fields(monkeypatch, add="hint")
    assert takes_over()
    with configured(llama) as config:
        layer = Layer(config)
        assert "hint" not in log.text
        monkeypatch.setattr(METADATA, "hint", 1)
        assert_close(layer.run(layer.build()), layer.expected())
    assert log.text.count("ignores the new metadata field hint") == 1


def test_a_new_layer_option_is_refused(llama, monkeypatch):
    construct = CPUAttentionBackendImpl.__init__

    def changed(self, *args, temperature=None):
        construct(self, *args)

    monkeypatch.setattr(CPUAttentionBackendImpl, "__init__", changed)
    with configured(llama) as config:
        assert not make_layer(config, temperature=None).impl.handed_back
        with pytest.raises(ValueError, match="the layer option temperature"):
            make_layer(config, 1, temperature=0.5)


def test_a_runner_that_means_something_else_is_stopped_at_its_first_step(llama):
    with configured(llama) as config, pytest.raises(ValueError, match="slot_mapping does not"):
        Layer(config).build(seq_lens=torch.tensor(LENGTHS, dtype=torch.int32) + 1)
