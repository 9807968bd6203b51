"""Spreads a model's prompts and KV cache over the ranks of a process group.

Every rank holds the weights and makes the same calls. Hooks hand the model only this rank's rows
of the input, and give its output layer the rows that the caller asked for.
"""

import inspect
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    Cache,
    DynamicCache,
    PreTrainedModel,
)
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import splitfuse as sf
from splitfuse.distributed import CommunicationError, Grid, ParallelPlan, TorchCommunicator
from splitfuse.transformers import centers
from splitfuse.transformers.cache import CACHE_KEYWORD
from splitfuse.transformers.keywords import read_keywords
from splitfuse.transformers.masks import StepMask, none_means_all_keys
from splitfuse.transformers.pages import Pages
from splitfuse.transformers.storage import KeyCenters, Storage
from splitfuse.transformers.tensors import by_token, of_one_type

__all__ = ["ShardedCache", "spread"]

NAME = "splitfuse_parallel"
_PAGE_SIZE = 128
_BY_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids")
_OTHER_TENSORS = ("attention_mask", "position_ids", "logits_to_keep", "labels")


@contextmanager
def spread(
    model: PreTrainedModel,
    communicator: TorchCommunicator,
    *,
    max_length: int,
    dtype: torch.dtype | str | None = None,
    value_dtype: torch.dtype | str | None = None,
    rotate: bool | None = None,
    key_center: KeyCenters = "auto",
) -> Iterator["ShardedCache"]:
    """Lets a causal language model run on all ranks together, with the cache that this yields.

    `max_length` bounds each request, prompt and answer together. The other options are those of
    `PagedCache`. All ranks get rank 0's logits, so with the same seed they choose the same tokens.
    """
    title = type(model).__name__
    head = model.get_output_embeddings()
    if head is None or model.config.is_encoder_decoder:
        raise ValueError(f"{title} cannot be spread over ranks: it is no causal language model")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise ValueError(f"{title} cannot be spread over ranks: it takes no position_ids")
    formats: dict[str, Any] = {
        "value_dtype": value_dtype,
        "rotate": rotate,
        "key_center": key_center,
    }
    cache = ShardedCache(model, communicator, max_length, dtype, **formats)
    with ExitStack() as stack:
        stack.callback(model.set_attn_implementation, model.config._attn_implementation)
        model.set_attn_implementation(NAME)
        if model.config._attn_implementation != NAME:
            raise ValueError(f"{title} cannot take another attention function")
        stack.callback(_current.reset, _current.set(cache))
        stack.enter_context(model.register_forward_pre_hook(cache._split_input, with_kwargs=True))
        stack.enter_context(head.register_forward_pre_hook(cache._gather_states))
        stack.enter_context(model.register_forward_hook(cache._finish_step))
        yield cache


@dataclass
class _Step:
    """One call of the model."""

    batch: sf.Batch
    width: int  # The columns of the input, padding included.
    wanted: torch.Tensor  # [requests, kept]: the batch's tokens that get logits.
    reviews_centers: bool
    planned: set[Hashable] = field(default_factory=set)
    num_attended: int = 0


class ShardedCache(Cache):
    """One rank's share of the keys and values. `spread` makes it."""

    def __init__(
        self,
        model: PreTrainedModel,
        communicator: TorchCommunicator,
        max_length: int,
        dtype: torch.dtype | str | None,
        *,
        value_dtype: torch.dtype | str | None = None,
        rotate: bool | None = None,
        key_center: KeyCenters = "auto",
    ) -> None:
        if max_length < 1:
            raise ValueError(f"max_length is {max_length}, but must be at least 1")
        stock_layers = DynamicCache(config=model.config).layers
        for index, layer in enumerate(stock_layers):
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
                raise ValueError(
                    f"layer {index} needs a {type(layer).__name__}, which cannot be spread over "
                    "ranks: only attention may mix tokens"
                )
        super().__init__(layers=[_Layer(self) for _ in stock_layers])
        self._communicator = communicator
        self._grid = Grid(pcp=communicator.size)
        self._shard = self._grid.shard(communicator.rank)
        self._max_length = max_length
        self._pages_each = max(1, -(-self._shard.local_length(max_length) // _PAGE_SIZE))
        self._storage = Storage.chosen(dtype, value_dtype, rotate, key_center)
        self._storages = dict(enumerate(self._storage.by_layer(key_center, len(stock_layers))))
        self.reset()

    def reset(self) -> None:
        self._width = 0
        self._lengths: np.ndarray | None = None
        self._pages: list[Pages] = []  # In the order in which the model attends.
        self._plans: dict[Hashable, ParallelPlan] = {}
        self._step: _Step | None = None

    @property
    def num_local_tokens(self) -> int:
        """The tokens that this rank holds, over all requests."""
        lengths = [] if self._lengths is None else self._lengths.tolist()
        return sum(map(self._shard.local_length, lengths))

    @property
    def num_bytes(self) -> int:
        """This rank's pages, over all layers."""
        return sum(pages.cache.num_bytes for pages in self._pages)

    def _plan(
        self, kind: Hashable, cache: sf.KVCache, num_q_heads: int, **options: Any
    ) -> ParallelPlan:
        """The current step's plan for one kind of layer."""
        assert self._step is not None
        if kind not in self._plans:
            arguments = (self._communicator, self._grid, self._step.batch, cache, num_q_heads)
            self._plans[kind] = ParallelPlan(*arguments, **options)
        elif kind not in self._step.planned:
            self._plans[kind].update(self._step.batch)
        self._step.planned.add(kind)
        return self._plans[kind]

    def _split_input(
        self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        inputs = kwargs
        if args:
            inputs = dict(zip(inspect.signature(model.forward).parameters, args, strict=False))
            inputs |= kwargs
        try:
            is_real = self._real_cells(inputs)
        except ValueError as error:
            self._communicator.refuse(str(error))
            raise
        if self._lengths is None:  # An earlier call that failed may have had other requests.
            self.reset()

        num_requests, width = is_real.shape
        q_lens = is_real.sum(1).numpy()
        kv_lens = q_lens if self._lengths is None else q_lens + self._lengths
        pages = np.arange(num_requests * self._pages_each).reshape(num_requests, -1)
        keep = inputs.pop("logits_to_keep", None)
        columns = keep if torch.is_tensor(keep) else slice(-(keep or 0), None)
        token_of = (is_real.flatten().cumsum(0) - 1).clamp(min=0).view(num_requests, width)
        is_due = centers.is_review_due(self._width, self._width + width)
        self._step = _Step(sf.Batch(q_lens, kv_lens, pages), width, token_of[:, columns], is_due)
        # Rows do not depend on a layer's sizes, which are not known before it attends.
        row_tokens = self._plan(
            "rows", sf.KVCache(pages.size, _PAGE_SIZE, 1, 1, "int8"), 1
        ).row_tokens

        positions = inputs.get("position_ids")
        if positions is None:
            positions = is_real.cumsum(1) - 1 + torch.from_numpy(kv_lens - q_lens)[:, None]
        positions = positions.expand(num_requests, -1).flatten()
        cells = is_real.flatten().nonzero()[:, 0]
        rows = cells[torch.from_numpy(row_tokens)]  # A pad repeats the last token.
        if positions[rows].max() < positions[cells].max():
            # Dynamic RoPE goes by the greatest position, so each rank needs a row that has it.
            rows = torch.cat([rows, cells[positions[cells].argmax(0, keepdim=True)]])
        changes = {"position_ids": positions[rows][None], "attention_mask": None}
        for name in _BY_TOKEN:
            if inputs.get(name) is not None:
                changes[name] = inputs[name].flatten(0, 1)[rows][None]
        return (), inputs | changes

    def _real_cells(self, inputs: dict[str, Any]) -> torch.Tensor:
        """Checks the input, and says which of its [requests, tokens] are not padding."""
        if inputs.get(CACHE_KEYWORD) is not self:
            raise ValueError(f"pass the cache that `spread` yields as {CACHE_KEYWORD}")
        for name, value in inputs.items():
            is_extra = name.startswith("output_") and value is True
            if is_extra or (torch.is_tensor(value) and name not in _BY_TOKEN + _OTHER_TENSORS):
                raise ValueError(f"{name} cannot be spread over ranks")
        if inputs.get("use_cache") is False:
            raise ValueError("use_cache is False, but several ranks need the cache")
        given = [inputs[name] for name in _BY_TOKEN if inputs.get(name) is not None]
        if not given or given[0].ndim < 2:
            raise ValueError("input_ids [requests, tokens] or inputs_embeds is required")
        shape = tuple(given[0].shape[:2])
        for name in ("attention_mask", "position_ids"):
            if inputs.get(name) is not None and getattr(inputs[name], "ndim", None) != 2:
                raise ValueError(f"on several ranks, {name} must be a tensor [requests, tokens]")
        mask = inputs.get("attention_mask")
        is_real = (torch.ones(shape) if mask is None else mask[:, -shape[1] :]).bool()
        if is_real.shape != shape or not is_real.any():
            raise ValueError(f"attention_mask must cover the tokens, {shape}, and show some")
        if self._lengths is not None and len(self._lengths) != shape[0]:
            raise ValueError(f"the cache has {len(self._lengths)} requests, not {shape[0]}")
        before = 0 if self._lengths is None else self._lengths
        if (longest := int((is_real.sum(1).numpy() + before).max())) > self._max_length:
            raise ValueError(
                f"a request has {longest} tokens, but max_length is {self._max_length}"
            )
        return is_real

    def _attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, pattern: Any, **options: Any
    ) -> torch.Tensor:
        step = self._step
        if step is None:
            raise ValueError("inside `spread`, call the model itself and not a part of it")
        index = step.num_attended
        storage = self._storages.get(index, self._storage)
        if index == len(self._pages):
            shape = (step.batch.num_requests * self._pages_each, k.shape[1], _PAGE_SIZE, k.shape[2])
            self._pages.append(Pages.allocate(shape, v.shape[2], storage, k.dtype))
        if storage.chooses_center and step.reviews_centers:
            self._pages[index] = self._with_reviewed_center(self._pages[index], k)
        cache = self._pages[index].cache
        step.num_attended += 1
        causal, window = pattern
        kind = (pattern, q.shape[1], k.shape[1:], v.shape[2])
        plan = self._plan(kind, cache, q.shape[1], causal=causal, window=window)
        return plan.run(q, k, v, cache, **options)

    def _with_reviewed_center(self, pages: Pages, new_keys: torch.Tensor) -> Pages:
        """Ranks exchange keys as they are stored, so all take the centre that rank 0 chooses."""
        lengths = np.array([] if self._lengths is None else self._lengths, np.int64)
        held = np.array([self._shard.local_length(length) for length in lengths.tolist()], np.int64)
        places, requests = np.nonzero(np.arange(held.max(initial=0))[:, None] < held)
        slots = requests * self._pages_each * _PAGE_SIZE + places  # The earliest come first.
        current = chosen = pages.encoding.key_center
        if self._communicator.rank == 0:
            chosen = centers.review(pages, slots[None], new_keys[None])
        zero = torch.zeros(pages.num_heads, pages.head_dim, dtype=torch.float32)
        center = (zero if chosen is None else chosen).clone()
        self._share(center, "a centre for the keys was")
        if torch.equal(center, zero if current is None else current):
            return pages
        return pages.centered_on(center if center.any() else None, slots)

    def _gather_states(self, head: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._step is None:
            return args
        wanted = self._step.wanted
        states = self._plans["rows"].gather(args[0][0], wanted.flatten())
        return (states.unflatten(0, wanted.shape), *args[1:])

    def _finish_step(self, model: PreTrainedModel, args: Any, output: Any) -> None:
        step, self._step = self._step, None
        assert step is not None
        self._width += step.width
        self._lengths = np.asarray(step.batch.kv_lens)
        # Unlike CPUs round differently, and ranks that chose different tokens would mix two texts.
        logits = next(part for part in output[:2] if part.ndim == 3)  # A loss may come first.
        self._share(logits, "the logits were")

    def _share(self, tensor: torch.Tensor, what: str) -> None:
        """Gives every rank the values of rank 0."""
        group, patience = self._communicator.group, timedelta(seconds=self._communicator.timeout)
        try:
            work = dist.broadcast(tensor, group=group, group_src=0, async_op=True)
            assert work is not None
            work.wait(patience)
        except RuntimeError as error:
            raise CommunicationError(f"a rank was lost while {what} shared") from error


class _Layer(DynamicLayer):
    """Keeps nothing: the attention function stores the keys that it is given."""

    is_croppable = False

    def __init__(self, owner: ShardedCache) -> None:
        super().__init__()
        self.owner = owner

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self.owner._width

    def _refuse(self, *args: Any) -> None:
        raise ValueError("beam search and assisted decoding need a single rank")

    crop = reorder_cache = batch_select_indices = batch_repeat_interleave = _refuse


_current: ContextVar[ShardedCache] = ContextVar("the cache of `spread`")


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    title = type(module).__name__
    keywords = read_keywords(module, kwargs)
    for name in (
        "position_bias",
        "cu_seq_lens_q",
        "cu_seq_lens_k",
        "write_index",
        keywords.selection,
    ):
        if name is not None and kwargs.get(name) is not None:
            raise ValueError(f"{name} of {title} cannot be spread over ranks")
    pattern: tuple[bool, tuple[int, int] | None]
    if attention_mask is None and none_means_all_keys(module):
        pattern = (False, None)
    elif attention_mask is None:
        pattern = (keywords.causal, keywords.callers_window)
    elif (
        isinstance(attention_mask, StepMask)
        and attention_mask.is_untouched
        and attention_mask.pattern.is_plain
    ):
        pattern = (attention_mask.pattern.causal, attention_mask.pattern.window)
    else:
        raise ValueError(f"the mask of {title} is more than a window, so it needs a single rank")
    k, v = of_one_type(by_token(key), by_token(value))
    return _current.get()._attend(by_token(query), k, v, pattern, **keywords.run)[None], None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, StepMask.create)
