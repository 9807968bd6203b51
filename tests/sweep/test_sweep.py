"""A seeded sample of the sweep, and proof that the sweep notices each kind of fault."""

import os

import pytest
import sweep
import transformers
from verdicts import Outcome, judge

from splitfuse.transformers import attention, cache_layers, mask_functions, selection, support

# Each of these once differed from eager attention, or takes a path of its own.
_ALWAYS = (
    "^((DeepseekV32|Doge|Dory|GptOss|Llama4|MiniMaxM3VL|StableLm)ForCausalLM"
    "|(Gemma3|T5|Whisper)ForConditionalGeneration|DiffusionGemmaForBlockDiffusion"
    "|Phi4MultimodalVisionModel)$"
)


def test_a_seeded_sample():
    assert sweep.main(["--sample", "60"]) == 0


def test_the_models_that_are_most_likely_to_differ():
    names = sweep.class_names(_ALWAYS)
    outcomes = {verdict.outcome for verdict in sweep.sweep(names, verbose=False).values()}
    assert len(names) >= 11  # Older releases have no Dory.
    assert outcomes <= {Outcome.MATCH, Outcome.REFUSED}


def outcome_of(name, check):
    return judge(getattr(transformers, name)).checks[check][0]


def test_a_lost_window_is_noticed(monkeypatch):
    monkeypatch.setattr(mask_functions, "as_window", lambda function, size: (True, None))
    assert outcome_of("MistralModel", "forward") is Outcome.MISMATCH
    assert sweep.main(["--only", "^MistralModel$"]) == 1


@pytest.mark.parametrize(
    ("name", "option"), [("Gemma2Model", "softcap"), ("GptOssModel", "sink_logits")]
)
def test_a_dropped_keyword_is_noticed(name, option, monkeypatch):
    read = attention.read_keywords

    def forgetful(module, kwargs):
        keywords = read(module, kwargs)
        return keywords._replace(run=keywords.run | {option: None})

    monkeypatch.setattr(attention, "read_keywords", forgetful)
    assert outcome_of(name, "forward") is Outcome.MISMATCH


def test_a_wrong_choice_of_keys_is_noticed(monkeypatch):
    join = selection.Choice.joined_with

    def neighbours(choice, *arguments):
        return join(choice._replace(numbers=choice.numbers - 1), *arguments)

    monkeypatch.setattr(selection.Choice, "joined_with", neighbours)
    assert outcome_of("DeepseekV32Model", "forward") is Outcome.MISMATCH


def test_a_cache_that_ignores_beams_is_noticed(monkeypatch):
    monkeypatch.setattr(cache_layers.PagedLayer, "reorder_cache", lambda layer, beams: None)
    assert outcome_of("LlamaForCausalLM", "beams_paged") is Outcome.MISMATCH


def test_going_unused_in_silence_is_noticed(monkeypatch):
    assert outcome_of("MPNetModel", "use") is Outcome.UNUSED
    monkeypatch.setattr(support, "warn_if_unused", lambda model: None)
    assert outcome_of("MPNetModel", "use") is Outcome.MISMATCH


@pytest.mark.parametrize("fault", [lambda *_: {}["splitfuse"], lambda *_: os._exit(1)])
def test_an_obscure_error_or_a_crash_is_noticed(fault, monkeypatch):
    monkeypatch.setattr(attention, "read_keywords", fault)
    verdicts = sweep.judge_apart(["BertModel", "MPNetModel"])
    assert [verdict.outcome for verdict in verdicts] == [Outcome.OBSCURE, Outcome.UNUSED]
