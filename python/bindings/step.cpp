#include "splitfuse/step.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "batch.hpp"
#include "pickling.hpp"
#include "splitfuse/replay.hpp"

namespace splitfuse::python {
namespace {

using Integers = Annotated<"numpy.typing.NDArray[numpy.int64]">;

/// A NumPy view of a member of `owner`, which it keeps alive. Python cannot resize the members.
template <class Owner, class T>
nb::object view_of(const Owner& owner, std::vector<T>& items, std::initializer_list<size_t> shape) {
  return nb::cast(nb::ndarray<nb::numpy, T>(items.data(), shape, nb::find(owner)));
}

template <class Owner>
Integers flat_view_of(const Owner& owner, std::vector<int64_t>& items) {
  return view_of(owner, items, {items.size()});
}

template <class Owner, std::vector<int64_t> Owner::*kMember>
Integers member(Owner& owner) {
  return flat_view_of(owner, owner.*kMember);
}

Annotated<"numpy.typing.NDArray[numpy.int32]"> table_of(Step& step) {
  return view_of(step, step.page_table,
                 {step.q_lens.size(), static_cast<size_t>(step.table_width)});
}

PyBatch batch_of(Step& step) {
  return {
      .q_lens = flat_view_of(step, step.q_lens),
      .kv_lens = flat_view_of(step, step.kv_lens),
      .page_table = table_of(step),
      .parents = step.parents.empty() ? nb::none() : nb::object(flat_view_of(step, step.parents)),
      .shard = step.shard};
}

void bind_slot_copies(nb::module_& module) {
  nb::class_<SlotCopies> type(
      module, "SlotCopies",
      "Pairs of slots, for `KVCache.copy_slots`.\n\n"
      "With shards a token may change ranks: every rank gets the same pairs, "
      "with -1 for a\nslot that lies on another, and the caller carries the "
      "token over.");
  def_pickle(type, [](SlotCopies& self) {
    return std::tie(self.sources, self.targets, self.source_shards, self.target_shards);
  });
  type.def_prop_ro("sources", &member<SlotCopies, &SlotCopies::sources>)
      .def_prop_ro("targets", &member<SlotCopies, &SlotCopies::targets>)
      .def_prop_ro("source_shards", &member<SlotCopies, &SlotCopies::source_shards>)
      .def_prop_ro("target_shards", &member<SlotCopies, &SlotCopies::target_shards>)
      .def("__repr__", [](const SlotCopies& self) {
        return nb::str("SlotCopies(sources={}, targets={})").format(self.sources, self.targets);
      });
}

}  // namespace

void bind_step(nb::module_& module) {
  bind_slot_copies(module);
  nb::class_<Step> type(module, "Step",
                        "What every layer needs for one step of `Sequences`.\n\n"
                        "A layer copies `page_copies`, writes K and V to `slots`, and attends with "
                        "`batch`.\nSteps share no arrays, so several may exist at once.");
  def_pickle(type, [](Step& self) {
    return std::tie(self.q_lens, self.kv_lens, self.page_table, self.table_width, self.parents,
                    self.shard, self.positions, self.slots, self.page_copies.sources,
                    self.page_copies.targets, self.state_reads, self.state_writes, self.conv_width);
  });
  type.def_prop_ro("batch", &batch_of)
      .def_prop_ro("page_table", &table_of,
                   "[requests, width], with -1 behind the window and past the end.")
      .def_prop_ro("positions", &member<Step, &Step::positions>,
                   "[tokens]. A draft in a tree follows its parent.")
      .def_prop_ro("slots", &member<Step, &Step::slots>,
                   "[tokens], with -1 for the tokens of other shards.")
      .def_prop_ro(
          "page_copies",
          [](Step& self) -> nb::typed<nb::tuple, Integers, Integers> {
            return nb::make_tuple(flat_view_of(self, self.page_copies.sources),
                                  flat_view_of(self, self.page_copies.targets));
          },
          "(sources, targets), for `KVCache.copy_pages`.")
      .def_prop_ro(
          "state_reads",
          [](Step& self) -> Integers {
            return view_of(self, self.state_reads,
                           {self.q_lens.size(), static_cast<size_t>(self.conv_width - 1)});
          },
          "[requests, conv_width - 1], for `convolve`.")
      .def_prop_ro("state_writes", &member<Step, &Step::state_writes>, "[tokens], for `convolve`.")
      .def(
          "padded",
          [](Step step, int64_t num_tokens, std::optional<int64_t> num_requests) {
            pad(step, num_tokens, num_requests);
            return step;
          },
          "num_tokens"_a, "num_requests"_a = nb::none(),
          "A copy with more tokens, at position 0 and slot -1, and more requests, of length 0.")
      .def("__repr__", [](const Step& self) {
        return nb::str("Step(q_lens={}, kv_lens={})").format(self.q_lens, self.kv_lens);
      });
}

}  // namespace splitfuse::python
