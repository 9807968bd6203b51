#pragma once

// Ways to get a valid call wrong. A damaged view still lies within the memory that it had, which
// is the one thing that the library cannot check.

#include "support/call.hpp"
#include "support/random.hpp"

namespace splitfuse::test {

/// Changes a size, a stride, the axes, the type or an integer in it, or takes the view away.
void damage(ConstView& view, Random& random);
void damage(View& view, Random& random);
/// Changes one array or option.
void damage(Call& call, Random& random);

}  // namespace splitfuse::test
