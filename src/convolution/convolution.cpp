#include "splitfuse/convolution.hpp"

#include <algorithm>
#include <utility>

#include "batch/query_ranges.hpp"
#include "cpu/backend.hpp"

namespace splitfuse {
namespace {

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
                   int64_t history, ConvolutionInputs& inputs) {
  int64_t last = ConvolutionInputs::kNone;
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
                 int64_t history, ConvolutionInputs& inputs) {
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

void list_saves(const ConvolutionState& state, ConvolutionInputs& inputs) {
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

}  // namespace

void convolve(const ConstView& x, const ConstView& weight, const Batch& batch,
              const ConvolutionState& state, const View& out, const ConvolutionOptions& options) {
  check_arrays(x, weight, state.rows, out);
  require(state.rows || (!state.reads && !state.writes), "state is required with reads or writes");

  // Reused from call to call. It is taken out meanwhile, since a host's parallel-for may run
  // another call on this thread while this one waits.
  thread_local ConvolutionInputs spare;
  ConvolutionInputs inputs = std::move(spare);
  link_inputs(x, batch, state, weight.shape[0] - 1, inputs);
  list_saves(state, inputs);
  CpuBackend::instance().convolve(inputs, weight, out, options);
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
