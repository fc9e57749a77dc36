// Whether strided arrays share memory. The views here have their strides filled in.
#pragma once

#include <cstddef>

#include "softfuse/view.h"

namespace softfuse {

bool is_empty(const ConstView& view);

// The address after the last byte of a view that is not empty.
const std::byte* end_of(const ConstView& view);

// The same elements at the same indices.
bool same_elements(const ConstView& a, const ConstView& b);

// Exact, so interleaved slices of one buffer count as separate. Only strides contrived to make the
// search long are assumed to overlap.
bool may_overlap(const ConstView& a, const ConstView& b);

// False if each axis steps over everything that the axes with smaller strides reach.
bool may_overlap_itself(const ConstView& view);

}  // namespace softfuse
