"""A small step in NumPy or PyTorch, with its right answer."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

import splitfuse as sf
from oracle import assert_close, assert_lse_close, attend

FRAMEWORKS = ["numpy", "torch"]
FLOATS = ["float32", "bfloat16", "float16"]


def as_array(values, framework, dtype=None):
    """A copy of a NumPy array, in either framework."""
    if framework == "torch":
        tensor = torch.tensor(np.array(values))
        return tensor.to(getattr(torch, dtype)) if dtype else tensor
    return np.array(values, dtype=ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def normal(rng, *shape, framework="numpy", dtype="float32"):
    return as_array(rng.standard_normal(shape, dtype=np.float32), framework, dtype)


@dataclass
class Case:
    """Requests on shuffled pages of a cache that holds NaN everywhere else."""

    rng: np.random.Generator
    q_lens: tuple = (5, 1, 0, 20)
    kv_lens: tuple = (5, 37, 3, 26)
    framework: str = "numpy"
    dtype: str = "float32"
    page_size: int = 4
    num_q_heads: int = 4
    num_kv_heads: int = 2
    head_dim: int = 24
    value_dim: int = 16

    def __post_init__(self):
        counts = [-(-length // self.page_size) for length in self.kv_lens]
        pages = self.rng.permutation(sum(counts) + 1)
        self.table = [row.tolist() for row in np.split(pages, np.cumsum(counts))[:-1]]
        self.batch = sf.Batch(self.q_lens, self.kv_lens, self.table)
        self.slots = [
            row[position // self.page_size] * self.page_size + position % self.page_size
            for row, length in zip(self.table, self.kv_lens, strict=True)
            for position in range(length)
        ]
        self.q = self.normal(sum(self.q_lens), self.num_q_heads, self.head_dim)
        self.k = self.normal(len(self.slots), self.num_kv_heads, self.head_dim)
        self.v = self.normal(len(self.slots), self.num_kv_heads, self.value_dim)

        shape = (len(pages), self.num_kv_heads, self.page_size)
        self.keys = self.normal(*shape, self.head_dim)
        self.values = self.normal(*shape, self.value_dim)
        self.keys[...] = self.values[...] = np.nan
        self.cache = sf.KVCache.wrap(self.keys, self.values)
        self.cache.write(self.k, self.v, self.slots)

    def normal(self, *shape):
        return normal(self.rng, *shape, framework=self.framework, dtype=self.dtype)

    def expected(self, *, causal=True, q_starts=None, mask=None, bias=None, **options):
        results = []
        for request, (q_len, kv_len) in enumerate(zip(self.q_lens, self.kv_lens, strict=True)):
            rows = slice(start := sum(self.q_lens[:request]), start + q_len)
            keys = slice(start := sum(self.kv_lens[:request]), start + kv_len)
            results.append(
                attend(
                    self.q[rows],
                    self.k[keys],
                    self.v[keys],
                    causal=causal if isinstance(causal, bool) else causal[request],
                    q_start=None if q_starts is None else q_starts[request],
                    mask=None if mask is None else mask[rows][..., :kv_len],
                    bias=None if bias is None else bias[rows][..., :kv_len],
                    **options,
                )
            )
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def check(self, out, lse=None, **options):
        expected_out, expected_lse = self.expected(**options)
        assert_close(out, expected_out, self.dtype)
        if lse is not None:
            assert_lse_close(lse, expected_lse, self.dtype)
