#pragma once

// What `pickle`, `copy.deepcopy` and `torch.save` get from the classes. A state is a tuple that
// starts with its version, and every later release must still read it.

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>

#include "common.hpp"
#include "kv_cache.hpp"

namespace splitfuse::python {

inline constexpr int kStateVersion = 1;

inline void require_known_version(const nb::tuple& state) {
  if (state.empty() || !state[0].equal(nb::int_(kStateVersion))) {
    fail("this was pickled by a later release of splitfuse, or is damaged");
  }
}

/// Pickles a class as the members that `tie` lists: [](T& self) { return std::tie(self.a, ...); }
template <class T, class Tie>
void def_pickle(nb::class_<T> type, Tie tie) {
  type.def("__getstate__", [tie](T& self) {
    return std::apply(
        [](auto&... members) {
          return nb::make_tuple<nb::rv_policy::copy>(kStateVersion, members...);
        },
        tie(self));
  });
  type.def(
      "__setstate__",
      [tie](T* self, const nb::tuple& state) {
        require_known_version(state);
        T restored;
        size_t index = 0;
        const auto restore = [&]<class Member>(Member& member) {
          member = nb::cast<Member>(state[++index]);
        };
        std::apply([&](auto&... members) { (restore(members), ...); }, tie(restored));
        new (self) T(std::move(restored));
      },
      "state"_a);
}

/// A cache's state holds the bytes of its file. The cache that it restores owns its pages.
nb::tuple state_of_cache(PyCache& cache);
void restore_cache(PyCache* self, const nb::tuple& state);

}  // namespace splitfuse::python
