"""The ways in which a model is run, once with eager attention and once with splitfuse."""

from collections.abc import Mapping

import torch
from random_models import BATCH, LENGTH, parameters_of, tokens, with_images
from transformers import (
    ContinuousBatchingConfig,
    DynamicCache,
    EncoderDecoderCache,
    GenerationConfig,
)

from splitfuse.transformers import PagedCache
from splitfuse.transformers.cache import CACHE_KEYWORD

NEW_TOKENS = 6
_GREEDY = {
    "max_new_tokens": NEW_TOKENS,
    "min_new_tokens": NEW_TOKENS,
    "do_sample": False,
    "num_beams": 1,
    "return_dict_in_generate": True,
    "output_logits": True,
    "use_cache": True,
    "cache_implementation": None,
    "pad_token_id": 0,
}


class NotApplicable(Exception):
    """The model does not take what the check needs."""


def _require(condition):
    if not condition:
        raise NotApplicable


def _is_ours(model):
    return model.config._attn_implementation == "splitfuse"


def _has_prompt(inputs):
    return "input_ids" in inputs and inputs["input_ids"].ndim == 2


def _tensors(output):
    """All that a call returns, apart from caches and attention weights."""
    if torch.is_tensor(output):
        return [output]
    if isinstance(output, Mapping):
        output = [value for name, value in output.items() if "attentions" not in str(name)]
    if isinstance(output, list | tuple):
        return [tensor for part in output for tensor in _tensors(part)]
    return []


def forward(model, inputs):
    return _tensors(model(**inputs))


def padded(model, inputs):
    """What a model returns for the padding itself means nothing.

    Left padding may see no key at all, so there we also leave out what may be pooled from it.
    """
    _require(_has_prompt(inputs) and "attention_mask" in parameters_of(model))
    pad = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    results = []
    sides = {"left": slice(0, 5), "right": slice(-3, None)}
    if model.config.is_encoder_decoder and "decoder_input_ids" not in inputs:
        del sides["left"]  # The decoder gets the prompt shifted, so its padding lies elsewhere.
    for side, columns in sides.items():
        mask = torch.ones(BATCH, LENGTH, dtype=torch.long)
        mask[0, columns] = 0
        ids = inputs["input_ids"].where(mask == 1, pad)
        for part in _tensors(model(**inputs | {"input_ids": ids}, attention_mask=mask)):
            if part.shape[:2] == mask.shape:
                results.append(part[mask == 1])
            elif side == "right":
                results.append(part)
    return results


def packed(model, inputs):
    """Several sequences in each row, told apart by their positions."""
    _require(_has_prompt(inputs) and "position_ids" in parameters_of(model))
    positions = torch.tensor([[*range(8), *range(6)], [*range(2), *range(11), 0]])
    no_cache = {"use_cache": False} if model.can_generate() else {}
    return _tensors(model(**inputs, position_ids=positions, **no_cache))


def bidirectional(model, inputs):
    _require(_has_prompt(inputs) and model.can_generate() and not model.config.is_encoder_decoder)
    return _tensors(model(**inputs, is_causal=False))


def images(model, inputs):
    _require(_has_prompt(inputs) and hasattr(model, "get_image_features"))
    return _tensors(model(**with_images(model)))


def _generate(model, inputs, **options):
    _require(model.can_generate())
    inputs = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    if _has_prompt(inputs):
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][0, :3] = 0
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        options["decoder_start_token_id"] = 1
    return _tensors(model.generate(**inputs, **_GREEDY | options))


def _given_cache(model):
    """Ours for splitfuse, and for eager attention the one that ours replaces."""

    def make():
        if _is_ours(model):
            return PagedCache(model.config, page_size=4, max_rollback=0)
        return DynamicCache(config=model.config)

    _require(model.can_generate())
    both = model.config.is_encoder_decoder
    return {CACHE_KEYWORD: EncoderDecoderCache(make(), make()) if both else make()}


def generate(model, inputs):
    return _generate(model, inputs)


def generate_paged(model, inputs):
    return _generate(model, inputs, **_given_cache(model))


def beams_paged(model, inputs):
    return _generate(model, inputs, num_beams=2, **_given_cache(model))


def generate_static(model, inputs):
    return _generate(model, inputs, cache_implementation="static")


def generate_batch(model, inputs):
    """Continuous batching. Eager attention answers the same prompts one by one."""
    _require(type(model).__name__.endswith("ForCausalLM") and _has_prompt(inputs))
    prompts = [tokens(length).tolist() for length in (21, 5, 13)]
    if not _is_ours(model):
        options = _GREEDY | {"min_new_tokens": 0, "eos_token_id": -1}
        alone = (model.generate(torch.tensor([prompt]), **options) for prompt in prompts)
        return [output.sequences[0, -NEW_TOKENS:] for output in alone]
    try:
        return _batched(model, prompts)
    except Exception as error:
        if "splitfuse" not in str(error):
            _require(_is_batched_by_eager(model, prompts))
        raise


def _batched(model, prompts):
    results = model.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(page_size=4, num_blocks=128, max_batch_tokens=16),
        progress_bar=False,
    ).values()
    for result in results:
        if result.error is not None:
            raise RuntimeError(result.error)
    answers = {tuple(result.prompt_ids): result.generated_tokens for result in results}
    return [torch.tensor(answers[tuple(prompt)]) for prompt in prompts]


def _is_batched_by_eager(model, prompts):
    model.config._attn_implementation = "eager"
    try:
        _batched(model, prompts)
    except Exception:
        return False
    finally:
        model.config._attn_implementation = "splitfuse"
    return True


CHECKS = [
    forward,
    padded,
    packed,
    bidirectional,
    images,
    generate,
    generate_paged,
    beams_paged,
    generate_static,
    generate_batch,
]
