// Scores with at most a bias, a scale and one temperature, which stay in the registers of a
// product. A thread works on its two rows side by side, since few warps hide its latencies.
#pragma once

#include "cuda/linear/tile.cuh"

namespace softfuse::cuda {

// One warp stages a tile's, with -inf past the last class. The product is 0 there, or else x has a
// value that makes its whole row NaN.
template <int kColumns, class Problem>
__device__ __forceinline__ void stage_bias(const Problem& problem, Span classes, float* target) {
  static_assert(kColumns <= kWarpSize * kFragmentSize);
  if (const int column = lane_index() * kFragmentSize; column < kColumns) {
    const ClassFragment<kFragmentSize> fragment(problem.entries, classes.first + column,
                                                static_cast<int>(classes.size()) - column);
    float bias[kFragmentSize] = {};
    if (problem.logits.bias.present()) add_terms(fragment, problem.logits.bias, 0, bias);
    fragment.hide(bias);
    store_aligned<kFragmentSize>(target + column, bias);
  }
  __syncwarp();
}

template <int kColumns>
__device__ __forceinline__ void add_bias(Accumulator<float, kColumns>& acc, const float* staged) {
#pragma unroll
  for (int slot = 0; slot < kColumns / kQuad; slot += 2) {
    float pair[2];
    load_aligned<2>(staged + column_of(slot), pair);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc.at(i / 2, slot + i % 2) += pair[i % 2];
  }
}

// Few language models have a bias, and then only their last tile needs the staged one.
template <int kColumns>
__device__ __forceinline__ void add_any_bias(const Logits& logits, const Tile& tile,
                                             Accumulator<float, kColumns>& acc) {
  if (logits.bias.present() || !all_in_warp(tile.width() == kColumns)) add_bias(acc, tile.bias);
}

// The place of one of a thread's two rows. One that the tile lacks is another.
__device__ inline int64_t row_or_any(const Tile& tile, int half) {
  const int row = tile.warps_first() + row_in_warp(half);
  return row < tile.height() ? tile.rows.first + row : 0;
}

// An entry, once its row's max is known. Its weight is exp(score - max).
struct Weighed {
  float score;
  float log_weight;
  float weight;
};

template <int kColumns>
class PlainScores {
 public:
  // Of an accumulator that holds scores already.
  __device__ __forceinline__ explicit PlainScores(Accumulator<float, kColumns>& acc) : acc_(acc) {
    find_maxima();
  }

  __device__ __forceinline__ PlainScores(Accumulator<float, kColumns>& acc, const float* bias,
                                         const Scorer<float>& scorer)
      : acc_(acc) {
    add_bias(acc, bias);
    find_maxima();  // Before the branch, so that it overlaps the additions.
    if (scorer.changes()) {
      scorer.apply_factors(acc.values, kColumns / 2);
      find_maxima();
    }
  }

  // Calls `visit(value, half, slot)`.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) visit(acc_.at(i % 2, i / 2), i % 2, i / 2);
  }

  __device__ __forceinline__ void measure_leaving_weights(State<float>* states) const {
    measure(states, [](const Weighed& entry, int /*half*/, int /*slot*/) { return entry.weight; });
  }
  __device__ __forceinline__ void measure_leaving_logs(State<float>* states) const {
    measure(states,
            [](const Weighed& entry, int /*half*/, int /*slot*/) { return entry.log_weight; });
  }

  // Finds the states of the two rows. Each score becomes `leave(entry, half, slot)`.
  template <class Leave>
  __device__ __forceinline__ void measure(State<float>* states, const Leave& leave) const {
    const LaneScope quad(kQuad);
    states[0].max = max_of_row(0);
    states[1].max = max_of_row(1);
    float chains[2][kChains];
    for_each([&](float& value, int half, int slot) {
      const float shift = shift_for(states[half].max);
      const float weight = exp_below(value, shift);
      float& chain = chains[half][slot % kChains];
      chain = slot < kChains ? weight : chain + weight;
      value = leave(Weighed{value, value - shift, weight}, half, slot);
    });
    states[0].sum = quad.sum(pairwise_sum<kChains>(chains[0]));
    states[1].sum = quad.sum(pairwise_sum<kChains>(chains[1]));
  }

  [[nodiscard]] __device__ float max_of_row(int half) const {
    return LaneScope(kQuad).max(maxima_[half]);
  }

 private:
  static constexpr int kChains = 4;  // Of a row's max or sum, which do not wait for each other.

  __device__ __forceinline__ void find_maxima() {
    float chains[2][kChains];
    for_each([&](float value, int half, int slot) {
      float& chain = chains[half][slot % kChains];
      chain = slot < kChains ? value : max_or_nan(chain, value);
    });
    maxima_[0] = ClassFragment<kChains>::max(chains[0]);
    maxima_[1] = ClassFragment<kChains>::max(chains[1]);
  }

  Accumulator<float, kColumns>& acc_;
  float maxima_[2];  // Of the thread's own scores.
};

}  // namespace softfuse::cuda
