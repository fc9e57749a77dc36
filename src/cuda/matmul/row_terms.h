// A kernel for the usual rows' terms.
#pragma once

#include "cuda/backend.h"

namespace softfuse {
struct RowTermsMap;
}  // namespace softfuse

namespace softfuse::cuda {

// False unless the map may reorder, and the result and upstream are whole aligned vectors of one
// 16-bit type.
bool try_launch_row_terms(const Queue& queue, const RowTermsMap& map);

}  // namespace softfuse::cuda
