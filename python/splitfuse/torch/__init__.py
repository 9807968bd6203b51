"""splitfuse in place of PyTorch's SDPA. Importing this also registers `torch.ops.splitfuse.*`."""

from splitfuse._extras import require

require("torch", "torch")

from splitfuse.torch._accelerate import accelerate  # noqa: E402
from splitfuse.torch._sdpa import scaled_dot_product_attention  # noqa: E402

__all__ = ["accelerate", "scaled_dot_product_attention"]
