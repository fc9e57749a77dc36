// The gradient of q on Hopper, where the options at most hide a range.
#include "cuda/attention/query_mainloop_sm90.cuh"

namespace softfuse::cuda::sm90 {
namespace {

template <class T, int kSize>
struct PlainQueryMainloop : QueryMainloop<T, kSize, true> {
  using Base = QueryMainloop<T, kSize, true>;
  using Base::kKeys, Base::memory, Base::problem, Base::pipeline;
  using Keys = typename Base::Keys;

  __device__ __forceinline__ void consume(int warp) const {
    const ScoreTile own = this->strip();
    const int64_t first_row = own.rows.first + warp * kWarpRows;
    const SeenKeys seen(problem, own.matrix, first_row);
    const OwnTerms rows(problem, own.matrix, first_row);
    const float scale = problem.narrow_scorer.scale;
    const int last = same_in_warp(static_cast<int>(own.keys.last));
    Accumulator<float, kSize> acc;

    this->kept_pipeline.take();
#pragma unroll 1
    for (int key = same_in_warp(static_cast<int>(own.keys.first)); key < last; key += kKeys) {
      Accumulator<float, kKeys> scores;
      Accumulator<float, kKeys> gradients;
      const int of_values = pipeline.take();
      const int of_keys = pipeline.take();
      const Keys keys = Keys::in(memory.stages, of_keys);
      start_dots<T>(scores, memory.kept(warp / kWarpsInGroup, 0), keys);
      start_dots<T>(gradients, memory.kept(warp / kWarpsInGroup, 1),
                    Keys::in(memory.stages, of_values));
      const bool is_quick = rows.are_usual && seen.has_all(key, kKeys);

      await_product<1>(scores);
      if (is_quick) {
        scores.map([&](int half, int /*slot*/, float raw) {
          return two_to_the(fmaf(raw, scale * kLog2E, rows.exponents[half]));
        });
      } else {
        scores.map([&](int half, int /*slot*/, float raw) {
          return probability_of(raw * scale, rows.terms[half]);
        });
        seen.hide_others(scores, key, 0);
      }
      pin(scores);

      await_product<0>(gradients);
      pipeline.release(of_values);
      if (is_quick) {
        gradients.map([&](int half, int slot, float dot) {
          return scores.at(half, slot) * (dot + rows.terms[half].offset);
        });
      } else {
        gradients.map([&](int half, int slot, float dot) {
          return gradient_of(scores.at(half, slot), dot, rows.terms[half]);
        });
      }
      Weights<T, kKeys>(gradients).start_adding(acc, keys);
      await_product<0>(acc);
      pipeline.release(of_keys);
    }
    this->store(acc, warp);
  }
};

}  // namespace

void launch_query_gradient(const Queue& queue, const AttentionGradientProblem& problem,
                           const MatmulPlan& plan) {
  launch_mainloop<PlainQueryMainloop, 2 * kBox>(queue, problem, plan, gradient_keys(true));
}

}  // namespace softfuse::cuda::sm90
