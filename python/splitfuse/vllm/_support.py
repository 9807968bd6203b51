"""What splitfuse serves, what it hands back to vLLM's own backend, and what neither can serve."""

from typing import NoReturn

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionType

from splitfuse.vllm._log import logger
from splitfuse.vllm._settings import OWN_CACHE_TYPES

CACHE_TYPES = ("auto", "bfloat16", "float16", "int8_per_token_head", *OWN_CACHE_TYPES)
_STOCK_CACHE_TYPES = ("fp8", "fp8_e4m3", "fp8_e5m2")


def refuse(what: str, why: str) -> NoReturn:
    raise ValueError(
        f"splitfuse cannot serve {what}: {why}. (SPLITFUSE_VLLM=0 turns splitfuse off.)"
    )


def refuse_after_hand_back(what: str, handed_back: str) -> NoReturn:
    refuse(f"{what} together with {handed_back}", "neither it nor vLLM's own backend has both")


def log_hand_back(what: str) -> None:
    logger.warning_once("splitfuse hands %s back to vLLM's own backend.", what)


def check_layer(config: VllmConfig, cache_type: str, attn_type: str) -> str | None:
    """Returns what makes a layer go back to vLLM's backend, or None if splitfuse serves it.

    Raises ValueError if neither would be right. On a CPU vLLM makes almost no check of its own.
    """
    if cache_type not in CACHE_TYPES + _STOCK_CACHE_TYPES:
        allowed = ", ".join(CACHE_TYPES + _STOCK_CACHE_TYPES)
        refuse(f"--kv-cache-dtype {cache_type}", f"it must be one of {allowed}")
    if config.model_config.rswa_window is not None:
        refuse("reference sliding windows (R-SWA)", "no CPU backend hides their evicted blocks")
    if envs.VLLM_BATCH_INVARIANT:
        refuse(
            "VLLM_BATCH_INVARIANT",
            "the load decides where vLLM cuts a prompt into chunks, which changes the rounding",
        )
    if config.parallel_config.decode_context_parallel_size > 1:
        _check_context_parallel(config, attn_type)

    handed_back = _reason_to_hand_back(config, cache_type)
    weights = str(config.model_config.dtype).removeprefix("torch.")
    if handed_back and cache_type not in ("auto", weights, *_STOCK_CACHE_TYPES):
        refuse_after_hand_back(f"--kv-cache-dtype {cache_type}", handed_back)
    return handed_back


def _reason_to_hand_back(config: VllmConfig, cache_type: str) -> str | None:
    if cache_type in _STOCK_CACHE_TYPES:
        return f"the {cache_type} cache"
    if config.kv_transfer_config is not None:
        # Peers and stores take a block of CPU_ATTN to be in the stock backend's order.
        return "attention under a KV connector"
    if config.model_config.is_mm_prefix_lm:
        return (
            "attention over image spans (which vLLM's CPU backend takes as causal; "
            "--language-model-only has none)"
        )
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
