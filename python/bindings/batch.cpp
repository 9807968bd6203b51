#include "batch.hpp"

#include "pickling.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse::python {
namespace {

void bind_shard(nb::module_& module) {
  nb::class_<Shard> type(
      module, "Shard",
      "One rank's share of every request's keys.\n\n"
      "Positions are dealt to `count` shards in runs of `interleave`, and a shard "
      "stores\nits keys densely and in order.");
  def_pickle(type, [](Shard& self) { return std::tie(self.index, self.count, self.interleave); });
  type.def(
          "__init__",
          [](Shard* self, int64_t index, int64_t count, int64_t interleave) {
            in_range("count", count, 1, limits::kMaxLength);
            in_range("interleave", interleave, 1, limits::kMaxLength);
            in_range("index", index, 0, count - 1);
            new (self) Shard{index, count, interleave};
          },
          "index"_a = 0, "count"_a = 1, "interleave"_a = 1)
      .def_ro("index", &Shard::index)
      .def_ro("count", &Shard::count)
      .def_ro("interleave", &Shard::interleave)
      .def(
          "owner",
          [](const Shard& self, int64_t position) {
            return self.owner(in_range("position", position, 0, limits::kMaxLength));
          },
          "position"_a, "The index of the shard that holds a position.")
      .def(
          "local_length",
          [](const Shard& self, int64_t length) {
            return self.local_length(in_range("length", length, 0, limits::kMaxLength));
          },
          "length"_a, "How many of the first `length` positions lie here.")
      .def(
          "position",
          [](const Shard& self, int64_t local_index) {
            return self.position(in_range("local_index", local_index, 0, limits::kMaxLength));
          },
          "local_index"_a, "The position of the key at a local index.")
      .def("__eq__", &equals<Shard>, "other"_a.none())
      .def("__hash__",
           [](const Shard& self) {
             return nb::hash(nb::make_tuple(self.index, self.count, self.interleave));
           })
      .def("__repr__", [](const Shard& self) {
        return nb::str("Shard(index={}, count={}, interleave={})")
            .format(self.index, self.count, self.interleave);
      });
}

template <nb::object PyBatch::*kMember, class Shown = ArrayArg>
Shown member(const PyBatch& batch) {
  return batch.*kMember;
}

ConstView view_of(const char* name, nb::handle array, CheckedTensor& checked) {
  if (const std::optional<ConstView> same = checked.view_of(name, array)) return *same;
  const ConstView view = Array::input(name, array).view();
  checked.keep(array, view);
  return view;
}

}  // namespace

Batch PyBatch::view() const {
  return {.q_lens = view_of("q_lens", q_lens, checked[0]),
          .kv_lens = view_of("kv_lens", kv_lens, checked[1]),
          .page_table = view_of("page_table", page_table, checked[2]),
          .q_starts = Array::input("q_starts", q_starts).view(),
          .kv_offsets = Array::input("kv_offsets", kv_offsets).view(),
          .parents = Array::input("parents", parents).view(),
          .shard = shard};
}

void bind_batch(nb::module_& module) {
  using OptionalArray = Annotated<"splitfuse._types.Array | None">;
  bind_shard(module);
  nb::class_<PyBatch> type(
      module, "Batch",
      "The requests of one step, in any order.\n\n"
      "A view of the caller's int32 or int64 arrays: a plan reads them when it is "
      "made or\nupdated. Lists become NumPy arrays. `kv_lens` count the new tokens.");
  def_pickle(type, [](PyBatch& self) {
    return std::tie(self.q_lens, self.kv_lens, self.page_table, self.q_starts, self.kv_offsets,
                    self.parents, self.shard);
  });
  type.def(
          "__init__",
          [](PyBatch* self, const IndicesArg& q_lens, const IndicesArg& kv_lens,
             const TableArg& page_table, const IndicesArg& q_starts, const IndicesArg& kv_offsets,
             const IndicesArg& parents, std::optional<Shard> shard) {
            new (self) PyBatch{.q_lens = Array::indices("q_lens", q_lens).object(),
                               .kv_lens = Array::indices("kv_lens", kv_lens).object(),
                               .page_table = Array::table("page_table", page_table).object(),
                               .q_starts = Array::indices("q_starts", q_starts).object(),
                               .kv_offsets = Array::indices("kv_offsets", kv_offsets).object(),
                               .parents = Array::indices("parents", parents).object(),
                               .shard = shard.value_or(Shard{})};
          },
          "q_lens"_a, "kv_lens"_a, "page_table"_a = nb::none(), nb::kw_only(),
          "q_starts"_a = nb::none(), "kv_offsets"_a = nb::none(), "parents"_a = nb::none(),
          "shard"_a = nb::none())
      .def_prop_ro("q_lens", &member<&PyBatch::q_lens>)
      .def_prop_ro("kv_lens", &member<&PyBatch::kv_lens>)
      .def_prop_ro("page_table", &member<&PyBatch::page_table, OptionalArray>)
      .def_prop_ro("q_starts", &member<&PyBatch::q_starts, OptionalArray>)
      .def_prop_ro("kv_offsets", &member<&PyBatch::kv_offsets, OptionalArray>)
      .def_prop_ro("parents", &member<&PyBatch::parents, OptionalArray>)
      .def_prop_ro("shard", [](const PyBatch& self) { return self.shard; })
      .def_prop_ro("num_requests", [](const PyBatch& self) { return self.view().num_requests(); })
      .def_prop_ro(
          "num_tokens", [](const PyBatch& self) { return self.view().num_tokens(); },
          "The sum of `q_lens`.")
      .def("__repr__", [](const PyBatch& self) {
        return nb::str("Batch(q_lens={}, kv_lens={})").format(self.q_lens, self.kv_lens);
      });
}

}  // namespace splitfuse::python
