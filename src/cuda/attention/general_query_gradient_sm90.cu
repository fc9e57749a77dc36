// The gradient of q on Hopper, with softcap, a mask or dropout, or for wide heads.
#include "cuda/attention/query_mainloop_sm90.cuh"

namespace softfuse::cuda::sm90 {
namespace {

__device__ inline bool any_in_warpgroup(int warpgroup, bool holds) {
  constexpr int kFirstBarrier = 2;
  int result = 0;
  asm volatile(
      "{ .reg .pred own, any; setp.ne.b32 own, %2, 0; bar.red.or.pred any, %1, 128, own;"
      "  selp.b32 %0, 1, 0, any; }"
      : "=r"(result)
      : "r"(kFirstBarrier + warpgroup), "r"(static_cast<int>(holds)));
  return same_in_warp(result) != 0;
}

template <class T, int kSize>
struct GeneralQueryMainloop : QueryMainloop<T, kSize, false> {
  using Base = QueryMainloop<T, kSize, false>;
  using Base::kKeys, Base::memory, Base::problem, Base::pipeline;
  using Keys = typename Base::Keys;
  using Tile = Accumulator<float, kKeys>;

  __device__ __forceinline__ void consume(int warp) const {
    const ScoreTile own = this->strip();
    const int64_t first_row = own.rows.first + warp * kWarpRows;
    const SeenKeys seen(problem, own.matrix, first_row);
    const OwnTerms rows(problem, own.matrix, first_row);
    const MaskRows<kKeys> mask(problem, own.matrix, first_row);
    const RowDropout dropout =
        of_row(problem.dropout_of(0), own.matrix * problem.height() + first_row);
    const int warpgroup = warp / kWarpsInGroup;
    const int first = same_in_warp(static_cast<int>(own.keys.first));
    const int last = same_in_warp(static_cast<int>(own.keys.last));
    const bool hides = has_boolean_mask(problem);
    KeyBits<kKeys> shown;
    if (hides && first < last) mask.read(first, shown);
    Accumulator<float, kSize> acc;

    this->kept_pipeline.take();
#pragma unroll 1
    for (int key = first; key < last; key += kKeys) {
      const int of_values = pipeline.take();
      const int of_keys = pipeline.take();
      const auto look_ahead = [&] {
        if (hides && key + kKeys < last) mask.read(key + kKeys, shown);
      };
      if (hides && !any_in_warpgroup(warpgroup, shown.has_any())) {
        pipeline.release(of_values);
        pipeline.release(of_keys);
        look_ahead();
        continue;
      }
      Tile scores;
      Tile gradients;
      const Keys keys = Keys::in(memory.stages, of_keys);
      start_dots<T>(scores, memory.kept(warpgroup, 0), keys);
      start_dots<T>(gradients, memory.kept(warpgroup, 1), Keys::in(memory.stages, of_values));
      const Tile extra = load_added(mask, key);
      KeyBits<kKeys> kept;
      if (problem.dropout.active) kept = KeyBits<kKeys>::kept(dropout, key);

      await_product<1>(scores);
      const Tile slopes = score_tile(problem, scores, extra);
      if (hides) shown.replace_others(scores, -kInfinity<float>);
      if (!seen.has_all(key, kKeys)) seen.hide_others(scores, key, -kInfinity<float>);
      exponentiate_tile(
          scores, rows.are_usual, [&](int half, int /*slot*/) { return rows.exponents[half]; },
          [&](int half, int /*slot*/) { return rows.terms[half]; });
      take_slopes(problem, scores, slopes);
      pin(scores);

      await_product<0>(gradients);
      pipeline.release(of_values);
      if (problem.dropout.active) {
        const auto scale = static_cast<float>(problem.dropout.scale);
        gradients.map(
            [&](int half, int slot, float dot) { return kept.has(half, slot) ? dot * scale : 0; });
      }
      gradients.map([&](int half, int slot, float dot) {
        return gradient_of(scores.at(half, slot), dot, rows.terms[half]);
      });
      Weights<T, kKeys>(gradients).start_adding(acc, keys);
      look_ahead();
      await_product<0>(acc);
      pipeline.release(of_keys);
    }
    this->store(acc, warp);
  }

 private:
  __device__ __forceinline__ Tile load_added(const MaskRows<kKeys>& mask, int key) const {
    Tile added;
    if (!problem.masking.adds()) return added;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float row[kKeys / kQuad];
      mask.template load<T>(half, key, row);
      added.set_row(half, row);
    }
    return added;
  }
};

}  // namespace

void launch_general_query_gradient(const Queue& queue, const AttentionGradientProblem& problem,
                                   const MatmulPlan& plan) {
  launch_mainloop<GeneralQueryMainloop, 4 * kBox>(queue, problem, plan, gradient_keys(false));
}

}  // namespace softfuse::cuda::sm90
