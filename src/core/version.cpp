#include "splitfuse/runtime.hpp"

namespace splitfuse {

std::string_view version() { return SPLITFUSE_VERSION; }

}  // namespace splitfuse
