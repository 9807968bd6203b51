// The arithmetic of a shard. In C++ it is inline and trusts its caller, so the checks are here.

#include <string>

#include "capi/arguments.hpp"
#include "splitfuse/limits.hpp"

namespace sf = splitfuse;
namespace capi = splitfuse::detail::capi;
using capi::returning, sf::limits::kMaxLength;

namespace {

int64_t in_range(std::string_view name, int64_t value, int64_t least, int64_t most) {
  if (least <= value && value <= most) return value;
  capi::refuse(name, "is " + std::to_string(value) + ", but must be from " + std::to_string(least) +
                         " to " + std::to_string(most));
}

sf::Shard checked(const splitfuse_shard* given) {
  const sf::Shard shard = capi::from_c(capi::required("shard", given));
  in_range("shard.count", shard.count, 1, kMaxLength);
  in_range("shard.index", shard.index, 0, shard.count - 1);
  in_range("shard.interleave", shard.interleave, 1, kMaxLength);
  return shard;
}

}  // namespace

splitfuse_status splitfuse_shard_owner(const splitfuse_shard* shard, int64_t position,
                                       int64_t* owner) {
  return returning("owner", owner, [&] {
    return checked(shard).owner(in_range("position", position, 0, kMaxLength));
  });
}

splitfuse_status splitfuse_shard_local_length(const splitfuse_shard* shard, int64_t length,
                                              int64_t* local_length) {
  return returning("local_length", local_length, [&] {
    return checked(shard).local_length(in_range("length", length, 0, kMaxLength));
  });
}

splitfuse_status splitfuse_shard_position(const splitfuse_shard* shard, int64_t local_index,
                                          int64_t* position) {
  return returning("position", position, [&] {
    return checked(shard).position(in_range("local_index", local_index, 0, kMaxLength));
  });
}
