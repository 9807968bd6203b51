"""What splitfuse serves, what it hands back to vLLM's own backend, and what neither can serve."""

import inspect
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionType

from splitfuse.vllm._cache_types import CACHE_TYPES, INTEGER_TYPES
from splitfuse.vllm._log import refuse, refuse_after_hand_back
from splitfuse.vllm._needs import IMAGE_SPANS, REFERENCE_WINDOWS, needs, stock_has_type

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
    if cache_type not in CACHE_TYPES:
        refuse(f"--kv-cache-dtype {cache_type}", f"it must be one of {', '.join(CACHE_TYPES)}")
    if REFERENCE_WINDOWS in needs(config):
        refuse(REFERENCE_WINDOWS, "no CPU backend hides their evicted blocks")
    if envs.VLLM_BATCH_INVARIANT:
        refuse(
            "VLLM_BATCH_INVARIANT",
            "the load decides where vLLM cuts a prompt into chunks, which changes the rounding",
        )
    if config.parallel_config.decode_context_parallel_size > 1:
        _check_context_parallel(config, attn_type)

    has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
    if not has_cache or config.kv_transfer_config is None:
        return None
    # Peers and stores take a block of CPU_ATTN to be in the stock backend's order.
    handed_back = "attention under a KV connector"
    if not stock_has_type(config, cache_type):
        refuse_after_hand_back(f"--kv-cache-dtype {cache_type}", handed_back)
    if IMAGE_SPANS in needs(config):
        refuse_after_hand_back(f"{IMAGE_SPANS} (--language-model-only has none)", handed_back)
    return handed_back


def check_latent_layer(
    config: VllmConfig, cache_type: str, attn_type: str, other_options: dict[str, Any]
) -> None:
    """Raises ValueError unless splitfuse serves the layer. It is too late to hand it back."""
    what = "latent attention (MLA)"
    if handed_back := check_layer(config, cache_type, attn_type):
        refuse(what, f"{handed_back} was set up after this backend was chosen")
    if cache_type in INTEGER_TYPES:
        refuse(
            f"{what} with --kv-cache-dtype {cache_type}",
            "one scale would have to fit both a latent and its rotary key; use fp8",
        )
    for name, value in other_options.items():
        if value is not None:
            refuse(f"{what} with the layer option {name}", "no CPU backend has it")
    parallel = config.parallel_config
    if parallel.prefill_context_parallel_size > 1:
        refuse(f"{what} under prefill context parallelism", "its ranks exchange no prompt rows")
    replicates = parallel.dcp_q_replicate or envs.VLLM_DCP_Q_REPLICATE
    if replicates and parallel.decode_context_parallel_size > 1:
        refuse(f"{what} with dcp_q_replicate", "it gathers the queries itself")


def _check_context_parallel(config: VllmConfig, attn_type: str) -> None:
    what = "decode context parallelism"
    if not getattr(config, "use_v2_model_runner", True):
        refuse(f"{what} on vLLM's V1 model runner", "its CPU slot mapping knows only one rank")
    if attn_type == AttentionType.ENCODER_DECODER:
        refuse(f"cross attention under {what}", "vLLM does not shard the encoder's keys")

    # vLLM checks this for the target model only.
    parallel, speculation = config.parallel_config, config.speculative_config
    draft = speculation and speculation.draft_model_config
    if (
        draft
        and not draft.use_mla
        and getattr(speculation, "draft_decode_context_parallel_size", None) != 1
    ):
        heads = draft.get_total_num_kv_heads()
        if heads * parallel.decode_context_parallel_size > parallel.tensor_parallel_size:
            refuse(
                f"a draft model with {heads} KV heads under {what}",
                "the ranks of a group would hold different heads; "
                "set draft_decode_context_parallel_size to 1",
            )
