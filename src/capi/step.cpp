// The handles that own what `Sequences` returns.

#include "capi/arguments.hpp"
#include "capi/handles.hpp"

namespace sf = splitfuse;
namespace capi = splitfuse::detail::capi;
using capi::guarded, capi::required, capi::returning, capi::to_c, capi::write_struct;

splitfuse_status splitfuse_step_create(splitfuse_step** step) {
  return returning("step", step, [] { return new splitfuse_step{}; });
}

void splitfuse_step_destroy(splitfuse_step* step) { delete step; }

splitfuse_status splitfuse_step_get_batch(const splitfuse_step* step, splitfuse_batch* batch) {
  return guarded([&] { write_struct("batch", to_c(required("step", step).batch()), batch); });
}

splitfuse_status splitfuse_step_get_arrays(const splitfuse_step* step,
                                           splitfuse_step_arrays* arrays) {
  return guarded([&] {
    const sf::Step& held = required("step", step);
    const bool has_state = held.conv_width > 1;
    const sf::ConstView reads(held.state_reads.data(),
                              {std::ssize(held.q_lens), held.conv_width - 1});
    const splitfuse_step_arrays views{
        .struct_size = sizeof(views),
        .positions = to_c(held.positions),
        .slots = to_c(held.slots),
        .page_copy_sources = to_c(held.page_copies.sources),
        .page_copy_targets = to_c(held.page_copies.targets),
        .state_reads = to_c(has_state ? reads : sf::ConstView()),
        .state_writes = to_c(has_state ? held.state_writes : sf::ConstView())};
    write_struct("arrays", views, arrays);
  });
}

splitfuse_status splitfuse_slot_copies_create(splitfuse_slot_copies** copies) {
  return returning("copies", copies, [] { return new splitfuse_slot_copies{}; });
}

void splitfuse_slot_copies_destroy(splitfuse_slot_copies* copies) { delete copies; }

splitfuse_status splitfuse_slot_copies_get_arrays(const splitfuse_slot_copies* copies,
                                                  splitfuse_slot_copy_arrays* arrays) {
  return guarded([&] {
    const sf::SlotCopies& held = required("copies", copies);
    const splitfuse_slot_copy_arrays views{.struct_size = sizeof(views),
                                           .sources = to_c(held.sources),
                                           .targets = to_c(held.targets),
                                           .source_shards = to_c(held.source_shards),
                                           .target_shards = to_c(held.target_shards)};
    write_struct("arrays", views, arrays);
  });
}
