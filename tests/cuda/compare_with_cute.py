"""Compares the emulator's fragments, and the kernels' instructions, with NVIDIA's CuTe.

Usage: compare_with_cute.py NVCC CUTLASS_INCLUDE_FOLDER
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PRIMITIVES = HERE.parents[1] / "src/cuda/kernels/primitives.hpp"

PROGRAM = """
#include <cute/tensor.hpp>
#include <cstdio>
#include "emulator/fragments.hpp"

using namespace cute;
using namespace splitfuse::emulator;

int wrong = 0, compared = 0;

// CuTe counts the places of a copy in bits.
template <class Ours, class Layout>
void compare(const Ours& ours, Layout layout, int unit = 1) {
  wrong += size<1>(layout) != unit * ours[0].size();
  for (int lane = 0; lane < 32; ++lane) {
    for (int number = 0; number < ours[0].size(); ++number, ++compared) {
      wrong += layout(lane, number * unit) != ours[lane][number] * unit;
    }
  }
}

template <class Traits>
void compare_product() {
  compare(kFragmentA, typename Traits::ALayout());
  compare(kFragmentB, typename Traits::BLayout());
  compare(kFragmentC, typename Traits::CLayout());
}

template <class Traits>
void compare_load(const Fragment<8>& ours) {
  compare(fragment<8>({{32, 8}}, {{8, 1}}), typename Traits::SrcLayout(), 16);
  compare(ours, typename Traits::DstLayout(), 16);
}

int main() {
  compare_product<MMA_Traits<SM80_16x8x16_F32BF16BF16F32_TN>>();
  compare_product<MMA_Traits<SM80_16x8x16_F32F16F16F32_TN>>();
  compare_load<Copy_Traits<SM75_U32x4_LDSM_N>>(kLoaded);
  compare_load<Copy_Traits<SM75_U16x8_LDSM_T>>(kLoadedTransposed);
  std::printf("%d of %d places differ from CuTe's\\n", wrong, compared);
  return wrong != 0;
}
"""

#: CuTe's wrappers of the instructions that the kernels use, in the order of primitives.hpp.
WRAPPERS = {
    "SM80_CP_ASYNC_CACHEGLOBAL_ZFILL": "copy_sm80.hpp",
    "SM75_U32x4_LDSM_N": "copy_sm75.hpp",
    "SM75_U16x8_LDSM_T": "copy_sm75.hpp",
    "SM80_16x8x16_F32BF16BF16F32_TN": "mma_sm80.hpp",
    "SM80_16x8x16_F32F16F16F32_TN": "mma_sm80.hpp",
}


def instructions(text):
    """Each one's name, and the form of its operands."""
    for strings in re.findall(r'asm volatile\s*\(((?:\s*"[^"]*")+)', text):
        name, _, operands = "".join(re.findall(r'"([^"]*)"', strings)).partition(" ")
        if operands:
            yield name, re.sub(r"%?\d+", "x", re.sub(r"\s|\\n", "", operands))


def main(nvcc, cutlass):
    theirs = [
        next(instructions(Path(cutlass, "cute/arch", file).read_text().split(f"struct {name}")[1]))
        for name, file in WRAPPERS.items()
    ]
    ours = list(instructions(PRIMITIVES.read_text()))
    assert ours == theirs, (ours, theirs)
    print(f"{len(ours)} instructions are spelled as in CuTe", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "compare.cpp"), Path(folder, "compare")
        source.write_text(PROGRAM)
        options = ["-std=c++20", "-w", "--cudart=none", "--cudadevrt=none", f"-I{HERE}"]
        subprocess.run([nvcc, *options, f"-I{cutlass}", source, "-o", program], check=True)
        subprocess.run([program], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
