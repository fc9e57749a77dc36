// A bad argument throws before anything is written: TypeError for an element type,
// std::out_of_range for an axis, std::invalid_argument for the rest. Running out of memory is a
// std::bad_alloc, and any other failure of the CUDA runtime a std::runtime_error. What
// Context::allocate throws passes through.
#pragma once

#include <stdexcept>

#include "softfuse/export.h"

namespace softfuse {

class SOFTFUSE_API TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace softfuse
