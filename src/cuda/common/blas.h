// Plain GEMMs, from cuBLASLt. It is loaded at first use, and may be missing.
#pragma once

#include <span>

#include "core/blend.h"
#include "core/product.h"
#include "cuda/backend.h"

namespace softfuse::cuda {

// Matrices that lie `step` elements apart. One of their own steps is 1, and the other, like their
// addresses, is a multiple of 16 bytes.
struct EvenBatchedView {
  MatrixView first;
  int64_t step;
};

// cuBLASLt's manual asks for 32 MiB from Hopper on, and for 4 before. Where a call's tiles of
// scores are small, it is saving memory, and gets the least.
inline std::size_t blas_workspace_bytes(int64_t tile_bytes) {
  return std::clamp<int64_t>(tile_bytes / 8 / kKiB * kKiB, 4 << 20, 32 << 20);
}

bool has_blas();

// result = left * right for `count` matrices of one 16-bit type, with sums in float32. `result` has
// that type or float32, and contiguous rows. `in_order` is as in ProductProblem.
void multiply(const Queue& queue, const EvenBatchedView& left, const EvenBatchedView& right,
              const EvenBatchedView& result, int count, std::span<std::byte> workspace,
              const Blend& blend = {}, bool in_order = false);

}  // namespace softfuse::cuda
