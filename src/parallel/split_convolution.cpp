#include "parallel/split_convolution.hpp"

#include <algorithm>

#include "core/arrays.hpp"
#include "parallel/rows.hpp"

namespace splitfuse::detail::parallel {
namespace {

/// The positions whose inputs a convolution needs before `positions`.
Interval border_of(Interval positions, int64_t history) {
  if (positions.empty()) return {};
  return overlap({positions.begin - history, positions.begin}, {0, positions.end});
}

}  // namespace

void SplitConvolution::prepare(const StepLayout& layout, const Arguments& arguments,
                               SharedArguments& shared) {
  const auto& [x, weight, state, out, options] = arguments;
  require_shape("x", x, "rows, channels", {kAnySize, kAnySize});
  layout.require_all_rows("x", x);
  const ConstView none(static_cast<const int64_t*>(nullptr), {0});
  require_shape("out", out, "rows, channels", {x.shape[0], x.shape[1]});
  require_rows("x", x);
  require_rows("out", out);
  require_writable("out", out);
  require_apart("out", out, "x", x);
  require_valid("weight", weight);
  require_apart("out", out, "weight", weight);
  convolve(x.slice(0, 0, 0), weight, {.q_lens = none, .kv_lens = none}, {}, out.slice(0, 0, 0),
           options);  // Without tokens it only checks.
  history_ = weight.shape[0] - 1;

  if (state.rows) {
    require_shape("state", state.rows, "rows, channels", {kAnySize, x.shape[1]});
    require_dtype("state", state.rows, x.dtype);
    require_rows("state", state.rows);
    require_writable("state", state.rows);
    require_apart("out", out, "state", state.rows);
  }
  const int64_t last_row = state.rows ? state.rows.shape[0] - 1 : -1;
  Indices reads;
  if (state.reads) {
    reads = Indices("reads", state.reads, "requests, width - 1",
                    {std::ssize(layout.requests()), history_});
  }
  remembered_.clear();
  first_remembered_.clear();
  for (const RequestLayout& request : layout.requests()) {
    first_remembered_.push_back(std::ssize(remembered_));
    const Interval border = border_of(request.queries(), history_);
    require(border.empty() || (state.rows && reads),
            "request {} starts at position {}, so it needs a state and reads", request.index,
            border.end);
    for (int64_t position = border.begin; position < border.end; ++position) {
      const int64_t column = history_ - (border.end - position);
      const int64_t row = reads.at(request.index, column);
      require(0 <= row && row <= last_row, "reads[{}, {}] is {}, but must be from 0 to {}",
              request.index, column, row, last_row);
      remembered_.push_back(row);
    }
  }

  written_tokens_.clear();
  written_rows_.clear();
  Digest written;
  if (state.writes) {
    const Indices writes("writes", state.writes, "tokens", {kAnySize});
    require(writes.size() >= layout.num_tokens(),
            "writes has {} entries, but the batch has {} tokens", writes.size(),
            layout.num_tokens());
    for (int64_t token = 0; token < layout.num_tokens(); ++token) {
      const int64_t row = writes.checked(token, -1, last_row);
      if (row < 0) continue;
      written_tokens_.push_back(token);
      written_rows_.push_back(row);
      written.add(token);
    }
  }
  shared.add("the channels of x", x.shape[1]);
  shared.add("the type of x", Digest().add(static_cast<int64_t>(x.dtype)));
  shared.add("the width of weight", weight.shape[0]);
  shared.add("residual", options.residual ? 1 : 0);
  shared.add("zero_start", options.zero_start ? 1 : 0);
  shared.add("which tokens have writes", written);
}

/// The new tokens just before each of its chunks, and then those that go into the state.
void SplitConvolution::list_wishes(const StepLayout& layout, int64_t pcp_index,
                                   std::vector<int64_t>& tokens) const {
  for (const RequestLayout& request : layout.requests()) {
    for (const Chunk& chunk : layout.chunks(request, pcp_index)) {
      const Interval border = overlap(border_of(chunk.positions, history_), request.queries());
      for (int64_t position = border.begin; position < border.end; ++position) {
        tokens.push_back(request.token_at(position));
      }
    }
  }
  tokens.insert(tokens.end(), written_tokens_.begin(), written_tokens_.end());
}

/// A request whose tokens form a chain, and which reads nothing yet.
void SplitConvolution::add_request(int64_t q_len, int64_t q_start) {
  q_lens_.push_back(q_len);
  q_starts_.push_back(q_start);
  for (int64_t token = 0; token < q_len; ++token) parents_.push_back(token - 1);
  reads_.resize(reads_.size() + history_, -1);
}

void SplitConvolution::plan_chunks(const StepLayout& layout) {
  for (auto* list : {&q_lens_, &q_starts_, &parents_, &reads_}) list->clear();
  int64_t next_fetched = std::ssize(remembered_);
  for (const RequestLayout& request : layout.requests()) {
    const Interval remembered = border_of(request.queries(), history_);
    for (const Chunk& chunk : layout.chunks(request, layout.place().p)) {
      if (chunk.positions.empty()) continue;
      const int64_t num_pads = chunk.first_row - std::ssize(parents_);
      if (num_pads > 0) add_request(num_pads, 0);
      add_request(chunk.positions.size(), chunk.positions.begin);
      if (request.route == Route::kWhole && !layout.parents().empty()) {
        std::ranges::copy(layout.parents().subspan(request.first_token, request.q_len),
                          parents_.end() - request.q_len);
      }
      const Interval border = border_of(chunk.positions, history_);
      for (int64_t position = border.begin; position < border.end; ++position) {
        reads_[std::ssize(reads_) - (border.end - position)] =
            remembered.contains(position)
                ? first_remembered_[request.index] + position - remembered.begin
                : next_fetched++;
      }
    }
  }
}

void SplitConvolution::run(const StepLayout& layout, const Arguments& arguments,
                           TokenFetch& fetch) {
  const auto& [x, weight, state, out, options] = arguments;
  const auto wishes = [&](int64_t pcp_index, std::vector<int64_t>& tokens) {
    list_wishes(layout, pcp_index, tokens);
  };
  wishes_.clear();
  wishes(layout.place().p, wishes_);
  const int64_t num_remembered = std::ssize(remembered_);
  const int64_t num_inputs = num_remembered + std::ssize(wishes_);
  const View inputs = reserve_rows(inputs_, num_inputs, x);
  copy_rows(state.rows, remembered_, inputs, {});
  fetch.run(layout, x, std::cref(wishes), inputs.slice(0, num_remembered, num_inputs));

  plan_chunks(layout);
  Batch chunks{.q_lens = q_lens_, .kv_lens = q_lens_, .q_starts = q_starts_};
  if (!layout.parents().empty()) chunks.parents = parents_;
  convolve(x, weight, chunks,
           {.rows = inputs, .reads = {reads_.data(), {std::ssize(q_lens_), history_}}}, out,
           options);
  const std::span<const int64_t> row_tokens = layout.row_tokens();
  for (int64_t row = 0; row < std::ssize(row_tokens); ++row) {
    if (row_tokens[row] < 0) zero_rows(out.slice(0, row, row + 1));
  }

  // One after another, so that of two tokens with the same row the later stays.
  int64_t input = num_inputs - std::ssize(written_rows_);
  for (const int64_t row : written_rows_) {
    copy_array(inputs.slice(0, input, input + 1), state.rows.slice(0, row, row + 1));
    ++input;
  }
}

}  // namespace splitfuse::detail::parallel
