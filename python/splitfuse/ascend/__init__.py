"""The attention operators of Huawei's Ascend NPUs, on CPU tensors.

Each keeps its name, arguments and conventions, and translates them onto splitfuse's one kernel.
`install()` puts them where NPU code looks for them; importing this package patches nothing.
"""

# ruff: noqa: E402
from splitfuse._extras import require

require("torch", "torch")

from splitfuse.ascend._atb import (
    _npu_flash_attention,
    _npu_flash_attention_qlens,
    _npu_flash_attention_unpad,
    _npu_flash_attention_unpad_v2,
    _npu_flash_attention_v3,
    _npu_paged_attention,
    _npu_paged_attention_get_workspace,
    _npu_paged_attention_splitfuse,
    _npu_paged_attention_splitfuse_v2,
)
from splitfuse.ascend._cache_operators import (
    _npu_reshape_and_cache,
    npu_gather_pa_kv_cache,
    npu_paged_cache_load,
    npu_scatter_nd_update,
    npu_scatter_nd_update_,
    npu_scatter_pa_kv_cache,
)
from splitfuse.ascend._fractal import (
    ACL_FORMAT_FRACTAL_ND,
    ACL_FORMAT_FRACTAL_NZ,
    aligned_16,
    nd_to_nz_2d,
    nd_to_nz_spec,
    npu_format_cast,
)
from splitfuse.ascend._fused import (
    _npu_fused_infer_attention_score_get_max_workspace,
    _npu_fused_infer_attention_score_infer_output,
    _npu_fused_infer_attention_score_v2_get_max_workspace,
    _npu_fused_infer_attention_score_v2_infer_output,
    npu_attention_update,
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_v2,
    npu_fused_infer_attention_sink,
    npu_incre_flash_attention,
    npu_prompt_flash_attention,
)
from splitfuse.ascend._fusion import npu_fusion_attention
from splitfuse.ascend._install import install
from splitfuse.ascend._latent import (
    npu_interleave_rope,
    npu_kv_rmsnorm_rope_cache,
    npu_rms_norm,
    npu_rotary_mul,
    npu_transpose_batchmatmul,
)
from splitfuse.ascend._masks import (
    AttentionMaskBuilder,
    AttentionMaskBuilder310,
    is_compressed_mask_supported,
)
from splitfuse.ascend._operator import OperatorError
from splitfuse.ascend._quantization import npu_quantize
from splitfuse.ascend._selected_keys import npu_lightning_indexer, npu_sparse_flash_attention
from splitfuse.ascend._settings import settings

__all__ = [
    "ACL_FORMAT_FRACTAL_ND",
    "ACL_FORMAT_FRACTAL_NZ",
    "AttentionMaskBuilder",
    "AttentionMaskBuilder310",
    "OperatorError",
    "_npu_flash_attention",
    "_npu_flash_attention_qlens",
    "_npu_flash_attention_unpad",
    "_npu_flash_attention_unpad_v2",
    "_npu_flash_attention_v3",
    "_npu_fused_infer_attention_score_get_max_workspace",
    "_npu_fused_infer_attention_score_infer_output",
    "_npu_fused_infer_attention_score_v2_get_max_workspace",
    "_npu_fused_infer_attention_score_v2_infer_output",
    "_npu_paged_attention",
    "_npu_paged_attention_get_workspace",
    "_npu_paged_attention_splitfuse",
    "_npu_paged_attention_splitfuse_v2",
    "_npu_reshape_and_cache",
    "aligned_16",
    "install",
    "is_compressed_mask_supported",
    "nd_to_nz_2d",
    "nd_to_nz_spec",
    "npu_attention_update",
    "npu_format_cast",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_fused_infer_attention_sink",
    "npu_fusion_attention",
    "npu_gather_pa_kv_cache",
    "npu_incre_flash_attention",
    "npu_interleave_rope",
    "npu_kv_rmsnorm_rope_cache",
    "npu_lightning_indexer",
    "npu_paged_cache_load",
    "npu_prompt_flash_attention",
    "npu_quantize",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_nd_update",
    "npu_scatter_nd_update_",
    "npu_scatter_pa_kv_cache",
    "npu_sparse_flash_attention",
    "npu_transpose_batchmatmul",
    "settings",
]
