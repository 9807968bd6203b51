#include "frameworks.hpp"

#include <nanobind/ndarray.h>

#include <array>
#include <string_view>
#include <tuple>

#include "core/arrays.hpp"
#include "torch_modes.hpp"

namespace splitfuse::python {
namespace {

using Code = nb::dlpack::dtype_code;

/// How DLPack and NumPy's array interface spell an element type, next to its size.
struct Spelling {
  DType dtype;
  Code dlpack_code;
  char numpy_kind;
};

constexpr std::array<Spelling, 7> kSpellings{{{DType::kFloat32, Code::Float, 'f'},
                                              {DType::kBFloat16, Code::Bfloat, '\0'},
                                              {DType::kFloat16, Code::Float, 'f'},
                                              {DType::kInt8, Code::Int, 'i'},
                                              {DType::kBool, Code::Bool, 'b'},
                                              {DType::kInt32, Code::Int, 'i'},
                                              {DType::kInt64, Code::Int, 'i'}}};

/// DLPack's table of C functions, `DLPackExchangeAPI`, as far as it is used.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* older_api;
  void (*for_owned_tensors[3])();
  int (*describe)(void* tensor, nb::dlpack::dltensor* out);
};

/// The parts of a framework that are used, looked up once and never released, as modules are not.
struct Library {
  nb::handle module;
  nb::handle array_type;
  nb::handle empty;
  std::array<nb::handle, kSpellings.size()> dtypes;
  nb::handle to_dlpack;                                // PyTorch only, like the next ones.
  decltype(ExchangeApi::describe) describe = nullptr;  // Null in older releases.
  nb::handle empty_like;
  nb::handle cpu;
  nb::handle empty_keywords;
};

nb::handle keep(nb::object object) { return object.release(); }

const Library& numpy() {
  static Library library;  // Not a guarded initialiser: an import lets other threads in.
  if (!library.module) {
    const nb::object module = nb::module_::import_("numpy");
    library.array_type = keep(module.attr("ndarray"));
    library.empty = keep(module.attr("empty"));
    for (const Spelling spelling : kSpellings) {
      if (spelling.dtype == DType::kBFloat16) continue;
      library.dtypes[static_cast<size_t>(spelling.dtype)] =
          keep(module.attr("dtype")(to_string(spelling.dtype)));
    }
    library.module = keep(module);
  }
  return library;
}

/// Null until the process has imported PyTorch.
const Library* torch() {
  static Library library;
  if (!library.module) {
    const nb::handle loaded = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    // Another thread may be part of the way through the import.
    if (!loaded || !nb::hasattr(loaded, "to_dlpack")) return nullptr;
    library.array_type = keep(loaded.attr("Tensor"));
    library.empty = keep(loaded.attr("empty"));
    library.empty_like = keep(loaded.attr("empty_like"));
    library.to_dlpack = keep(loaded.attr("to_dlpack"));
    const nb::object table =
        nb::getattr(library.array_type, "__dlpack_c_exchange_api__", nb::none());
    if (nb::isinstance<nb::capsule>(table)) {
      const auto* api = static_cast<const ExchangeApi*>(nb::borrow<nb::capsule>(table).data());
      if (api->major_version == 1) library.describe = api->describe;
    }
    library.empty_keywords = keep(nb::make_tuple("dtype", "device"));
    library.cpu = keep(loaded.attr("device")("cpu"));
    for (const Spelling spelling : kSpellings) {
      library.dtypes[static_cast<size_t>(spelling.dtype)] =
          keep(loaded.attr(nb::cast(to_string(spelling.dtype))));
    }
    library.module = keep(nb::borrow(loaded));
  }
  return &library;
}

bool is_array_of(const Library& library, nb::handle object) {
  return PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject*>(library.array_type.ptr())) != 0;
}

[[noreturn]] void refuse_dtype(const char* name, nb::handle dtype) {
  fail<TypeError>(
      "{} is {}, but must be float32, bfloat16 or float16 for numbers (or int8 in a cache), "
      "int32 or int64 for indices, or bool for masks",
      name, dtype);
}

void require_rank(const char* name, int rank) {
  if (rank > View::kMaxRank) fail("{} has {} axes, but at most 4 fit", name, rank);
}

/// What `ndarray.__array_struct__` points to. Unlike a buffer or DLPack, it can hold bfloat16.
struct ArrayInterface {
  static constexpr int kNotSwapped = 0x200;
  static constexpr int kWritable = 0x400;

  int version;
  int rank;
  char kind;
  int item_size;
  int flags;
  intptr_t* shape;
  intptr_t* strides;
  void* data;
};

DType numpy_dtype(const char* name, nb::handle array, const ArrayInterface& interface) {
  if (interface.item_size == 2 &&  // NumPy has no kind for the bfloat16 that ml_dtypes adds.
      nb::cast<std::string_view>(array.attr("dtype").attr("type").attr("__name__")) == "bfloat16") {
    return DType::kBFloat16;
  }
  for (const Spelling spelling : kSpellings) {
    if (spelling.numpy_kind == interface.kind && size_of(spelling.dtype) == interface.item_size) {
      return spelling.dtype;
    }
  }
  refuse_dtype(name, array.attr("dtype"));
}

Memory numpy_memory(const char* name, nb::handle array) {
  if (!array.type().is(numpy().array_type) && nb::hasattr(array, "mask")) {
    fail<TypeError>("{} is a masked array, but must be a plain one", name);
  }
  const nb::capsule capsule = nb::borrow<nb::capsule>(attribute<"__array_struct__">(array));
  const auto& interface = *static_cast<const ArrayInterface*>(capsule.data());
  require_rank(name, interface.rank);
  if ((interface.flags & ArrayInterface::kNotSwapped) == 0) {
    fail<TypeError>("{} is {}, but must be in this machine's byte order", name,
                    nb::getattr(array, "dtype"));
  }
  View view(interface.data, numpy_dtype(name, array, interface), {});
  view.rank = interface.rank;
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = interface.shape[axis];
    view.strides[axis] = interface.strides[axis] / interface.item_size;
    if (view.shape[axis] > 1 && interface.strides[axis] % interface.item_size != 0) {
      fail("{} has a stride of {} bytes, but must have whole elements of {} bytes", name,
           interface.strides[axis], interface.item_size);
    }
  }
  return {view, (interface.flags & ArrayInterface::kWritable) != 0};
}

DType torch_dtype(const char* name, nb::handle tensor, nb::dlpack::dtype dtype) {
  for (const Spelling spelling : kSpellings) {
    if (static_cast<Code>(dtype.code) == spelling.dlpack_code &&
        size_of(spelling.dtype) * 8 == dtype.bits) {
      return spelling.dtype;
    }
  }
  refuse_dtype(name, tensor.attr("dtype"));
}

[[noreturn]] void refuse_device(const char* name, nb::handle tensor) {
  fail<TypeError>("{} is on {}, but must be on the CPU{}", name, nb::getattr(tensor, "device"),
                  has_cuda() ? " or an NVIDIA GPU" : ": splitfuse was built without CUDA");
}

/// PyTorch calls AMD's GPUs "cuda" too, but DLPack does not.
Device device_in(const char* name, nb::handle tensor, nb::dlpack::device exported) {
  if (exported.device_type == nb::device::cuda::value && has_cuda())
    return Device::cuda(exported.device_id);
  if (exported.device_type != nb::device::cpu::value &&
      exported.device_type != nb::device::cuda_host::value) {
    refuse_device(name, tensor);
  }
  return {};
}

void require_known_device(const char* name, nb::handle tensor) {
  if (!nb::cast<bool>(attribute<"is_cpu">(tensor)) &&
      !(has_cuda() && nb::cast<bool>(tensor.attr("is_cuda")))) {
    refuse_device(name, tensor);
  }
}

/// The Ascend recorder knows a direct call by this question, so tensors of every type get it.
void require_not_negated(const char* name, nb::handle tensor) {
  if (nb::cast<bool>(call_method<"is_neg">(tensor))) {
    fail("{} is lazily negated, but must hold its values: call resolve_neg()", name);
  }
}

/// Its address and its bytes.
std::pair<uintptr_t, int64_t> extent_of(nb::handle storage) {
  return {nb::cast<uintptr_t>(call_method<"data_ptr">(storage)),
          nb::cast<int64_t>(call_method<"nbytes">(storage))};
}

/// PyTorch lets a storage shrink under its tensors, which is how weights are offloaded.
void require_backed(const char* name, nb::handle tensor, const View& view) {
  int64_t elements = 1;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 0) return;
    elements += (view.shape[axis] - 1) * view.strides[axis];
  }
  const auto [first, num_bytes] = extent_of(call_method<"untyped_storage">(tensor));
  const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(view.data) - first);
  if (first == 0 || offset + elements * size_of(view.dtype) > num_bytes) {
    fail("{} reaches beyond its storage, which was freed or shrunk", name);
  }
}

nb::capsule to_dlpack(const char* name, nb::handle tensor) {
  try {
    return nb::borrow<nb::capsule>(torch()->to_dlpack(tensor));
  } catch (const nb::python_error& error) {
    fail<TypeError>("{} must be a dense tensor with its data in memory: {}", name,
                    nb::str(error.value()).attr("partition")("\n")[0]);
  }
}

View torch_view(const char* name, nb::handle tensor) {
  nb::dlpack::dltensor exported;
  nb::capsule capsule;  // Making one takes a third of a tensor's time here.
  const Library& library = *torch();
  if (!tensor.type().is(library.array_type)) require_known_device(name, tensor);
  if (library.describe == nullptr || library.describe(tensor.ptr(), &exported) != 0) {
    PyErr_Clear();
    require_known_device(name, tensor);
    capsule = to_dlpack(name, tensor);
    exported = *static_cast<const nb::dlpack::dltensor*>(capsule.data("dltensor"));
  }
  require_rank(name, exported.ndim);
  View view(static_cast<std::byte*>(exported.data) + exported.byte_offset,
            torch_dtype(name, tensor, exported.dtype), {});
  view.device = device_in(name, tensor, exported.device);
  view.rank = exported.ndim;
  std::copy_n(exported.shape, view.rank, view.shape.begin());
  std::copy_n(exported.strides, view.rank, view.strides.begin());
  return view;
}

/// `torch.cuda`, or None while PyTorch has not started CUDA, and so has chosen no GPU or stream.
nb::object started_cuda() {
  if (torch() == nullptr) return nb::none();
  nb::object cuda = torch()->module.attr("cuda");
  return nb::cast<bool>(cuda.attr("is_initialized")()) ? cuda : nb::none();
}

nb::object numpy_bfloat16() {
  try {
    return nb::module_::import_("ml_dtypes").attr("bfloat16");
  } catch (const nb::python_error&) {
    fail<TypeError>("a NumPy array of bfloat16 needs ml_dtypes: install it, or ask for float32");
  }
}

}  // namespace

bool is_torch_loaded() { return torch() != nullptr; }

std::optional<Framework> framework_of(nb::handle object) {
  if (is_array_of(numpy(), object)) return Framework::kNumPy;
  if (const Library* library = torch(); library != nullptr && is_array_of(*library, object)) {
    return Framework::kTorch;
  }
  return std::nullopt;
}

Memory memory_of(const char* name, nb::handle array, Framework framework) {
  if (framework == Framework::kNumPy) return numpy_memory(name, array);
  const View view = torch_view(name, array);
  require_not_negated(name, array);
  if (is_float(view.dtype)) require_no_gradient(name, array);
  require_backed(name, array, view);
  return {view, true};
}

nb::object allocate(Framework framework, DType dtype, std::span<const int64_t> shape,
                    Device device) {
  nb::list sizes;
  for (const int64_t size : shape) sizes.append(size);
  const auto index = static_cast<size_t>(dtype);
  if (framework == Framework::kTorch) {
    // empty(*sizes, dtype=, device=), spelled out: the usual way costs a tenth of a small call.
    const Library& library = *torch();
    std::array<PyObject*, View::kMaxRank + 2> arguments{};
    for (size_t axis = 0; axis < shape.size(); ++axis) arguments.at(axis) = sizes[axis].ptr();
    arguments.at(shape.size()) = library.dtypes[index].ptr();
    const nb::object place = device.is_cpu() ? nb::borrow(library.cpu)
                                             : library.module.attr("device")("cuda", device.index);
    arguments.at(shape.size() + 1) = place.ptr();
    PyObject* tensor = PyObject_Vectorcall(library.empty.ptr(), arguments.data(), shape.size(),
                                           library.empty_keywords.ptr());
    if (tensor == nullptr) throw nb::python_error();
    return nb::steal(tensor);
  }
  if (dtype == DType::kBFloat16) return numpy().empty(sizes, numpy_bfloat16());
  return numpy().empty(sizes, numpy().dtypes[index]);
}

nb::object allocate_like(nb::handle array, const ConstView& view) {
  const Library* library = torch();
  if (library == nullptr || !array.type().is(library->array_type)) return {};
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; stride *= view.shape[axis--]) {
    if (view.strides[axis] != stride) return {};
  }
  return library->empty_like(array);
}

Memory memory_of_new(nb::handle array, Framework framework, DType dtype,
                     std::span<const int64_t> shape, Device device) {
  // Under a dispatch mode, PyTorch may return a subclass with no memory of its own.
  if (framework != Framework::kTorch || !array.type().is(torch()->array_type)) {
    return memory_of("the result", array, framework);
  }
  View view(PyLong_AsVoidPtr(call_method<"data_ptr", "of a tensor">(array).ptr()), dtype, {});
  if (view.data == nullptr) return memory_of("the result", array, framework);
  view.device = device;
  view.rank = static_cast<int>(shape.size());
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; stride *= shape[axis--]) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = stride;
  }
  return {view, true};
}

DType to_dtype(const char* name, nb::handle dtype) {
  const Library* library = torch();
  for (const Spelling spelling : kSpellings) {
    if (library != nullptr && dtype.is(library->dtypes[static_cast<size_t>(spelling.dtype)])) {
      return spelling.dtype;
    }
  }
  nb::object text = nb::borrow(dtype);
  if (nb::isinstance(dtype, numpy().module.attr("dtype")) ||
      (dtype.is_type() && nb::hasattr(dtype, "dtype"))) {
    text = nb::str(numpy().module.attr("dtype")(dtype));
  }
  std::string_view wanted;
  nb::try_cast(text, wanted);
  for (const Spelling spelling : kSpellings) {
    if (wanted == to_string(spelling.dtype)) return spelling.dtype;
  }
  fail<TypeError>("{} is {!r}, but must be float32, bfloat16, float16 or, for a cache, int8", name,
                  dtype);
}

Device to_device(nb::handle device) {
  const Library* library = torch();
  if (!nb::isinstance<nb::str>(device) &&
      (library == nullptr || !device.type().is(library->cpu.type()))) {
    fail<TypeError>("device is {!r}, but must be a name or a torch.device", device);
  }
  const nb::str text(device);
  const std::string_view name = text.c_str();
  if (name != "cuda") return parse_device(name);
  const nb::object cuda = started_cuda();
  return Device::cuda(cuda.is_none() ? 0 : nb::cast<int>(cuda.attr("current_device")()));
}

OnCurrentStream::OnCurrentStream(Device device) {
  if (device.is_cpu()) return;
  const nb::object cuda = started_cuda();
  if (cuda.is_none()) return;
  const nb::object stream = cuda.attr("current_stream")(device.index);
  scope_.emplace(reinterpret_cast<void*>(nb::cast<uintptr_t>(stream.attr("cuda_stream"))));
}

Anchor::Anchor(const char* name, nb::handle array, Framework framework)
    : name_(name), framework_(framework), array_(nb::borrow(array)), owner_(nb::borrow(array)) {
  if (framework == Framework::kTorch) {
    owner_ = call_method<"untyped_storage">(array);
    extent_ = extent_of(owner_);
    return;
  }
  while (is_array_of(numpy(), nb::getattr(owner_, "base"))) owner_ = owner_.attr("base");
  // An array with a weak reference refuses `resize`, even with refcheck=False.
  resize_guard_ = nb::weakref(owner_);
}

void Anchor::require_in_place() const {
  if (framework_ != Framework::kTorch) return;
  require_no_gradient(name_, array_);
  if (extent_of(owner_) != extent_) {
    fail("{} was resized or moved in memory after it was wrapped: wrap it again", name_);
  }
}

void Anchor::mark_written() const {
  if (framework_ == Framework::kTorch) python::mark_written(array_);
}

void CheckedTensor::keep(nb::handle array, const ConstView& view) {
  storage_.reset();
  if (torch() == nullptr || !array.type().is(torch()->array_type)) return;
  nb::object storage = call_method<"untyped_storage">(array);
  extent_ = extent_of(storage);
  view_ = view;
  storage_ = std::move(storage);
}

std::optional<ConstView> CheckedTensor::view_of(const char* name, nb::handle tensor) const {
  if (!storage_) return std::nullopt;
  const auto parts = [](const ConstView& view) {
    return std::tie(view.data, view.dtype, view.device, view.rank, view.shape, view.strides);
  };
  const ConstView now = torch_view(name, tensor);
  if (parts(now) != parts(view_) || extent_of(storage_) != extent_) return std::nullopt;
  return now;
}

}  // namespace splitfuse::python
