// Describes a batch of matrices to TMA.
#pragma once

#include <cuda.h>

#include "core/product.h"
#include "cuda/sm90/sizes.h"

namespace softfuse::cuda::sm90 {

// Its axes are columns, rows, and those of the batch; a broadcast one has size 1. A box of
// `box_rows` x kBoxRowBytes arrives swizzled, with zeros beyond the matrix.
CUtensorMap tensor_map_of(const BatchedView& batched, const Extent& batch, int box_rows);

}  // namespace softfuse::cuda::sm90
