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

// What is left in place of the scores once they are measured.
enum class Leave : std::uint8_t { kScores, kWeights, kLogWeights };

template <int kColumns>
class PlainScores {
 public:
  __device__ __forceinline__ PlainScores(Accumulator<float, kColumns>& acc, const float* bias,
                                         const Scorer<float>& scorer, bool adds_bias = true)
      : acc_(acc) {
    if (adds_bias) {
      float pair[2];
      for_each([&](float& value, int half, int slot) {
        if (half == 0 && slot % 2 == 0) load_aligned<2>(bias + column_of(slot), pair);
        value += pair[slot % 2];
      });
    }
    find_maxima();  // Before the branch, so that it overlaps the additions.
    if (scorer.changes()) {
      scorer.scale_all(acc.values, kColumns / 2);
      scorer.apply_temperature(acc.values, kColumns / 2);
      find_maxima();
    }
  }

  // Calls `visit(value, half, slot)`.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) visit(acc_.at(i % 2, i / 2), i % 2, i / 2);
  }

  // The states of the two rows. A weight is exp(score - max).
  template <Leave kLeave>
  __device__ __forceinline__ void measure(State<float>* states) const {
    measure<kLeave>(states,
                    [](float /*log_weight*/, float /*weight*/, int /*half*/, int /*slot*/) {});
  }

  // The same, with a call of `visit(log_weight, weight, half, slot)` for each score.
  template <Leave kLeave, class Visit>
  __device__ __forceinline__ void measure(State<float>* states, const Visit& visit) const {
    const LaneScope quad(kQuad);
    states[0].max = max_of_row(0);
    states[1].max = max_of_row(1);
    float chains[2][kChains];
    for_each([&](float& value, int half, int slot) {
      const float shift = shift_for(states[half].max);
      const float weight = exp_below(value, shift);
      float& chain = chains[half][slot % kChains];
      chain = slot < kChains ? weight : chain + weight;
      visit(value - shift, weight, half, slot);
      if (kLeave != Leave::kScores) value = kLeave == Leave::kWeights ? weight : value - shift;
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
