// Arrays in scratch memory, and copies to and from them. These are steps for Backend::perform().
#pragma once

#include "core/blend.h"
#include "core/live_rows.h"
#include "ops/common/backend.h"

namespace softfuse {

// An array that has no memory yet. Its rows will start at multiples of 16 bytes and, if they are
// long, of a GPU's cache line.
View scratch_view(const Dims& shape, DType dtype, Device device);
void give_memory(Arena& arena, View& scratch);
View take_array(Arena& arena, const Dims& shape, DType dtype, Device device);

// Moves an operand that was bound to a scratch_view() to where that now is.
void follow(Matrix& operand, const View& scratch);

// `target` broadcasts to the shape of `source`, and each of its elements sums those that it would
// be sent to. With `only_finite`, a plain copy has 0 for infinities and NaN. Only `live` terms
// count.
void copy(const Backend& backend, Arena& arena, const ConstView& source, const ConstView& target,
          const Blend& blend = {}, bool only_finite = false, const LiveRows& live = {});

void set_to_zero(const Backend& backend, Arena& arena, const ConstView& target);

}  // namespace softfuse
