#pragma once

#include <cstdint>
#include <span>

#include "common.hpp"
#include "frameworks.hpp"
#include "gil.hpp"
#include "splitfuse/view.hpp"
#include "torch_modes.hpp"

namespace splitfuse::python {

/// A NumPy array or a tensor, and the view of it that the library takes. Nothing is copied.
///
/// Make and destroy it with the GIL held; `view` needs no GIL. The view is good for one call: to
/// use it in later ones, keep an `Anchor` too. None gives an absent array, whose view has rank 0.
/// `name` is the argument's, for errors.
class Array {
 public:
  Array() = default;

  static Array input(const char* name, nb::handle array) {
    return array.is_none() ? Array() : given(name, array);
  }
  /// Refuses a read-only array, and tells PyTorch that a tensor changes.
  static Array output(const char* name, nb::handle array);

  // These take a list too, which becomes a new NumPy array. See lists.hpp.
  static Array indices(const char* name, nb::handle array_or_list);
  static Array table(const char* name, nb::handle array_or_lists);
  static Array flags(const char* name, nb::handle array_or_list);
  /// A single number counts as [1].
  static Array numbers(const char* name, nb::handle array_or_lists);

  /// A new, uninitialised array.
  static Array empty(Framework framework, DType dtype, std::span<const int64_t> shape,
                     Device device = {});
  /// The same, of the kind and on the device of `like`.
  static Array empty_like(const Array& like, DType dtype, std::span<const int64_t> shape);

  explicit operator bool() const { return static_cast<bool>(memory_.view); }
  [[nodiscard]] ConstView view() const { return memory_.view; }
  /// Only for an array that is `writable`, as those from `output` and `empty` are.
  [[nodiscard]] const View& writable_view() const { return memory_.view; }
  [[nodiscard]] bool writable() const { return memory_.writable; }
  [[nodiscard]] Device device() const { return memory_.view.device; }
  [[nodiscard]] Framework framework() const { return framework_; }
  /// None for an absent array.
  [[nodiscard]] const nb::object& object() const { return object_; }
  [[nodiscard]] Anchor anchor(const char* name) const { return {name, object_, framework_}; }

 private:
  static Array given(const char* name, nb::handle array);
  Array(nb::handle array, Framework framework, const Memory& memory);

  nb::object object_ = nb::none();
  Framework framework_ = Framework::kNumPy;
  Memory memory_{.view = {}, .writable = true};
};

/// The output and LSE of an operation: the caller's arrays, or else new ones.
struct Results {
  /// New arrays have the kind, device and leading axes of `like`, and by default its type. `out`
  /// has `width` channels. The LSE stays absent unless it is given or `wants_lse`.
  Results(const Array& like, int64_t width, nb::handle given_out, nb::handle given_lse,
          nb::handle out_dtype, bool wants_lse);

  Array out;
  Array lse;
};

}  // namespace splitfuse::python
