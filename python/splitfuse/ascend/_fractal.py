"""FRACTAL_NZ, in which a matrix is cut into columns 16 wide (32 for int8), stored one by one."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from splitfuse.ascend._operator import operator, refuse_given

ACL_FORMAT_FRACTAL_ND = 2
ACL_FORMAT_FRACTAL_NZ = 29

FRACTAL = 16


def fractal_width(dtype: torch.dtype) -> int:
    return 2 * FRACTAL if dtype == torch.int8 else FRACTAL


def aligned_16(tensor: Tensor) -> Tensor:
    """Appends zero rows up to a multiple of 16. The result is a copy unless none are needed."""
    missing = -tensor.shape[0] % FRACTAL
    if missing == 0:
        return tensor
    return torch.cat([tensor, tensor.new_zeros((missing, *tensor.shape[1:]))])


def nd_to_nz_spec(mask_tensor: Tensor) -> Tensor:
    """[rows, columns], padded with zeros, as a strided [1, columns / 16, rows, 16]."""
    if mask_tensor.dim() != 2:
        raise ValueError(f"the matrix has shape {list(mask_tensor.shape)}, but must have 2 axes")
    rows, columns = mask_tensor.shape
    padded = pad(mask_tensor, (0, -columns % FRACTAL, 0, -rows % FRACTAL))
    return padded.view(1, padded.shape[0], padded.shape[1] // FRACTAL, FRACTAL).transpose(1, 2)


def nd_to_nz_2d(in_tensor: Tensor) -> Tensor:
    """The same as `nd_to_nz_spec`, but contiguous."""
    return nd_to_nz_spec(in_tensor).contiguous()


def nz_corner(matrices: Tensor, rows: int, columns: int) -> Tensor:
    """The top left corners of NZ matrices [n, columns / 16, rows, 16], as [n, rows, columns]."""
    strips = matrices[:, : -(-columns // FRACTAL), :rows]
    return strips.transpose(1, 2).flatten(2)[..., :columns]


@operator("npu")
def npu_format_cast(
    input: Tensor, acl_format: int, customize_dtype: torch.dtype | None = None
) -> Tensor:
    """Returns `input`: a format changes neither shape nor values, and a CPU tensor has only one."""
    refuse_given("the cast keeps the type", customize_dtype=customize_dtype)
    if acl_format not in (ACL_FORMAT_FRACTAL_ND, ACL_FORMAT_FRACTAL_NZ):
        raise ValueError(f"acl_format is {acl_format}, but must be 2 (ND) or 29 (FRACTAL_NZ)")
    return input
