// How results join an array that several steps add to.
#pragma once

#include "core/layout.h"

namespace softfuse {

// A number that a kernel works out for later ones, so that the host never waits for it.
struct Factor {
  double value;
  // cuBLAS takes it as a float, and then wants its factor of the old result from memory too.
  float narrow;
  float zero = 0;
  float one = 1;

  SOFTFUSE_INLINE static Factor of(double value) {
    return {.value = value, .narrow = static_cast<float>(value)};
  }
};

struct Blend {
  const Factor* factor = nullptr;  // Of the new values, if any.
  bool adds = false;               // To the old ones.

  // Turns `values` into what a fragment of `target` is to hold. Of several parts that are summed
  // later, the first takes the old values along.
  SOFTFUSE_EITHER_SIDE
  template <class Real, class Fragment>
  SOFTFUSE_INLINE void apply(const Fragment& fragment, const Matrix& target, int64_t row_offset,
                             int64_t part, Real* values) const {
    if (factor != nullptr) {
      const auto by = static_cast<Real>(factor->value);
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) values[i] = weighted(by, values[i]);
    }
    if (adds && part == 0) {
      Real old[Fragment::kSize];
      fragment.load(target, row_offset, old);
      SOFTFUSE_UNROLL
      for (int i = 0; i < fragment.count(); ++i) values[i] += old[i];
    }
  }
};

}  // namespace softfuse
