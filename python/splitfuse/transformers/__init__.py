"""Importing this makes `attn_implementation="splitfuse"` available in Transformers."""

from splitfuse._extras import require

require("transformers", "torch", "transformers")

from transformers import AttentionInterface, AttentionMaskInterface  # noqa: E402

from splitfuse.transformers import attention, masks, patches  # noqa: E402
from splitfuse.transformers.cache import PagedCache  # noqa: E402

__all__ = ["PagedCache"]

AttentionInterface.register(attention.NAME, attention.attend)
AttentionMaskInterface.register(attention.NAME, masks.StepMask.create)
patches.enable_continuous_batching()
patches.watch_models()
