// Files of any tensors, for the hosts' caches. They are as safe as those of a `KVCache`.

#include "files.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "file/disk.hpp"
#include "file/tensor_file.hpp"
#include "gil.hpp"

namespace splitfuse::python {
namespace {

using Shape = std::vector<int64_t>;
using ByteArray = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using GetBytes = nb::typed<nb::callable, ByteArray()>;

void save_tensors(const PathArg& path, std::string_view content, int64_t version,
                  const Metadata& metadata,
                  const std::map<std::string, std::tuple<std::string, Shape, GetBytes>>& tensors) {
  std::vector<OutgoingTensor> outgoing;
  for (const auto& [name, tensor] : tensors) {
    const auto& [dtype, shape, get_bytes] = tensor;
    const auto emit = [get = nb::handle(get_bytes)](const Append& append) {
      const auto bytes = nb::cast<ByteArray>(get(), /*convert=*/false);
      const WithoutGil unlocked;
      append(std::as_bytes(std::span(bytes.data(), bytes.size())));
    };
    outgoing.push_back({{name, dtype, shape}, emit});
  }
  with_path(path, [&](const std::string& name) {
    ReplacementFile file(name);
    write_tensor_file(file, {content, version}, metadata, outgoing);
    const WithoutGil unlocked;
    file.commit();
  });
}

ByteArray owning_array(std::shared_ptr<std::byte> memory, size_t size) {
  using Owner = std::shared_ptr<std::byte>;
  std::byte* data = memory.get();
  const nb::capsule owner(new Owner(std::move(memory)),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  return {data, {size}, owner};
}

using LoadedTensors = std::map<std::string, std::tuple<std::string, Shape, ByteArray>>;

std::tuple<Metadata, LoadedTensors> load_tensors(const PathArg& path, std::string_view content,
                                                 int64_t version) {
  Header header;
  const auto memory = with_path(path, [&](const std::string& name) {
    const WithoutGil unlocked;
    const InputFile file(name);
    return naming_the_file(name, [&] {
      const TensorReader reader(file, {content, version});
      header = reader.header();
      return reader.read_tensors();
    });
  });
  LoadedTensors tensors;
  for (size_t index = 0; index < memory.size(); ++index) {
    const TensorInfo& info = header.tensors[index];
    tensors[info.name] = {info.dtype, info.shape, owning_array(memory[index], info.num_bytes())};
  }
  return {std::move(header.metadata), std::move(tensors)};
}

}  // namespace

void bind_files(nb::module_& module) {
  module.def("save_tensors", &save_tensors, "path"_a, "content"_a, "version"_a, "metadata"_a,
             "tensors"_a,
             "For `PagedCache`: each tensor is its type, its shape and a function that gives its "
             "bytes.");
  module.def("load_tensors", &load_tensors, "path"_a, "content"_a, "version"_a,
             "For `PagedCache`: the metadata, and each tensor's type, shape and bytes.");
}

}  // namespace splitfuse::python
