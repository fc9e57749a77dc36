// The copy between two arrays that are contiguous along different axes.
#pragma once

#include <optional>

#include "core/array_maps.h"
#include "cuda/backend.h"

namespace softfuse::cuda {

// The target is contiguous along the columns of each matrix, and the source along its rows.
struct Transposition {
  BatchedView source;
  BatchedView target;
  Extent batch;

  // Nothing unless the arrays have one type, and both such axes fill a good part of a tile.
  static std::optional<Transposition> of(const Extent& axes, const Operand& source,
                                         const Operand& target);
  static std::optional<Transposition> of(const ScoreSource& problem, const Matrix& source,
                                         const Matrix& target);
};

void launch_transposition(const Queue& queue, const Transposition& transposition);

}  // namespace softfuse::cuda
