"""The attention function: finds where a layer's keys lie, and runs the step's plan on them."""

from typing import Any

import torch

import splitfuse as sf
from splitfuse.transformers import batching, packed, selection
from splitfuse.transformers.deferred import resolve
from splitfuse.transformers.keywords import Keywords, read_keywords
from splitfuse.transformers.masks import StepMask, none_means_all_keys
from splitfuse.transformers.pages import Stored, stored_in_pages
from splitfuse.transformers.patterns import Pattern
from splitfuse.transformers.tensors import by_token, of_one_type, rows

NAME = "splitfuse"


@torch.compiler.disable
def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, dim] tensors, and returns [batch, tokens, heads, value_dim]."""
    keywords = read_keywords(module, kwargs)
    if kwargs.get("write_index") is not None:
        batching.require_plain_layer(module, attention_mask, keywords, kwargs)
        return batching.attend(module.layer_idx, query, key, value, keywords, kwargs), None

    if attention_mask is None and none_means_all_keys(module):
        keywords = keywords._replace(causal=False, callers_window=None)
    num_requests, _, kv_len, _ = key.shape
    if query.shape[0] != num_requests:  # Learned queries are the same for the whole batch.
        query = query.expand(num_requests, -1, -1, -1)
    _, num_q_heads, q_len, _ = query.shape
    if stored := stored_in_pages(key, value):
        _require_own_history(module, stored, attention_mask, keywords)
    shape, choice = (num_requests, num_q_heads, q_len, kv_len), None
    if isinstance(attention_mask, selection.ChoiceMask) and attention_mask.stands_for(shape):
        pattern, choice = Pattern(num_requests, q_len, kv_len), attention_mask.choice
    else:
        pattern = _pattern(attention_mask, (num_requests, 1, q_len, kv_len), keywords)
        if (name := keywords.selection) is not None:
            has_mask = attention_mask is not None
            choice = selection.from_keyword(module, name, kwargs[name], shape, has_mask)
    if (position_bias := kwargs.get("position_bias")) is not None:
        pattern = pattern.with_mask(position_bias)
    if kwargs.get("cu_seq_lens_q") is not None or kwargs.get("cu_seq_lens_k") is not None:
        if choice is None and packed.suffices_for(pattern):
            keywords = keywords._replace(causal=pattern.causal, window=pattern.window)
            return packed.attend(query, key, value, keywords, kwargs), None
        pattern = pattern.within(packed.as_ranges(query, key, kwargs))

    options = keywords.run
    if choice is not None:
        if (repeats := choice.kv_repeats(key.shape[1])) > 1:
            key, value = (rows(states).repeat_interleave(repeats, 1) for states in (key, value))
            stored = None
        pattern, selected = choice.joined_with(pattern, key.shape[1])
        options = options | selected

    step = None
    if stored:
        cache, step = stored.cache, stored.step
        if stored.approximations:
            options = options | stored.approximations
            if choice is not None:  # The model has already left out the light keys.
                options["skip_mass"] = 0.0
    else:
        cache = sf.KVCache.wrap(*of_one_type(rows(key), rows(value)))
    kind = (step, num_q_heads, key.shape, value.shape)
    plan = pattern.plans.get(kind)
    if plan is None:
        plan = pattern.plans[kind] = pattern.plan(cache, num_q_heads, step)
    is_packed = pattern.ranges is not None and pattern.split is not None
    q = by_token(query) if is_packed else rows(query).transpose(1, 2)
    if choice is None and (pattern.padding_mask is None or not hasattr(module, "indexer")):
        out = plan.run(q, cache, **options, **pattern.run_options)
        return (out.unflatten(0, (num_requests, q_len)) if is_packed else out), None
    out, lse = plan.run(q, cache, **options, **pattern.run_options, return_lse=True)
    out = out.view(num_requests, q_len, *out.shape[-2:])
    selection.fill_blind_rows(out, lse, value, pattern)
    return out, None


def _require_own_history(module: Any, stored: Stored, mask: Any, keywords: Keywords) -> None:
    """Refuses keys of a `PagedCache` that cannot be the ones which the model means."""
    if stored.step.start == stored.step.end:
        return
    is_stock = isinstance(mask, StepMask)
    sees_all = mask.is_bidirectional if is_stock else mask is None and not keywords.causal
    config = getattr(module, "config", None) if sees_all else None
    if stored.step.start > 0 and getattr(config, "is_encoder_decoder", False):
        raise ValueError(
            "self attention and cross attention were given the same PagedCache; pass "
            "EncoderDecoderCache(PagedCache(config), PagedCache(config))"
        )
    if is_stock and mask.keys_end > stored.length:  # The mask goes by an earlier layer.
        raise ValueError(
            f"this layer of PagedCache has {stored.length} tokens and others have {mask.keys_end}, "
            "as happens when a forward pass stops half way; call the cache's reset"
        )


def _pattern(
    mask: torch.Tensor | None, shape: tuple[int, int, int, int], keywords: Keywords
) -> Pattern:
    """As in eager attention, a mask says all that there is to say about which keys are seen."""
    if isinstance(mask, StepMask) and mask.is_untouched and mask.shape == shape:
        return mask.pattern
    num_requests, _, q_len, kv_len = shape
    if mask is None:
        return Pattern(
            num_requests, q_len, kv_len, kv_len - q_len, keywords.causal, keywords.callers_window
        )
    if not isinstance(mask, torch.Tensor):
        raise TypeError(f"attention_mask is a {type(mask).__name__}, but must be a tensor or None")
    return Pattern(num_requests, q_len, kv_len).with_mask(resolve(mask))
