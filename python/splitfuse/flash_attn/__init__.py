"""flash-attn 2's interface, for inference on a CPU. `install()` makes `import flash_attn` find it.

The public modules have flash-attn's names, since models import from them.
"""

import sys

from splitfuse._extras import require

require("torch", "torch")

from splitfuse.flash_attn import bert_padding, flash_attn_interface, layers  # noqa: E402
from splitfuse.flash_attn.flash_attn_interface import (  # noqa: E402
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]

#: The release of flash-attn whose interface this is. Models choose their arguments by it.
__version__ = "2.8.4"


def install() -> None:
    """Makes `import flash_attn` give this package, for the rest of the process.

    It hides a flash-attn that is installed, but refuses to replace one that is already imported.
    """
    package = sys.modules[__name__]
    if (imported := sys.modules.get("flash_attn")) not in (None, package):
        raise RuntimeError(
            f"{imported} is already imported, and code may hold its functions: "
            "call install() before anything imports flash_attn"
        )
    for module in (package, bert_padding, flash_attn_interface, layers, layers.rotary):
        sys.modules[module.__name__.removeprefix("splitfuse.")] = module
