#include "damage.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "support/case.hpp"

namespace splitfuse::test {
namespace {

int64_t draw_integer(Random& random, int64_t near) {
  const int64_t nudge = random.between(-2, 2);
  if (random.one_in(2)) return random.one_in(2) ? near / 2 + nudge : random.between(-3, 250);
  if (random.one_in(2)) return static_cast<int64_t>(static_cast<uint64_t>(near) + nudge);
  return nudge + random.pick<int64_t>({0, 1 << 16, limits::kMaxTokens, limits::kMaxLength,
                                       -limits::kMaxLength, INT32_MAX, INT32_MIN, int64_t{1} << 32,
                                       int64_t{1} << 62, INT64_MAX - 2, INT64_MIN + 2});
}

std::optional<int64_t> draw_optional(Random& random) {
  if (random.one_in(4)) return std::nullopt;
  return draw_integer(random, 1);
}

/// Never a wider type, other floats of the same bits, or indices, which further damage would write.
DType wrong_type(DType dtype, Random& random) {
  using enum DType;
  if (dtype == kInt64) return random.pick({kInt32, kFloat32, kBool});
  if (dtype == kInt32) return random.pick({kInt8, kBool});
  return dtype == kBool ? kInt8 : random.pick({kBool, static_cast<DType>(99)});
}

void change_an_integer(const ConstView& view, Random& random) {
  Index index{};
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] <= 0) return;
    index[axis] = random.between(0, view.shape[axis] - 1);
  }
  set_integer(writable(view), index, draw_integer(random, get_integer(view, index)));
}

void change_the_axes(ConstView& view, Random& random) {
  const int64_t axis = random.between(0, view.rank - 1);
  const int64_t other = random.between(0, view.rank - 1);
  int64_t& size = view.shape[axis];
  int64_t& stride = view.strides[axis];
  const int64_t choice = random.between(0, 6);
  if (choice == 0 && size > 0) {
    size = random.one_in(2) ? size - 1 : random.between(-1, size);
  } else if (choice == 1) {
    stride = 0;
    size += random.pick({0, 1, 7});
  } else if (choice == 2 && size > 0) {
    view.data += (size - 1) * stride * size_of(view.dtype);
    stride = -stride;
  } else if (choice == 3) {
    std::swap(size, view.shape[other]);
    std::swap(stride, view.strides[other]);
  } else if (choice == 4 && size > 0) {
    std::shift_left(view.shape.begin() + axis, view.shape.end(), 1);
    std::shift_left(view.strides.begin() + axis, view.strides.end(), 1);
    if (--view.rank == 0) view = {};
  } else if (choice == 5 && view.rank < View::kMaxRank) {
    std::shift_right(view.shape.begin() + axis, view.shape.end(), 1);
    std::shift_right(view.strides.begin() + axis, view.strides.end(), 1);
    size = 1;
    ++view.rank;
  } else if (choice == 6) {
    stride /= 2;
  }
}

void damage_an_option(Call& call, Random& random) {
  Shard& shard = call.batch.shard;
  PlanOptions& plan = call.plan;
  const int64_t choice = random.between(0, 6);
  if (choice == 0) {
    int64_t* field = random.pick({&shard.index, &shard.count, &shard.interleave});
    *field = draw_integer(random, *field);
  } else if (choice == 1) {
    plan.window = draw_integer(random, 1);
  } else if (choice == 2) {
    const std::optional<int64_t> left = draw_optional(random);
    plan.window = {left, draw_optional(random)};
  } else if (choice == 3) {
    // A large capacity within the limits is simply taken, and would only measure the machine.
    const auto capacity = random.pick<int64_t>({-1, 0, 1, 3, 50, 1000, INT32_MAX, INT64_MAX});
    *random.pick({&plan.max_requests, &plan.max_tokens, &plan.max_kv_len}) = capacity;
  } else if (choice == 4) {
    const float number = random.pick({0.0F, -0.05F, 1e-20F, 0.1F, INFINITY, NAN});
    *random.pick({&call.run.scale, &call.run.softcap}) = number;
  } else if (choice == 5) {
    bool* flag = random.pick({&plan.causal.all, &plan.separate_new_kv, &plan.share_prefixes});
    *flag = !*flag;
  } else {
    call.wrap.layout = call.wrap.layout == Layout::kHND ? Layout::kNHD : Layout::kHND;
  }
}

}  // namespace

void damage(ConstView& view, Random& random) {
  if (!view || view.dtype > DType::kInt64) return;
  const bool integers = view.dtype == DType::kInt32 || view.dtype == DType::kInt64;
  const int64_t choice = random.between(0, integers ? 23 : 7);
  if (choice == 0) {
    view = {};
  } else if (choice == 1) {
    view.dtype = wrong_type(view.dtype, random);
  } else if (choice < 8) {
    change_the_axes(view, random);
  } else {
    change_an_integer(view, random);
  }
}

void damage(View& view, Random& random) {
  ConstView same = view;
  damage(same, random);
  view = writable(same);
}

void damage(Call& call, Random& random) {
  Batch& batch = call.batch;
  RunOptions& run = call.run;
  WrapOptions& wrap = call.wrap;
  const int64_t choice = random.between(0, 7);
  if (choice < 3) {
    damage(*random.pick({&batch.q_lens, &batch.kv_lens, &batch.page_table, &batch.q_starts,
                         &batch.kv_offsets, &batch.parents, &call.plan.causal.per_request}),
           random);
  } else if (choice < 5) {
    damage(
        *random.pick({&call.q, &run.q_rope, &run.new_keys, &run.new_values, &run.sink_keys,
                      &run.sink_values, &run.sink_logits, &run.alibi_slopes, &run.mask, &run.bias,
                      &wrap.key_rope, &wrap.key_quantization.scale, &wrap.key_quantization.offset,
                      &wrap.value_quantization.scale, &wrap.value_quantization.offset}),
        random);
  } else if (choice == 5) {
    damage(*random.pick({&call.keys, &call.values, &call.out, &run.lse}), random);
  } else {
    damage_an_option(call, random);
  }
}

}  // namespace splitfuse::test
