"""Models that Transformers loads with its own SDPA give the same outputs under `accelerate()`."""

import pytest
import torch
import transformers
from dropin_support import fallbacks, served

from splitfuse.torch import accelerate


def load(name, kind=transformers.AutoModel):
    return kind.from_pretrained(name, attn_implementation="sdpa", dtype=torch.float32)


def assert_same_with_and_without(run):
    expected = run()
    with accelerate():
        out = run()
    assert (out - expected).norm() < 2e-5 * expected.norm()


def test_bert_on_a_padded_batch():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    texts = ["A quick brown fox jumps over the lazy dog. " * count for count in (12, 1, 5, 9)]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    assert_same_with_and_without(lambda: model(**inputs).last_hidden_state)
    assert (served(), fallbacks()) == (6, {})


def test_vit():
    config = transformers.ViTConfig(num_hidden_layers=2, intermediate_size=64)
    model = transformers.AutoModel.from_config(config, attn_implementation="sdpa").eval()
    pixels = torch.randn(1, 3, 224, 224)
    assert_same_with_and_without(lambda: model(pixels).last_hidden_state)
    assert (served(), fallbacks()) == (2, {})


@pytest.mark.usefixtures("forced")
def test_whisper_encodes_and_decodes():
    model = load("openai/whisper-tiny", transformers.WhisperForConditionalGeneration)
    features, prompt = torch.randn(1, 80, 3000), torch.tensor([[50258, 50259, 50359, 50363]])

    def prefill_and_decode():
        first = model(features, decoder_input_ids=prompt, use_cache=True)
        second = model(
            encoder_outputs=(first.encoder_last_hidden_state,),
            decoder_input_ids=first.logits[:, -1:].argmax(-1),
            past_key_values=first.past_key_values,
        )
        return torch.cat([first.logits, second.logits], 1)

    assert_same_with_and_without(prefill_and_decode)
    assert (served(), fallbacks()) == (4 + 2 * 8, {})
