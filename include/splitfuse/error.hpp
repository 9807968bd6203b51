#pragma once

#include <stdexcept>

namespace splitfuse {

/// Bad input. The message names the argument, its value and what is allowed; nothing was written.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// An array whose element type is not allowed in its place.
class TypeError : public Error {
 public:
  using Error::Error;
};

}  // namespace splitfuse
