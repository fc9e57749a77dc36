#include "cuda/installation.h"

#include <cuda_runtime_api.h>

#include "cuda/common/status.h"

namespace softfuse::cuda {

Installation installation() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "find the driver's version");
  return {.runtime = CUDART_VERSION, .driver = driver, .architectures = SOFTFUSE_ARCHITECTURES};
}

}  // namespace softfuse::cuda
