#include "splitfuse/convolution.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "batch/query_ranges.hpp"
#include "core/arithmetic.hpp"
#include "core/arrays.hpp"
#include "core/require.hpp"
#include "core/tasks.hpp"
#include "kernel/convolution_row.hpp"
#include "kernel/kernels.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse {
namespace {

template <class Byte>
Byte* row_of(const BasicView<Byte>& view, int64_t row) {
  return view.data + row * view.strides[0] * size_of(view.dtype);
}

/// The inputs that a step reads, each linked to the one before it: a token to its parent, and a
/// request's first tokens to its state rows. So chunks, chains and trees are all the same walk.
/// It is a checked copy of the caller's indices, which may change while the threads run.
struct Inputs {
  static constexpr int64_t kNone = -1;

  struct Link {
    const std::byte* data = nullptr;
    int64_t previous = kNone;
    int64_t position = 0;
  };
  struct Save {
    const std::byte* source = nullptr;
    std::byte* target = nullptr;
  };

  int64_t num_tokens = 0;
  std::vector<Link> links;  ///< The tokens in order, then the state rows.
  std::vector<Save> saves;
};

void check_arrays(const ConstView& x, const ConstView& weight, const View& state, const View& out) {
  require_shape("x", x, "tokens, channels", {kAnySize, kAnySize});
  require_float("x", x);
  require_rows("x", x);
  const int64_t channels = x.shape[1];
  require(channels > 0, "x has shape {}, but must have at least one channel", x);
  require_shape("weight", weight, "width, channels", {kAnySize, channels});
  require_range("the width of weight", weight.shape[0], 1, limits::kMaxConvWidth);
  require_float("weight", weight);
  require_rows("weight", weight);

  require_shape("out", out, "tokens, channels", {x.shape[0], channels});
  if (state) require_shape("state", state, "rows, channels", {kAnySize, channels});
  for (const auto& [name, written] : {std::pair("out", out), std::pair("state", state)}) {
    if (!written) continue;
    require_dtype(name, written, x.dtype);
    require_rows(name, written);
    require_writable(name, written);
    require_apart(name, written, "x", x);
    require_apart(name, written, "weight", weight);
  }
  require_apart("out", out, "state", state);
}

/// Links the state rows before a request's first token, and returns the last of them.
int64_t link_state(const View& state, const Indices& reads, int64_t request, int64_t start,
                   int64_t history, Inputs& inputs) {
  int64_t last = Inputs::kNone;
  for (int64_t position = std::max<int64_t>(0, start - history); position < start; ++position) {
    require(static_cast<bool>(reads),
            "request {} starts at position {}, so state and reads must give the inputs before it",
            request, start);
    const int64_t column = position - (start - history);
    const int64_t row = reads.at(request, column);
    require(0 <= row && row < state.shape[0],
            "reads[{}][{}] is {}, but must name which of the {} rows of state holds position {}",
            request, column, row, state.shape[0], position);
    inputs.links.push_back({row_of(state, row), last, position});
    last = std::ssize(inputs.links) - 1;
  }
  return last;
}

void link_inputs(const ConstView& x, const Batch& batch, const ConvolutionState& state,
                 int64_t history, Inputs& inputs) {
  const QueryRanges queries(batch);
  const int64_t total = batch.num_tokens();
  require_range("the sum of q_lens", total, 0, limits::kMaxTokens);
  require(total <= x.shape[0], "x has {} rows, but the batch has {} tokens", x.shape[0], total);
  Indices parents;
  Indices reads;
  if (batch.parents) parents = Indices("parents", batch.parents, "tokens", {total});
  if (state.reads) {
    reads = Indices("reads", state.reads, "requests, width - 1", {queries.size(), history});
  }

  inputs.links.resize(total);
  int64_t first = 0;
  for (int64_t request = 0; request < queries.size(); ++request) {
    const auto [start, q_len] = queries[request];
    if (q_len == 0) continue;
    require(first + q_len <= total, "q_lens changed during the call");
    const int64_t context = link_state(state.rows, reads, request, start, history, inputs);
    for (int64_t token = 0; token < q_len; ++token) {
      const int64_t parent = parents ? parents.checked(first + token, -1, token - 1) : token - 1;
      inputs.links[first + token] = {
          .data = row_of(x, first + token),
          .previous = parent < 0 ? context : first + parent,
          .position = parent < 0 ? start : inputs.links[first + parent].position + 1};
    }
    first += q_len;
  }
  inputs.num_tokens = first;
}

void list_saves(const ConvolutionState& state, Inputs& inputs) {
  inputs.saves.clear();
  if (!state.writes) return;
  const Indices writes("writes", state.writes, "tokens", {kAnySize});
  require(writes.size() >= inputs.num_tokens, "writes has {} entries, but the batch has {} tokens",
          writes.size(), inputs.num_tokens);
  for (int64_t token = 0; token < inputs.num_tokens; ++token) {
    const int64_t row = writes.checked(token, -1, state.rows.shape[0] - 1);
    if (row >= 0) inputs.saves.push_back({inputs.links[token].data, row_of(state.rows, row)});
  }
}

void compute(const Inputs& inputs, const ConstView& weight, const View& out,
             const ConvolutionOptions& options) {
  const Kernels& code = kernels();
  const int64_t width = weight.shape[0];
  const int64_t channels = out.shape[1];
  run_ranges(out.shape[0], 2 * channels * size_of(out.dtype), [&](int64_t begin, int64_t end) {
    std::array<ConvolutionRow::Term, limits::kMaxConvWidth> terms;
    for (int64_t token = begin; token < end; ++token) {
      // Pad rows, whether past the batch or left of position 0, sum nothing.
      const int64_t position = token < inputs.num_tokens ? inputs.links[token].position : -1;
      int64_t count = std::clamp<int64_t>(position + 1, 0, width);
      if (options.zero_start && count < width) count = 0;
      for (int64_t back = 0, link = token; back < count; ++back) {
        terms[back] = {inputs.links[link].data, row_of(weight, width - 1 - back)};
        link = inputs.links[link].previous;
      }
      code.convolve_row(
          {.terms = {terms.data(), static_cast<size_t>(count)},
           .residual = options.residual && position >= 0 ? inputs.links[token].data : nullptr,
           .out = row_of(out, token),
           .channels = channels,
           .dtype = out.dtype,
           .weight_dtype = weight.dtype});
    }
  });
}

/// Threads divide the channels and not the tokens, so that of two writes to a row the last stays.
void save(const Inputs& inputs, int64_t row_bytes) {
  constexpr int64_t kBlock = 1024;
  const int64_t block_bytes = kBlock * std::ssize(inputs.saves);
  run_ranges(ceil_div(row_bytes, kBlock), block_bytes, [&](int64_t begin, int64_t end) {
    const int64_t offset = begin * kBlock;
    const int64_t count = std::min(end * kBlock, row_bytes) - offset;
    for (const auto [source, target] : inputs.saves) {
      std::memcpy(target + offset, source + offset, count);
    }
  });
}

}  // namespace

void convolve(const ConstView& x, const ConstView& weight, const Batch& batch,
              const ConvolutionState& state, const View& out, const ConvolutionOptions& options) {
  check_arrays(x, weight, state.rows, out);
  require(state.rows || (!state.reads && !state.writes), "state is required with reads or writes");

  // Reused from call to call. It is taken out meanwhile, since a host's parallel-for may run
  // another call on this thread while this one waits.
  thread_local Inputs spare;
  Inputs inputs = std::move(spare);
  link_inputs(x, batch, state, weight.shape[0] - 1, inputs);
  list_saves(state, inputs);
  compute(inputs, weight, out, options);
  save(inputs, x.shape[1] * size_of(x.dtype));
  spare = std::move(inputs);
}

void convolve(const ConstView& x, const ConstView& weight, const Step& step, const View& state_rows,
              const View& out, const ConvolutionOptions& options) {
  require_shape("weight", weight, "width, channels", {kAnySize, kAnySize});
  require(weight.shape[0] == step.conv_width,
          "weight has {} taps, but the step comes from Sequences with a conv_width of {}",
          weight.shape[0], step.conv_width);
  if (step.conv_width == 1) return convolve(x, weight, step.batch(), {state_rows}, out, options);

  require(static_cast<bool>(state_rows), "state is required: later steps read what this one saves");
  const int64_t history = step.conv_width - 1;
  const ConstView reads(step.state_reads.data(), {std::ssize(step.state_reads) / history, history});
  convolve(x, weight, step.batch(), {state_rows, reads, step.state_writes}, out, options);
}

}  // namespace splitfuse
