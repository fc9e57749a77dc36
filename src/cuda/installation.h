// What this build and this machine bring to a GPU, for `softfuse info`. Needs no CUDA headers.
#pragma once

#include <string_view>

namespace softfuse::cuda {

struct Installation {
  int runtime = 0;                 // CUDA's version: 13000 for 13.0.
  int driver = 0;                  // The latest that the driver supports, or 0 without one.
  std::string_view architectures;  // As CMake lists them, but with commas.
};

Installation installation();

}  // namespace softfuse::cuda
