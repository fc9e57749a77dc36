// Sums across rows, in a fixed order: of losses, and of the gradients of broadcast arguments.
#pragma once

#include "core/layout.h"

namespace softfuse {

// One level of a tree. Each of the `kept` positions adds its `summed` terms into `parts` partial
// sums, or, at the last level, into `out`.
struct SumMap {
  static constexpr int64_t kTermsPerPart = 32;
  // Of a GPU's one long sum, where each further level would cost a launch.
  static constexpr int64_t kTermsPerBlock = 16'384;

  Extent kept{};
  Extent summed{};
  Strides kept_terms{};
  Strides summed_terms{};
  const double* terms = nullptr;
  bool is_mean = false;
  const double* weights = nullptr;  // Of a mean, laid out like the terms.

  double* partial_terms = nullptr;  // Position after position within part after part.
  double* partial_weights = nullptr;
  Operand out{};
  Operand total_weight{};
  int64_t terms_per_part = kTermsPerPart;

  [[nodiscard]] SOFTFUSE_INLINE int64_t parts() const {
    return summed.count <= terms_per_part ? 1 : ceil_div(summed.count, terms_per_part);
  }
  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return kept.count * parts(); }
  static int64_t cost() { return kTermsPerPart; }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t item) const {
    const int64_t origin = offset_of(kept, kept_terms, item % kept.count);
    deliver<Fragment>(item, add(terms + origin, item / kept.count),
                      is_mean ? add(weights + origin, item / kept.count) : 1);
  }

  SOFTFUSE_EITHER_SIDE
  template <class Fragment>
  SOFTFUSE_INLINE void deliver(int64_t item, double sum, double weight) const {
    if (parts() > 1) {
      partial_terms[item] = sum;
      if (is_mean) partial_weights[item] = weight;
      return;
    }
    const double result[Fragment::kSize] = {weight == 0 ? kNaN<double> : sum / weight};
    const Extent one;
    Fragment(one, 0, 1).store(Matrix{out}, out.offset(kept, item), result);
    if (total_weight.present()) total_weight.write(kept, item, weight);
  }

 private:
  // In a few chains, whose loads overlap. More would cost a GPU more in fetching this rarely run
  // code.
  [[nodiscard]] SOFTFUSE_INLINE double add(const double* values, int64_t part) const {
    constexpr int kChains = 4;
    const int64_t step = parts();
    double chains[kChains] = {};
    if (summed.rank > 1) {
      for (int64_t term = part; term < summed.count; term += step) {
        chains[0] += values[offset_of(summed, summed_terms, term)];
      }
      return chains[0];
    }
    for (int64_t first = part; first < summed.count; first += kChains * step) {
      // Loaded without a branch, which would make each wait for the last.
      double loaded[kChains];
      SOFTFUSE_UNROLL
      for (int i = 0; i < kChains; ++i) {
        loaded[i] = values[clamped(first + i * step, 0, summed.count - 1) * summed_terms.step[0]];
      }
      SOFTFUSE_UNROLL
      for (int i = 0; i < kChains; ++i)
        chains[i] += first + i * step < summed.count ? loaded[i] : 0;
    }
    return pairwise_sum<kChains>(chains);
  }
};

}  // namespace softfuse
