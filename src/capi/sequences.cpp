#include "splitfuse/sequences.hpp"

#include "capi/arguments.hpp"
#include "capi/handles.hpp"

namespace sf = splitfuse;
namespace capi = splitfuse::detail::capi;
using capi::from_c, capi::guarded, capi::optional_from_c, capi::required, capi::returning;

struct splitfuse_sequences : sf::Sequences {};

namespace {

template <class Handle>
Handle& held(Handle* sequences) {
  return required("sequences", sequences);
}

sf::SequencesOptions options_of(const splitfuse_sequences_options* options) {
  const auto given = capi::read_struct("options", options);
  const sf::SequencesOptions usual;
  return {
      .window = optional_from_c("window", given.window),
      .max_rollback = given.max_rollback,
      .shard = from_c(given.shard),
      .conv_width = optional_from_c("conv_width", given.conv_width).value_or(usual.conv_width),
      .num_state_rows = given.num_state_rows,
      .state_interval =
          optional_from_c("state_interval", given.state_interval).value_or(usual.state_interval)};
}

}  // namespace

splitfuse_status splitfuse_sequences_create(int64_t num_pages, int64_t page_size,
                                            const splitfuse_sequences_options* options,
                                            splitfuse_sequences** sequences) {
  return returning("sequences", sequences, [&] {
    return new splitfuse_sequences{sf::Sequences(num_pages, page_size, options_of(options))};
  });
}

splitfuse_status splitfuse_sequences_copy(const splitfuse_sequences* sequences,
                                          splitfuse_sequences** copy) {
  return returning("copy", copy, [&] { return new splitfuse_sequences(held(sequences)); });
}

void splitfuse_sequences_destroy(splitfuse_sequences* sequences) { delete sequences; }

splitfuse_status splitfuse_sequences_add(splitfuse_sequences* sequences,
                                         const splitfuse_view* prompt, int64_t* id) {
  return returning("id", id, [&] { return held(sequences).add(from_c("prompt", prompt)); });
}

splitfuse_status splitfuse_sequences_fork(splitfuse_sequences* sequences, int64_t id,
                                          const int64_t* length, int64_t* new_id) {
  return returning("new_id", new_id,
                   [&] { return held(sequences).fork(id, optional_from_c(length)); });
}

splitfuse_status splitfuse_sequences_truncate(splitfuse_sequences* sequences, int64_t id,
                                              int64_t length) {
  return guarded([&] { held(sequences).truncate(id, length); });
}

splitfuse_status splitfuse_sequences_free(splitfuse_sequences* sequences, int64_t id) {
  return guarded([&] { held(sequences).free(id); });
}

splitfuse_status splitfuse_sequences_extend(splitfuse_sequences* sequences,
                                            const splitfuse_view* ids, const splitfuse_view* q_lens,
                                            const splitfuse_view* parents, splitfuse_step* step) {
  return guarded([&] {
    held(sequences).extend(from_c("ids", ids), from_c("q_lens", q_lens), from_c("parents", parents),
                           required("step", step));
  });
}

splitfuse_status splitfuse_sequences_fits(const splitfuse_sequences* sequences,
                                          const splitfuse_view* ids, const splitfuse_view* q_lens,
                                          const splitfuse_view* parents, bool* fits) {
  return returning("fits", fits, [&] {
    return held(sequences).fits(from_c("ids", ids), from_c("q_lens", q_lens),
                                from_c("parents", parents));
  });
}

splitfuse_status splitfuse_sequences_accept(splitfuse_sequences* sequences,
                                            const splitfuse_view* ids,
                                            const splitfuse_view* last_tokens,
                                            splitfuse_slot_copies* copies) {
  return returning<sf::SlotCopies>("copies", copies, [&] {
    return held(sequences).accept(from_c("ids", ids), from_c("last_tokens", last_tokens));
  });
}

splitfuse_status splitfuse_sequences_keep_prefix(splitfuse_sequences* sequences, int64_t id,
                                                 const splitfuse_view* tokens) {
  return guarded([&] { held(sequences).keep_prefix(id, from_c("tokens", tokens)); });
}

splitfuse_status splitfuse_sequences_find_prefix(const splitfuse_sequences* sequences,
                                                 const splitfuse_view* prompt, int64_t* length) {
  return returning("length", length,
                   [&] { return held(sequences).find_prefix(from_c("prompt", prompt)); });
}

splitfuse_status splitfuse_sequences_drop_prefixes(splitfuse_sequences* sequences) {
  return guarded([&] { held(sequences).drop_prefixes(); });
}

splitfuse_status splitfuse_sequences_grow(splitfuse_sequences* sequences, int64_t num_pages) {
  return guarded([&] { held(sequences).grow(num_pages); });
}

splitfuse_status splitfuse_sequences_contains(const splitfuse_sequences* sequences, int64_t id,
                                              bool* contains) {
  return returning("contains", contains, [&] { return held(sequences).contains(id); });
}

splitfuse_status splitfuse_sequences_length(const splitfuse_sequences* sequences, int64_t id,
                                            int64_t* length) {
  return returning("length", length, [&] { return held(sequences).length(id); });
}

splitfuse_status splitfuse_sequences_resumable_length(const splitfuse_sequences* sequences,
                                                      int64_t id, int64_t length,
                                                      int64_t* resumable_length) {
  return returning("resumable_length", resumable_length,
                   [&] { return held(sequences).resumable_length(id, length); });
}

splitfuse_status splitfuse_sequences_num_held_pages(const splitfuse_sequences* sequences,
                                                    int64_t id, int64_t* count) {
  return returning("count", count, [&] { return held(sequences).num_held_pages(id); });
}

splitfuse_status splitfuse_sequences_num_sequences(const splitfuse_sequences* sequences,
                                                   int64_t* count) {
  return returning("count", count, [&] { return held(sequences).num_sequences(); });
}

splitfuse_status splitfuse_sequences_num_pages(const splitfuse_sequences* sequences,
                                               int64_t* count) {
  return returning("count", count, [&] { return held(sequences).num_pages(); });
}

splitfuse_status splitfuse_sequences_page_size(const splitfuse_sequences* sequences,
                                               int64_t* page_size) {
  return returning("page_size", page_size, [&] { return held(sequences).page_size(); });
}

splitfuse_status splitfuse_sequences_num_free_pages(const splitfuse_sequences* sequences,
                                                    int64_t* count) {
  return returning("count", count, [&] { return held(sequences).num_free_pages(); });
}

splitfuse_status splitfuse_sequences_num_free_state_rows(const splitfuse_sequences* sequences,
                                                         int64_t* count) {
  return returning("count", count, [&] { return held(sequences).num_free_state_rows(); });
}
