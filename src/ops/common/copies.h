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

// Memory with so many entries for each of the rows, of which only `stripe` will be used.
Matrix spaced_rows(const Operand& start, const Extent& rows, int64_t stripe, int64_t pitch);
Matrix take_rows(Arena& arena, const Extent& rows, int64_t stripe, int64_t pitch, DType dtype);

// Moves an operand that was bound to a scratch_view() to where that now is.
void follow(Matrix& operand, const View& scratch);

// `target` broadcasts to the shape of `source`, and each of its elements sums those that it would
// be sent to. With `only_finite`, a plain copy has 0 for infinities and NaN. Only `live` terms
// count.
void copy(const Backend& backend, Arena& arena, const ConstView& source, const ConstView& target,
          const Blend& blend = {}, bool only_finite = false, const LiveRows& live = {});

// A GPU turns a large array whose rows lie side by side round faster than most kernels can read it.
// This gives such an array's dense copy, and nothing for any other.
std::optional<ConstView> with_contiguous_rows(const Backend& backend, Arena& arena,
                                              const ConstView& array);

void set_to_zero(const Backend& backend, Arena& arena, const ConstView& target);

}  // namespace softfuse
