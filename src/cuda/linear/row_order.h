// Kernels for the maps that order a linear loss's rows.
#pragma once

#include "core/linear/row_maps.h"
#include "cuda/backend.h"

namespace softfuse::cuda {

void launch_order(const Queue& queue, const OrderMap& map);

// False unless the rows are whole aligned vectors.
bool try_launch_move(const Queue& queue, const MoveRowsMap& map);

}  // namespace softfuse::cuda
