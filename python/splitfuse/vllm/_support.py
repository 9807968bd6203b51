"""What splitfuse serves, what it hands back to vLLM's own backend, and what neither can serve."""

import inspect
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionType

from splitfuse.vllm._log import refuse, refuse_after_hand_back
from splitfuse.vllm._needs import IMAGE_SPANS, REFERENCE_WINDOWS, is_model_type, needs
from splitfuse.vllm._settings import CACHE_TYPES

_STOCK_CACHE_TYPES = ("fp8", "fp8_e4m3", "fp8_e5m2")
_LAYER_OPTIONS = (
    "num_heads",
    "head_size",
    "scale",
    "num_kv_heads",
    "alibi_slopes",
    "sliding_window",
    "kv_cache_dtype",
    "logits_soft_cap",
    "attn_type",
    "kv_sharing_target_layer_name",
    "sinks",
)


def check_options(given: inspect.BoundArguments) -> None:
    """Refuses an option that a later vLLM's own backend takes, and that we would drop."""
    options: dict[str, Any] = {}
    for name, value in given.arguments.items():
        parameter = given.signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            options |= value
        elif parameter.kind is not parameter.VAR_POSITIONAL and value is not parameter.default:
            options[name] = value
    for name, value in options.items():
        if name not in _LAYER_OPTIONS and value is not None:
            refuse(f"the layer option {name}", "it does not know what the option does")


def check_layer(config: VllmConfig, cache_type: str, attn_type: str) -> str | None:
    """Returns what makes a layer go back to vLLM's backend, or None if splitfuse serves it.

    Raises ValueError if neither would be right. On a CPU vLLM makes almost no check of its own.
    """
    if cache_type not in CACHE_TYPES + _STOCK_CACHE_TYPES:
        allowed = ", ".join(CACHE_TYPES + _STOCK_CACHE_TYPES)
        refuse(f"--kv-cache-dtype {cache_type}", f"it must be one of {allowed}")
    if REFERENCE_WINDOWS in needs(config):
        refuse(REFERENCE_WINDOWS, "no CPU backend hides their evicted blocks")
    if envs.VLLM_BATCH_INVARIANT:
        refuse(
            "VLLM_BATCH_INVARIANT",
            "the load decides where vLLM cuts a prompt into chunks, which changes the rounding",
        )
    if config.parallel_config.decode_context_parallel_size > 1:
        _check_context_parallel(config, attn_type)

    if attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY):
        return None  # Every reason to go back is about the cache, and these have none.
    handed_back = _reason_to_hand_back(config, cache_type)
    if handed_back and not (cache_type in _STOCK_CACHE_TYPES or is_model_type(config, cache_type)):
        refuse_after_hand_back(f"--kv-cache-dtype {cache_type}", handed_back)
    if handed_back and IMAGE_SPANS in needs(config):
        refuse_after_hand_back(f"{IMAGE_SPANS} (--language-model-only has none)", handed_back)
    return handed_back


def _reason_to_hand_back(config: VllmConfig, cache_type: str) -> str | None:
    if cache_type in _STOCK_CACHE_TYPES:
        return f"the {cache_type} cache"
    if config.kv_transfer_config is not None:
        # Peers and stores take a block of CPU_ATTN to be in the stock backend's order.
        return "attention under a KV connector"
    return None


def _check_context_parallel(config: VllmConfig, attn_type: str) -> None:
    what = "decode context parallelism"
    if not getattr(config, "use_v2_model_runner", True):
        refuse(f"{what} on vLLM's V1 model runner", "its CPU slot mapping knows only one rank")
    if attn_type == AttentionType.ENCODER_DECODER:
        refuse(f"cross attention under {what}", "vLLM does not shard the encoder's keys")

    # vLLM checks this for the target model only.
    parallel, speculation = config.parallel_config, config.speculative_config
    draft = speculation and speculation.draft_model_config
    if draft and getattr(speculation, "draft_decode_context_parallel_size", None) != 1:
        heads = draft.get_total_num_kv_heads()
        if heads * parallel.decode_context_parallel_size > parallel.tensor_parallel_size:
            refuse(
                f"a draft model with {heads} KV heads under {what}",
                "the ranks of a group would hold different heads; "
                "set draft_decode_context_parallel_size to 1",
            )
