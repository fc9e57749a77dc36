// The epilogue of linear_softmax_topk for a few of few classes, as in a router of experts. The tile
// has whole rows, and each quad takes the best that is left of its two, k times over.
#pragma once

#include "cuda/linear/plain_scores.cuh"
#include "cuda/topk/choices.cuh"

namespace softfuse::cuda {

template <class T, int kColumns>
class RoutingEpilogue {
 public:
  using Problem = LinearTopKProblem;
  static constexpr bool kIsPlain = true;

  __device__ RoutingEpilogue(const Problem& problem, const Tile& tile)
      : problem_(problem), tile_(tile) {}

  template <class Link>
  __device__ __forceinline__ void take(Accumulator<float, kColumns>& acc, Link& link) const {
    if (same_in_warp(tile_.warps_height()) <= 0) return;
    // The scale is positive, so the logits rank as their scores would without rounding.
    const PlainScores<kColumns> logits(acc, tile_.bias, {});
    State<float> states[2] = {{logits.max_of_row(0), 0}, {logits.max_of_row(1), 0}};
    Key keys[2][kSlots];
    logits.for_each([&](float logit, int half, int slot) {
      states[half].sum += exp_below(score_of(logit, states[half].max), 0.0F);
      const bool is_there = column_of(slot) < tile_.width();
      keys[half][slot] = is_there ? Rank<float>::of(logit, 1) : Rank<float>::kAbsent;
    });
    for (State<float>& state : states) state.sum = LaneScope(kQuad).sum(state.sum);

    auto& choices = *reinterpret_cast<Choice(*)[kMostRouted][kWarpRows]>(link.scratch());
    static_assert(sizeof choices <= kSpareBytes);
    __syncwarp();
#pragma unroll 1
    for (int place = 0; place < problem_.k; ++place) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Choice best = take_best(keys[half], kQuad, [](int slot) { return column_of(slot); });
        if (place_in_quad() == 0) choices[place][row_in_warp(half)] = best;
      }
    }
    __syncwarp();

    // Two lanes to a row.
    const int half = place_in_quad() % 2;
    State<float> own = states[0];
    if (half == 1) own = states[1];
    if (const int row = row_in_warp(half); row < tile_.warps_height())
      write(row, own, place_in_quad() / 2, [&](int place) { return choices[place][row]; });
    __syncwarp();
  }

 private:
  using Key = Rank<float>::Key;
  static constexpr int kSlots = kColumns / kQuad;

  // Measured from its row's largest, so that it cannot overflow.
  [[nodiscard]] __device__ __forceinline__ float score_of(float logit, float largest) const {
    const Scorer<float>& scorer = problem_.narrow_scorer;
    return (logit - shift_for(largest)) * (scorer.scale * scorer.temperature_scale.inverse);
  }

  // Every second result of one of the warp's rows, from `first` on. The state's max is a logit.
  template <class ChoiceAt>
  __device__ __forceinline__ void write(int row, State<float> state, int first,
                                        const ChoiceAt& choice_at) const {
    const auto k = static_cast<int>(problem_.k);
    const float largest = state.max;
    const auto score_at = [&](int place) { return score_of(choice_at(place).score(), largest); };
    state.max = score_of(largest, largest);
    if (problem_.renormalize)
      state =
          merge<float>(ThreadScope{}, k, [&](int i) { return state_of_score<float>(score_at(i)); });
    const auto normaliser = problem_.normaliser(state);
#pragma unroll 1
    for (int place = first; place < k; place += 2) {
      problem_.write(tile_.rows.first + tile_.warps_first() + row, place, score_at(place),
                     choice_at(place).entry, normaliser);
    }
  }

  const Problem& problem_;
  const Tile& tile_;
};

}  // namespace softfuse::cuda
