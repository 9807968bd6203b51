#include "core/require.hpp"
#include "format/float8.hpp"
#include "format/ggml_blocks.hpp"
#include "format/int4.hpp"

namespace splitfuse::detail {

constexpr const Format* kFormats[] = {&kFloat32Format, &kBFloat16Format, &kFloat16Format,
                                      &kInt8Format,    &kQ8Format,       &kQ4Format,
                                      &kE4m3Format,    &kE5m2Format,     &kInt4Format};

const Format& find_format(std::string_view argument, std::string_view name) {
  for (const Format* format : kFormats) {
    if (format->name == name) return *format;
  }
  std::string names;
  for (const Format* format : kFormats)
    names.append(names.empty() ? "" : ", ").append(format->name);
  fail<TypeError>("{} is '{}', but a cache must be one of {}", argument, name, names);
}

}  // namespace splitfuse::detail
