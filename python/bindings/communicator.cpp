#include "communicator.hpp"

#include <nanobind/stl/string.h>

#include "pickling.hpp"
#include "splitfuse/grid.hpp"

namespace splitfuse::python {
namespace {

using Range = Annotated<"range">;

template <HeadRange (Grid::*kHeads)(int64_t, int64_t) const>
Range heads(const Grid& grid, int64_t rank, int64_t num_heads) {
  const HeadRange range = (grid.*kHeads)(rank, num_heads);
  return nb::handle(reinterpret_cast<PyObject*>(&PyRange_Type))(range.begin, range.end);
}

void bind_grid(nb::module_& module) {
  nb::class_<Grid> type(
      module, "Grid",
      "How ranks share a request.\n\n"
      "Rank p * tp + t has the prompt rows of `pcp` index p and the query heads of "
      "`tp` index t.\nA run of `dcp` neighbours has the same KV heads, and with its "
      "likes at the other p it\ndivides their keys into pcp * dcp shards, "
      "`interleave` positions at a time.");
  def_pickle(type,
             [](Grid& self) { return std::tie(self.pcp, self.dcp, self.tp, self.interleave); });
  type.def(
          "__init__",
          [](Grid* self, int64_t pcp, int64_t dcp, std::optional<int64_t> tp, int64_t interleave) {
            Grid grid{.pcp = pcp, .dcp = dcp, .tp = tp.value_or(0), .interleave = interleave};
            grid.tp = grid.num_ranks() / pcp;
            new (self) Grid(grid);
          },
          "pcp"_a = 1, "dcp"_a = 1, nb::kw_only(), "tp"_a = nb::none(), "interleave"_a = 1)
      .def_ro("pcp", &Grid::pcp)
      .def_ro("dcp", &Grid::dcp)
      .def_ro("tp", &Grid::tp)
      .def_ro("interleave", &Grid::interleave)
      .def_prop_ro("num_ranks", &Grid::num_ranks)
      .def("shard", &Grid::shard, "rank"_a, "The keys in a rank's cache.")
      .def("q_heads", &heads<&Grid::q_heads>, "rank"_a, "num_q_heads"_a,
           "The heads of a rank's queries and output.")
      .def("group_q_heads", &heads<&Grid::group_q_heads>, "rank"_a, "num_q_heads"_a,
           "The query heads of a rank's DCP group, which its slopes, sink logits and masks cover.")
      .def("kv_heads", &heads<&Grid::kv_heads>, "rank"_a, "num_kv_heads"_a,
           "The heads of a rank's cache, keys and values.")
      .def("__eq__", &equals<Grid>, "other"_a.none())
      .def("__hash__",
           [](const Grid& self) {
             return nb::hash(nb::make_tuple(self.pcp, self.dcp, self.tp, self.interleave));
           })
      .def("__repr__", [](const Grid& self) {
        return nb::str("Grid(pcp={}, dcp={}, tp={}, interleave={})")
            .format(self.pcp, self.dcp, self.tp, self.interleave);
      });
}

}  // namespace

void PyCommunicator::start(const char* method, int channel, int peer,
                           std::span<const std::byte> message) {
  with_gil([&] {
    // Writable for a send too, since torch.frombuffer has no read-only tensors.
    auto* first = reinterpret_cast<char*>(const_cast<std::byte*>(message.data()));
    const nb::object memory =
        nb::steal(PyMemoryView_FromMemory(first, std::ssize(message), PyBUF_WRITE));
    if (!memory.is_valid()) throw nb::python_error();
    nb::find(*this).attr(method)(channel, peer, memory);
  });
}

void PyCommunicator::start_send(int channel, int peer, std::span<const std::byte> message) {
  start("_start_send", channel, peer, message);
}

void PyCommunicator::start_receive(int channel, int peer, std::span<std::byte> message) {
  start("_start_receive", channel, peer, message);
}

void PyCommunicator::wait(int channel) {
  with_gil([&] { nb::find(*this).attr("_wait")(channel); });
}

void bind_communicator(nb::module_& module) {
  bind_grid(module);
  nb::exception<CommunicationError>(module, "CommunicationError", PyExc_ConnectionError)
      .attr("__doc__") =
      "A rank ended, or did not answer in time. The communicator cannot be used again.";
  nb::class_<PyCommunicator>(
      module, "Communicator",
      "One rank's connection to the others.\n\n"
      "A transport is a subclass with `_start_send(channel, peer, memory)`,\n"
      "`_start_receive(channel, peer, memory)` and `_wait(channel)`. A single rank needs none.")
      .def(nb::init<int, int>(), "rank"_a = 0, "size"_a = 1)
      .def_prop_ro("rank", [](const PyCommunicator& self) { return self.rank(); })
      .def_prop_ro("size", [](const PyCommunicator& self) { return self.size(); })
      .def_prop_ro(
          "bytes_sent",
          [](PyCommunicator& self) { return self.locked([&] { return self.bytes_sent(); }); },
          "All that this rank has sent so far.")
      .def_prop_ro(
          "num_calls",
          [](PyCommunicator& self) { return self.locked([&] { return self.num_calls(); }); },
          "The calls that this rank has joined so far, refused ones included.")
      .def(
          "refuse",
          [](PyCommunicator& self, const std::string& reason) {
            self.locked([&] { self.refuse(reason); });
          },
          "reason"_a,
          "Stands in for a call that this rank cannot make.\n\n"
          "In the other ranks that call raises a ValueError that quotes `reason`.");
}

}  // namespace splitfuse::python
