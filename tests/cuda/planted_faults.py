"""Shows that the emulator's tests can fail: each of these faults must make one of them fail.

planted_faults.py plant FOLDER   copies src/cuda to FOLDER/cuda, with every fault behind a switch
planted_faults.py run PROGRAM    runs the tests that were built from that copy, fault by fault
"""

import os
import re
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src/cuda"
SWITCHES = """
#include <cstdlib>
inline bool planted(int fault) {
  static const int kChosen = std::atoi(std::getenv("SPLITFUSE_FAULT"));
  return fault == kChosen;
}
inline bool skips_self_check() { return std::getenv("SPLITFUSE_NO_SELF_CHECK") != nullptr; }
"""


def instead(right, wrong):
    return right, f"(PLANTED ? ({wrong}) : ({right}))"


def without(statement):
    return statement, f"if (!PLANTED) {statement}"


#: By file: what goes wrong, the text to find, and the text that takes its place.
FAULTS = {
    "kernels/attention.hpp": {
        "no barrier before the scores": without("sync_block();  // The keys are here"),
        "no barrier before the values": instead(
            "any_thread(clear_non_finite_values(tile))", "any_lane(clear_non_finite_values(tile))"
        ),
        "no barrier before the tiles are overwritten": without("sync_block();  // The tiles are"),
        "no barrier between items": without("sync_block();  // They are no longer read"),
        "no wait for the values": without("wait_for_copies();\n// After this barrier"),
        "a misaligned copy": instead(
            "sources[pass] + chunk", "reinterpret_cast<const Chunk*>(sources[pass]->numbers + 4)"
        ),
        "a tile reads past the last key": instead("item_.keys.hi - item_.keys.lo - first", "64"),
        "hidden NaN stays in the product": without(
            "cleared |= clear_non_finite<kElement>(shared().tiles.values[row][chunk]);"
        ),
        "visible NaN is lost": instead("!has_non_finite", "true"),
        "sink rows in every split": (
            "item.split == 0 ? -tiles_for",
            "item.split == 0 || PLANTED ? -tiles_for",
        ),
        "a sink logit in every split": instead("item_.split == 0", "true"),
        "ALiBi on sinks": instead("tile >= 0", "true"),
    },
    "kernels/warp_rows.hpp": {
        "keys in the wrong fragments": instead("chunk + lane / 8 % 2", "chunk + lane / 16"),
        "one key too many": instead("key < rules.visible.hi", "key <= rules.visible.hi"),
        "the sums do not decay": instead("decay[number % 4 / 2]", "1.0F"),
        "a row's maximum from half its lanes": instead("shuffle_xor(largest, 2)", "largest"),
        "-inf minus -inf": instead("largest == -kInfinity", "false"),
        "float16 weights underflow": (
            "score = fast_exp2(fmaf(score - reference[row], kLog2E, kWeightExponent));",
            "score = fast_exp2(fmaf(score - reference[row], kLog2E, kWeightExponent));"
            "if (PLANTED && kWeightExponent != 0 && score < 0x1p-10F) score = 0;",
        ),
    },
    "kernels/numbers.hpp": {
        "32-bit offsets": instead(
            "first * rows.strides[0]", "static_cast<int32_t>(first * rows.strides[0])"
        ),
    },
    "kernels/merge.hpp": {
        "an empty part is read": instead("weight.largest == -kInfinity", "false"),
        "the LSE replaces a part's too early": without("sync_block();"),
    },
    "kernels/finish.hpp": {
        "a replay beyond the captured rows": instead("step.num_tokens <= call.token_axis", "true"),
        "padding is not cleared": without("fill(call, request, token, 0, -kInfinity);"),
    },
    "kernels/cache_rows.hpp": {"slot -1 is written": instead("slot >= 0", "slot >= -1")},
    "cache_rows.cpp": {
        "repeated slots race": without("slots[sorted[next - 1].second] = -1;"),
    },
    "schedule.cpp": {
        "splits follow from the batch": (
            "most_splits(shape, ceil_div(rows, item_rows), length)",
            "most_splits(shape, PLANTED ? std::ssize(batch.requests) : ceil_div(rows, item_rows),"
            "length)",
        ),
        "too little room for pages": instead(
            "rules.max_kv_len / std::max<int64_t>(page_size_, 1) + 2",
            "rules.max_kv_len / page_size_ + 1",
        ),
    },
    "plan.cpp": {
        "a graph keeps the grids of its first step": instead(
            "launch(*capacity_, true)", "launch(current_.sizes(), true)"
        ),
    },
    "workspace.cpp": {
        "pinned memory is reused too early": without("runtime::wait_for(uploaded_);"),
    },
    "workspace.hpp": {
        "streams are not ordered": without("runtime::queue_after(last_use_, queue.stream());"),
    },
    "queue.hpp": {
        "the caller's stream is ignored": instead("ScopedStream::current()", "nullptr"),
        "the current GPU is not restored": without("runtime::set_device(before_);"),
    },
}
NAMES = [name for faults in FAULTS.values() for name in faults]


def replace_once(text, old, new):
    pattern = r"\s+".join(map(re.escape, old.split()))
    text, count = re.subn(pattern, lambda _: new, text)
    assert count == 1, f"{old!r} occurs {count} times"
    return text


def plant(folder):
    for source in SOURCE.rglob("*.?pp"):
        name, text = str(source.relative_to(SOURCE)), source.read_text()
        for fault, (old, new) in FAULTS.get(name, {}).items():
            text = replace_once(text, old, new.replace("PLANTED", f"planted({NAMES.index(fault)})"))
        if name == "backend.cpp":
            text = replace_once(text, "fault_ = self", "if (!skips_self_check()) fault_ = self")
        target = Path(folder, "cuda", name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text)
    Path(folder, "switches.hpp").write_text(SWITCHES)


def first_failure(program, fault, tests, **variables):
    """The test that fails or ends the process, if any does."""
    result = subprocess.run(
        [program, "--gtest_fail_fast", f"--gtest_filter={tests}"],
        env=os.environ | {"SPLITFUSE_FAULT": str(fault)} | variables,
        capture_output=True,
        text=True,
    )
    if result.returncode == 0:
        return None
    started = re.findall(r"\[ RUN +\] (\S+)", result.stdout)
    failed = re.findall(r"\[ +FAILED +\] (\w+\.\w+)", result.stdout)
    return failed[0] if failed else started[-1]


def run(program):
    def in_tests(fault):
        """The self-check would catch many faults first, and so hide whether the tests do."""
        return first_failure(program, fault, "-SelfCheck.*", SPLITFUSE_NO_SELF_CHECK="1")

    def in_self_check(fault):
        return first_failure(program, fault, "SelfCheck.PassesOnASoundGpu")

    assert in_tests(-1) is None and in_self_check(-1) is None, "the tests fail with no fault"
    caught = 0
    for fault, name in enumerate(NAMES):
        test = in_tests(fault)
        caught += test is not None
        also = ", and the self-check" if in_self_check(fault) else ""
        print(f"{name}: {test or 'MISSED'}{also}", flush=True)
    print(f"The tests caught {caught} of {len(NAMES)} faults.")
    sys.exit(caught != len(NAMES))


if __name__ == "__main__":
    {"plant": plant, "run": run}[sys.argv[1]](sys.argv[2])
