// How a loss's tile of logits becomes scores, in registers. Both kinds have:
//
//   make()                             gets the warp's shared memory if slopes are wanted
//   has_slopes(), slope_of()           the softcap's slopes, where they follow from the scores
//   apply_kept_slopes(), kept_slope()  where they do not. A hidden entry becomes -0
#pragma once

#include "core/linear/loss.h"
#include "cuda/common/fast_tanh.cuh"
#include "cuda/linear/plain_scores.cuh"

namespace softfuse::cuda {

// With a positive scale, a softcap and one temperature. The hardware's tanh makes the cap.
template <class Problem, int kColumns>
class UsualScores {
 public:
  __device__ __forceinline__ UsualScores(const Problem& problem, const Tile& tile)
      : problem_(problem), tile_(tile) {}

  __device__ __forceinline__ void make(Accumulator<float, kColumns>& acc, std::byte* /*memory*/,
                                       bool ranks, Best* bests) {
    add_any_bias(problem_.logits, tile_, acc);
#pragma unroll
    for (int half = 0; half < 2 && ranks; ++half) {
      float keys[kColumns / kQuad];
      acc.get_row(half, keys);
      bests[half].take(Slots{static_cast<int>(tile_.classes.first)}, keys);
    }
    const Scorer<float>& scorer = problem_.narrow_scorer;
    if (scorer.caps()) {
      const float largest = scorer.softcap * scorer.temperature_scale.inverse;
      inverse_largest_ = reciprocal(largest);
      acc.map(
          [&](int /*half*/, int /*slot*/, float raw) { return fast_tanh(scorer, raw) * largest; });
    } else if (scorer.changes()) {
      scorer.apply_factors(acc.values, kColumns / 2);
    }
  }

  [[nodiscard]] __device__ bool has_slopes() const { return problem_.narrow_scorer.caps(); }
  [[nodiscard]] __device__ float slope_of(float score) const {
    return tanh_slope(score * inverse_largest_);
  }
  __device__ static void apply_kept_slopes(Accumulator<float, kColumns>& /*acc*/) {}
  __device__ static float kept_slope(int /*half*/, int /*column*/) { return 1; }

 private:
  struct Slots {
    int first;

    __device__ static constexpr int count() { return kColumns / kQuad; }
    [[nodiscard]] __device__ int entry(int slot) const { return first + column_of(slot); }
  };

  const Problem& problem_;
  const Tile& tile_;
  float inverse_largest_ = 0;
};

// With any options. The slopes wait in shared memory, as there are no registers for them.
template <class Problem, int kColumns>
class AnyScores {
 public:
  __device__ __forceinline__ AnyScores(const Problem& problem, const Tile& tile)
      : problem_(problem),
        tile_(tile),
        rows_{problem.targets.template row_at<float>(problem, row_or_any(tile, 0)),
              problem.targets.template row_at<float>(problem, row_or_any(tile, 1))} {}

  __device__ __forceinline__ void make(Accumulator<float, kColumns>& acc, std::byte* memory,
                                       bool ranks, Best* bests) {
    add_any_bias(problem_.logits, tile_, acc);
    const bool has_any = problem_.masking.given || problem_.narrow_scorer.caps();
    slopes_ =
        memory != nullptr && has_any ? reinterpret_cast<Slopes*>(memory) + lane_index() : nullptr;
    // Unrolled, the options would not fit the instruction cache. So the accumulator is rotated.
#pragma unroll 1
    for (int slot = 0; slot < kColumns / kQuad; slot += kSlots) {
      Accumulator<float, kQuad * kSlots> part;
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        (i < 2 * kSlots ? part.values[i] : acc.values[i - 2 * kSlots]) = acc.values[i];
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float values[kSlots];
        part.get_row(half, values);
        score(half, slot, values, ranks, bests[half]);
#pragma unroll
        for (int i = 0; i < kSlots; ++i) acc.at(half, kColumns / kQuad - kSlots + i) = values[i];
      }
    }
  }

  __device__ static constexpr bool has_slopes() { return false; }
  __device__ static float slope_of(float /*score*/) { return 1; }

  __device__ __forceinline__ void apply_kept_slopes(Accumulator<float, kColumns>& acc) const {
    if (slopes_ == nullptr) return;
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += kFragmentSize) {
      const int half = i / kFragmentSize % 2;
      const int first = i / (2 * kFragmentSize) * kFragmentSize;
      float slopes[kFragmentSize];
      slopes_at(half, first).unpack(slopes);
#pragma unroll
      for (int slot = 0; slot < kFragmentSize; ++slot) {
        float& value = acc.at(half, first + slot);
        value = is_hidden(slopes[slot]) ? -0.0F : value * slopes[slot];
      }
    }
  }

  [[nodiscard]] __device__ float kept_slope(int half, int column) const {
    if (slopes_ == nullptr) return 1;
    const int slot = column / 8 * 2 + column % 2;
    Float16 slope;
    memcpy(&slope,
           reinterpret_cast<const std::byte*>(&slopes_at(half, slot)) + slot % kFragmentSize * 2,
           2);
    return fmaxf(widen(slope), 0);
  }

 private:
  static constexpr int kSlots = 2 * kFragmentSize;
  using Slopes = Packed<Float16, kFragmentSize>;

  [[nodiscard]] __device__ Slopes& slopes_at(int half, int slot) const {
    return slopes_[(slot / kFragmentSize * 2 + half) * kWarpSize];
  }

  __device__ __forceinline__ void score(int half, int slot, float* values, bool ranks,
                                        Best& best) const {
    const int column = column_of(slot);
    const GlobalFragment<kSlots, 2, RowKind::kOneAxis> all(
        problem_.entries, tile_.classes.first + column, 0, tile_.width() - column, 2 * kQuad);
    const auto fragment = problem_.visible_part(rows_[half], all);
    float others[kSlots];
    if (ranks) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) others[i] = values[i];
      problem_.template score<Until::kRanking>(rows_[half], fragment, others);
      best.take(fragment, others);
    }
    problem_.score(rows_[half], fragment, values, others);
#pragma unroll
    for (int i = 0; i < kSlots && slopes_ != nullptr; i += kFragmentSize) {
      slopes_at(half, slot + i) = Slopes::pack(others + i);
    }
  }

  const Problem& problem_;
  const Tile& tile_;
  SourceRow<float> rows_[2];  // NOLINT(modernize-use-default-member-init): from an argument.
  Slopes* slopes_ = nullptr;  // The lane's.
};

}  // namespace softfuse::cuda
