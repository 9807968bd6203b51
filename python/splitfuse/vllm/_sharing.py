"""One backend for all the layers that share blocks: the two order a block's bytes differently.

Gemma 4's last layers, and all its draft layers, read the blocks of an earlier layer. Their own
options can differ from that layer's, and a drafter is joined to it only after both are made.
"""

from typing import Any

from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

from splitfuse.vllm._log import refuse


def follow_owners(names: list[str], layers: dict[str, Any]) -> None:
    """Gives each named layer the backend and the cache type of the layer that writes its blocks."""
    for name, layer in layers.items():
        owner_name = _owner_name(name, layers)
        if owner_name == name or (name not in names and owner_name not in names):
            continue
        reader, owner = layer.impl, layers[owner_name].impl
        if hasattr(reader, "owner") and isinstance(owner, CPUAttentionBackendImpl):
            reader.handed_back = getattr(owner, "handed_back", f"the blocks of {owner_name}")
            reader.kv_cache_dtype = owner.kv_cache_dtype
            reader.owner = layers[owner_name]
        elif _uses_our_order(reader) or _uses_our_order(owner):
            refuse(
                f"{name}, which reads the blocks of {owner_name}",
                "only one of the two layers has splitfuse as its backend",
            )


def _owner_name(name: str, layers: dict[str, Any]) -> str:
    while (target := getattr(layers[name], "kv_sharing_target_layer_name", None)) in layers:
        name = target
    return name


def _uses_our_order(impl: Any) -> bool:
    return not getattr(impl, "handed_back", True)
