"""Mends a fault of `torch.compile`'s default backend that would make our writes land elsewhere."""

import torch


def keep_storage_offsets() -> None:
    """Inductor takes the offset of a view with dynamic sizes for 0, as of PyTorch 2.16. An operator
    that writes to `caches[1]` would then write to `caches[0]`."""
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    def traced_offset(view: object) -> object:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowerings[torch.ops.aten.sym_storage_offset.default] = traced_offset
