"""The start-up check's small batch, through vLLM's own layer, metadata builder and wrappers."""

import inspect
from contextlib import suppress
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention.chunked_local_attention import (
    create_chunked_local_attention_backend,
)
from vllm.multimodal.inputs import PlaceholderRange
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata
from vllm.v1.worker.utils import AttentionGroup

import splitfuse as sf
from splitfuse.vllm._attention import SplitfuseAttention
from splitfuse.vllm._backend import LatentBackend, SplitfuseBackend
from splitfuse.vllm._latent_attention import LatentAttention
from splitfuse.vllm._metadata import unknown_fields
from splitfuse.vllm._needs import LATENT, needs
from splitfuse.vllm._plans import Band, Causal
from splitfuse.vllm._start_up import Mismatch
from splitfuse.vllm._support import check_layer

_NAME = "splitfuse.layers.0.attn"
_HEADS, _KV_HEADS, _HEAD_SIZE, _BLOCK_SIZE, _SCALE = 4, 2, 32, 32, 0.3
_TABLE = ((3, 1), (4, 2))
# Each request's new tokens: two prompts, then the rest of one beside a decode.
_STEPS = ((range(20), range(33)), (range(20, 45), range(33, 34)))
_NUM_TOKENS = 45
_NUM_BLOCKS = max(map(max, _TABLE)) + 1
# With these sizes the first prompt is absorbed, and the other requests are expanded.
_LATENT_DIM, _KEY_DIM, _ROPE_DIM, _VALUE_DIM = 32, 16, 8, 10
# Far above the kernels' error, and far below what one wrong key does.
_TOLERANCE = 1e-3


class _Case(NamedTuple):
    name: str
    window: int | None = None
    chunk: int | None = None
    image: range | None = None  # In the first request.


_CASES = (
    _Case("causal attention"),
    _Case("a sliding window", window=9),
    _Case("an image", image=range(25, 35)),
    # vLLM's wrapper reads the lengths and the table itself, so it shows what vLLM means by them.
    _Case("chunked attention", chunk=_BLOCK_SIZE),
)
_LATENT_CASE = _Case("latent attention")


class _Subject(NamedTuple):
    """A layer with its cache. Its inputs and the right answer are [requests, tokens, ...]."""

    layer: Any
    inputs: tuple[torch.Tensor, ...]
    expected: torch.Tensor


class _TrialAttention(SplitfuseAttention):
    def _choose_backend(self) -> None:
        """Ours, whatever the engine's options, and without a word in the log."""


class _TrialBackend(SplitfuseBackend):
    @staticmethod
    def get_impl_cls() -> type[SplitfuseAttention]:
        return _TrialAttention


class _TrialLatentAttention(LatentAttention):
    def _accept(self, attn_type: str, other_options: dict[str, Any]) -> None:
        """Whatever the engine's options, and without a word in the log."""


class _TrialLatentBackend(LatentBackend):
    @staticmethod
    def get_impl_cls() -> type[LatentAttention]:
        return _TrialLatentAttention


class _Projection(torch.nn.Module):
    """In place of vLLM's linear layer, which would need the other ranks."""

    quant_method = None

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        return x @ self.weight.T, None


class _SingleCalls:
    """In place of a group's plans, so that each `Plan.run` in a worker is one of its model's."""

    def get(self, batch: sf.Batch, causal: Causal, window: Band, *_: Any) -> SimpleNamespace:
        return SimpleNamespace(run=partial(sf.attention, batch=batch, causal=causal, window=window))


def check_answers(config: VllmConfig) -> None:
    """Raises if splitfuse would be wrong in this vLLM."""
    _check_stock_backend()
    with suppress(ValueError):  # A refusal is for the model's layers. Here the fields must exist.
        check_layer(config, "auto", AttentionType.DECODER)
    was_idle = not sf.stats()
    try:
        with torch.device("cpu"), torch.no_grad(), set_default_torch_dtype(torch.float32):
            for case in (*_CASES, _LATENT_CASE) if LATENT in needs(config) else _CASES:
                with set_current_vllm_config(private := _private_copy(config)):
                    _run(case, private)
    finally:
        if was_idle:  # Or the trial would pass for a sign that splitfuse serves the model.
            sf.reset_stats()


def _check_stock_backend() -> None:
    if CPUAttentionBackend.supported_kv_cache_layouts()[0].name != "LBHNC":
        raise Mismatch("its cache has a new layout")
    # A new field that the stock backend reads may change the result, and we would drop it.
    for _, method in inspect.getmembers(CPUAttentionMetadataBuilder, inspect.isfunction):
        code = inspect.unwrap(method).__code__
        for name in unknown_fields():
            if name in code.co_names or name in code.co_consts:
                raise Mismatch(f"its own backend reads the new metadata field {name}")


def _private_copy(config: VllmConfig) -> VllmConfig:
    """Keeps the trial's layer out of the engine, and away from the other ranks."""
    config = copy(config)
    config.compilation_config = copy(config.compilation_config)
    config.compilation_config.static_forward_context = {}
    config.parallel_config = copy(config.parallel_config)
    config.parallel_config.data_parallel_size = 1
    config.parallel_config.decode_context_parallel_size = 1
    config.parallel_config.prefill_context_parallel_size = 1
    return config


def _run(case: _Case, config: VllmConfig) -> None:
    layer, inputs, expected = _latent_subject() if case is _LATENT_CASE else _plain_subject(case)
    spec = AttentionSpec(
        block_size=_BLOCK_SIZE,
        num_kv_heads=layer.num_kv_heads,
        head_size=layer.head_size,
        dtype=torch.float32,
    )
    group = AttentionGroup(layer.get_attn_backend(), [_NAME], spec, 0)
    group.create_metadata_builders(config, torch.device("cpu"))
    for step in _STEPS:
        requests = torch.tensor([request for request, new in enumerate(step) for _ in new])
        positions = torch.tensor([position for new in step for position in new])
        blocks = torch.tensor(_TABLE)[requests, positions // _BLOCK_SIZE]
        slots = blocks * _BLOCK_SIZE + positions % _BLOCK_SIZE
        metadata = _build_metadata(case, group, step, positions, slots)
        metadata[_NAME].plans = _SingleCalls()
        with set_forward_context(metadata, config, slot_mapping={_NAME: slots}):
            shape = len(slots), expected.shape[-1]
            out = layer(*(x[requests, positions] for x in inputs), output_shape=shape)
        if not torch.allclose(out, expected[requests, positions], rtol=0, atol=_TOLERANCE):
            raise Mismatch(f"a small batch gets the wrong answer for {case.name}")


def _random_tokens(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(len(_TABLE), _NUM_TOKENS, *shape, generator=generator) for shape in shapes]


def _plain_subject(case: _Case) -> _Subject:
    backend = _TrialBackend
    if case.chunk:
        backend = create_chunked_local_attention_backend(backend, case.chunk)
    layer = Attention(
        _HEADS,
        _HEAD_SIZE,
        _SCALE,
        num_kv_heads=_KV_HEADS,
        per_layer_sliding_window=case.window,
        prefix=_NAME,
        attn_backend=backend,
    )
    layer.kv_cache = torch.full((_NUM_BLOCKS, _KV_HEADS, _BLOCK_SIZE, 2 * _HEAD_SIZE), torch.nan)
    qkv = _random_tokens(*((heads, _HEAD_SIZE) for heads in (_HEADS, _KV_HEADS, _KV_HEADS)))
    return _Subject(layer, tuple(x.flatten(2) for x in qkv), _expected(case, *qkv))


def _latent_subject() -> _Subject:
    shape = _HEADS * (_KEY_DIM + _VALUE_DIM), _LATENT_DIM
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(1)) / _LATENT_DIM**0.5
    layer = MLAAttention(
        num_heads=_HEADS,
        scale=_SCALE,
        qk_nope_head_dim=_KEY_DIM,
        qk_rope_head_dim=_ROPE_DIM,
        v_head_dim=_VALUE_DIM,
        q_lora_rank=None,
        kv_lora_rank=_LATENT_DIM,
        kv_b_proj=_Projection(weight),
        prefix=_NAME,
        attn_backend=_TrialLatentBackend,
    )
    takes_dtype = inspect.signature(layer.process_weights_after_loading).parameters  # Before 0.34.
    layer.process_weights_after_loading(*([torch.float32] if takes_dtype else []))
    layer.bind_kv_cache(torch.full((_NUM_BLOCKS, 1, _BLOCK_SIZE, layer.head_size), torch.nan))
    q, latent, rope = _random_tokens((_HEADS, _KEY_DIM + _ROPE_DIM), (_LATENT_DIM,), (1, _ROPE_DIM))
    k, v = (latent @ weight.T).unflatten(2, (_HEADS, -1)).split([_KEY_DIM, _VALUE_DIM], dim=3)
    k = torch.cat([k, rope.expand(-1, -1, _HEADS, -1)], dim=3)
    return _Subject(layer, (q, latent, rope), _expected(_LATENT_CASE, q, k, v))


def _build_metadata(
    case: _Case,
    group: AttentionGroup,
    step: tuple[range, ...],
    positions: torch.Tensor,
    slots: torch.Tensor,
) -> dict[str, Any]:
    q_lens = [len(new) for new in step]
    starts = torch.tensor([0, *q_lens]).cumsum(0, dtype=torch.int32)
    lengths = torch.tensor([new.stop for new in step], dtype=torch.int32)
    spans = None
    if case.image:
        image = PlaceholderRange(offset=case.image.start, length=len(case.image))
        spans = {0: image.extract_embeds_range()}
    return build_attn_metadata(
        attn_groups=[[group]],
        num_reqs=len(step),
        num_tokens=len(slots),
        query_start_loc_gpu=starts,
        query_start_loc_cpu=starts,
        max_query_len=max(q_lens),
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        max_seq_len=int(lengths.max()),
        block_tables=[torch.tensor(_TABLE, dtype=torch.int32)],
        slot_mappings=slots[None],
        kv_cache_config=SimpleNamespace(kv_cache_groups=[group]),  # Only counted.
        positions=positions,
        mm_req_doc_ranges=spans,
    )


def _expected(case: _Case, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """PyTorch's answer, as [requests, tokens, width]."""
    key = torch.arange(_NUM_TOKENS)
    query = key[:, None]
    visible = (key <= query).repeat(len(_TABLE), 1, 1, 1)
    if case.window:
        visible &= query - key < case.window
    if case.chunk:
        visible &= query // case.chunk == key // case.chunk
    if case.image:
        image = slice(case.image.start, case.image.stop)
        visible[0, 0, image, image] = True
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, visible, scale=_SCALE, enable_gqa=True
    )
    return out.transpose(1, 2).flatten(2)
