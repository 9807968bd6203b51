// Every call keeps the GIL, so Python threads may share one allocator.

#include "splitfuse/sequences.hpp"

#include "arrays.hpp"
#include "pickling.hpp"
#include "sequences/page_owners.hpp"

namespace splitfuse::python {
namespace {

void construct(Sequences* self, int64_t num_pages, int64_t page_size, std::optional<int64_t> window,
               int64_t max_rollback, std::optional<Shard> shard, int64_t conv_width,
               int64_t num_state_rows, int64_t state_interval) {
  new (self) Sequences(num_pages, page_size,
                       {.window = window,
                        .max_rollback = max_rollback,
                        .shard = shard.value_or(Shard{}),
                        .conv_width = conv_width,
                        .num_state_rows = num_state_rows,
                        .state_interval = state_interval});
}

int64_t add(Sequences& self, const IndicesArg& prompt) {
  return self.add(Array::indices("prompt", prompt).view());
}

Step extend(Sequences& self, const IndicesArg& ids, const IndicesArg& q_lens,
            const IndicesArg& parents) {
  return self.extend(Array::indices("ids", ids).view(), Array::indices("q_lens", q_lens).view(),
                     Array::indices("parents", parents).view());
}

bool fits(const Sequences& self, const IndicesArg& ids, const IndicesArg& q_lens,
          const IndicesArg& parents) {
  return self.fits(Array::indices("ids", ids).view(), Array::indices("q_lens", q_lens).view(),
                   Array::indices("parents", parents).view());
}

SlotCopies accept(Sequences& self, const IndicesArg& ids, const IndicesArg& last_tokens) {
  return self.accept(Array::indices("ids", ids).view(),
                     Array::indices("last_tokens", last_tokens).view());
}

void keep_prefix(Sequences& self, int64_t id, const IndicesArg& tokens) {
  self.keep_prefix(id, Array::indices("tokens", tokens).view());
}

int64_t find_prefix(const Sequences& self, const IndicesArg& prompt) {
  return self.find_prefix(Array::indices("prompt", prompt).view());
}

nb::tuple state_of(Sequences& self) {
  Archive archive;
  archive(owners_of(self));
  return nb::make_tuple(kStateVersion, archive.written());
}

void restore(Sequences* self, const nb::tuple& state) {
  require_known_version(state);
  const auto numbers = nb::cast<std::vector<int64_t>>(state[1]);
  Archive archive(numbers);
  Sequences restored(1, 1);
  archive(owners_of(restored));
  new (self) Sequences(std::move(restored));
}

}  // namespace

void bind_sequences(nb::module_& module) {
  const nb::exception<OutOfPages> out_of_pages(module, "OutOfPages", PyExc_ValueError);
  out_of_pages.attr("__doc__") =
      "A step needs more pages, or state rows, than are free. Nothing has changed.";

  nb::class_<Sequences>(module, "Sequences",
                        "Hands out the pages of every layer's cache.\n\n"
                        "It keeps only the books: the caller carries out each step and each copy, "
                        "in the\norder given. A call that raises changes nothing.")
      .def("__init__", &construct, "num_pages"_a, "page_size"_a, nb::kw_only(),
           "window"_a = nb::none(), "max_rollback"_a = 0, "shard"_a = nb::none(),
           "conv_width"_a = 1, "num_state_rows"_a = 0, "state_interval"_a = 128,
           "Pages that fall behind `window` are released, but for `max_rollback` tokens.\n\n"
           "With a `conv_width` above 1 it also hands out the `num_state_rows` rows of the\n"
           "convolution's state, and saves a state every `state_interval` positions.")
      .def("add", &add, "prompt"_a = nb::none(),
           "Starts a sequence with as much of `prompt` as is cached, and returns its id.")
      .def("fork", &Sequences::fork, "id"_a, "length"_a = nb::none(),
           "Starts a sequence with the first `length` tokens of another, by default all.")
      .def("truncate", &Sequences::truncate, "id"_a, "length"_a,
           "Drops all but the first `length` tokens.")
      .def("free", &Sequences::free, "id"_a, "Ends a sequence. Its id is never used again.")
      .def("extend", &extend, "ids"_a, "q_lens"_a, "parents"_a = nb::none(),
           "Appends q_lens[r] tokens to sequence ids[r], or raises `OutOfPages`.\n\n"
           "`parents` is as in `Batch`. A sequence whose new tokens branch must `accept` one\n"
           "branch before it goes on.")
      .def("fits", &fits, "ids"_a, "q_lens"_a, "parents"_a = nb::none(),
           "Whether `extend` would find the room.")
      .def("accept", &accept, "ids"_a, "last_tokens"_a,
           "Of each sequence's last step, keeps token last_tokens[r] and its ancestors.\n\n"
           "-1 keeps none. Returns the copies that close the gaps, none for a chain.")
      .def("keep_prefix", &keep_prefix, "id"_a, "tokens"_a,
           "Offers the whole pages that hold `tokens`, the sequence's first, to later prompts.")
      .def("find_prefix", &find_prefix, "prompt"_a,
           "How many tokens of `prompt` are cached: whole pages, and never its last token.")
      .def("drop_prefixes", &Sequences::drop_prefixes,
           "Forgets every kept prefix, as when the weights change.")
      .def("grow", &Sequences::grow, "num_pages"_a,
           "Raises the number of pages to `num_pages`, for caches that the caller has enlarged.")
      .def("length", &Sequences::length, "id"_a)
      .def("resumable_length", &Sequences::resumable_length, "id"_a, "length"_a,
           "The greatest length up to `length` that `fork` and `truncate` allow.")
      .def("num_held_pages", &Sequences::num_held_pages, "id"_a,
           "The pages that a sequence holds, shared ones included.")
      .def_prop_ro("num_sequences", &Sequences::num_sequences)
      .def_prop_ro("num_pages", &Sequences::num_pages)
      .def_prop_ro("page_size", &Sequences::page_size)
      .def_prop_ro("num_free_pages", &Sequences::num_free_pages,
                   "Pages that no sequence holds. Those of kept prefixes count as free.")
      .def_prop_ro("num_free_state_rows", &Sequences::num_free_state_rows)
      .def("__contains__", &Sequences::contains, "id"_a)
      .def("__getstate__", &state_of)
      .def("__setstate__", &restore, "state"_a)
      .def("__copy__", [](const Sequences& self) { return self; })
      .def(
          "__deepcopy__", [](const Sequences& self, nb::handle /*memo*/) { return self; }, "memo"_a)
      .def("__repr__", [](const Sequences& self) {
        return nb::str("Sequences(num_pages={}, page_size={}, num_sequences={}, num_free_pages={})")
            .format(self.num_pages(), self.page_size(), self.num_sequences(),
                    self.num_free_pages());
      });
}

}  // namespace splitfuse::python
