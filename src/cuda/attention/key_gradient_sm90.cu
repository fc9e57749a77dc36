// The gradients of k and v on Hopper, where the options at most hide a range.
#include "cuda/attention/key_mainloop_sm90.cuh"

namespace softfuse::cuda::sm90 {
namespace {

struct alignas(kVectorBytes) RowNotes {
  static constexpr int kProducerRegisters = kUsualProducerRegisters;

  float exponents[kBox];
  float offsets[kBox];
  RowTerms<float> terms[kBox];
  int2 visible[kBox];  // The first key, and how many.
  bool are_quick;      // They are usual, and see all of the block's keys.

  __device__ __forceinline__ NotedRows take(const AttentionGradientProblem& problem, int matrix,
                                            int first_key, int first_row) {
    std::uint64_t unsafe = 0;
    bool all_quick = true;
#pragma unroll 1
    for (int at = 0; at < kBox; at += kWarpSize) {
      const int own = at + lane_index();
      const KeyedRow row(problem, matrix, first_row + own, first_key);
      exponents[own] = exponent_of(row.terms);
      offsets[own] = row.terms.offset;
      terms[own] = row.terms;
      visible[own] = {row.first_seen, row.seen};
      all_quick &= is_usual(row.terms) && row.seen == 2 * kBox;
      const bool is_unsafe = row.exists && (row.terms.is_silent() || row.seen == 0);
      unsafe |= std::uint64_t{__ballot_sync(~0U, static_cast<int>(is_unsafe))} << at;
    }
    all_quick = all_in_warp(all_quick);
    if (lane_index() == 0) are_quick = all_quick;
    __syncwarp();
    return {.unsafe = unsafe, .are_needed = true};
  }
};
static_assert(sizeof(RowNotes) == row_note_bytes(true));

template <class T, int kSize>
struct PlainKeyMainloop : KeyMainloop<T, kSize, RowNotes> {
  using Base = KeyMainloop<T, kSize, RowNotes>;
  using Base::memory, Base::problem, Base::pipeline, Base::rows_in;

  __device__ __forceinline__ void consume(int warp) const {
    this->mainloop(warp, 1,
                   [&](int first_key, Accumulator<float, kSize>& of_keys,
                       Accumulator<float, kSize>& of_values) {
                     add(warp / kWarpsInGroup, first_key + warp * kWarpRows, of_keys, of_values);
                   });
  }

 private:
  // A thread's two rows of the accumulator are keys here, and its slots are queries.
  __device__ __forceinline__ void add(int warpgroup, int warps_first_key,
                                      Accumulator<float, kSize>& of_keys,
                                      Accumulator<float, kSize>& of_values) const {
    Accumulator<float, kBox> scores;
    Accumulator<float, kBox> gradients;
    const int stage = pipeline.take();
    start_dots<T>(scores, memory.kept(warpgroup, 0), rows_in(stage, 0));
    start_dots<T>(gradients, memory.kept(warpgroup, 1), rows_in(stage, 1));
    const RowNotes& notes = this->notes_in(stage);
    const bool is_quick = same_in_warp(static_cast<int>(notes.are_quick)) != 0;
    const float scale = problem.narrow_scorer.scale;

    await_product<1>(scores);
    if (is_quick) {
      scores.map([&](int /*half*/, int slot, float raw) {
        return two_to_the(fmaf(raw, scale * kLog2E, pair_at(notes.exponents, slot)));
      });
    } else {
      scores.map([&](int half, int slot, float raw) {
        const int2 visible = notes.visible[column_of(slot)];
        const unsigned place = warps_first_key + row_in_warp(half) - visible.x;
        const unsigned count = visible.y;
        const float probability = probability_of(raw * scale, notes.terms[column_of(slot)]);
        return place < count ? probability : 0;
      });
    }
    pin(scores);

    await_product<0>(gradients);
    if (is_quick) {
      gradients.map([&](int half, int slot, float dot) {
        return scores.at(half, slot) * (dot + pair_at(notes.offsets, slot));
      });
    } else {
      gradients.map([&](int half, int slot, float dot) {
        return gradient_of(scores.at(half, slot), dot, notes.terms[column_of(slot)]);
      });
    }
    Weights<T, kBox> probabilities(scores);
    Weights<T, kBox> of_scores(gradients);
    probabilities.start_adding(of_values, rows_in(stage, 1));
    of_scores.start_adding(of_keys, rows_in(stage, 0));
    await_product<0>(of_keys);
    pin(of_values);
    pipeline.release_own_reads(stage);
  }
};

}  // namespace

void launch_key_gradient(const Queue& queue, const AttentionGradientProblem& problem,
                         const MatmulPlan& plan) {
  launch_mainloop<PlainKeyMainloop, 2 * kBox>(queue, problem, plan, kBox);
}

}  // namespace softfuse::cuda::sm90
