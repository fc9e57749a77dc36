// What the two forms of the gradients of k and v on Hopper share. A warpgroup keeps its keys of
// both, and loops over the rows of every head that shares them. It makes the scores transposed,
// which suits the products that follow.
#pragma once

#include "cuda/attention/gradient_sm90.cuh"

namespace softfuse::cuda::sm90 {

// A row as a block's keys meet it. One past the end of its matrix is the last, and sees nothing.
struct KeyedRow {
  bool exists;
  int64_t index;
  RowTerms<float> terms;
  int first_seen;
  int seen;

  __device__ __forceinline__ KeyedRow(const AttentionGradientProblem& problem, int matrix, int row,
                                      int first_key)
      : exists(row < problem.height()),
        index(matrix * problem.height() + (exists ? row : problem.height() - 1)),
        terms(problem.terms<float>(index)) {
    const Span keys = overlap({first_key, first_key + 2 * kBox}, problem.visible(index));
    first_seen = static_cast<int>(keys.first);
    seen = exists ? static_cast<int>(keys.size()) : 0;
  }
};

struct NotedRows {
  // A bit for each that may hold anything, since it is silent or sees none of the keys.
  std::uint64_t unsafe;
  bool are_needed;
};

// Two slots share a load.
__device__ __forceinline__ float pair_at(const float* by_row, int slot) {
  const float2 pair = reinterpret_cast<const float2*>(by_row)[slot / 2 * kQuad + place_in_quad()];
  return slot % 2 == 0 ? pair.x : pair.y;
}

// `Notes` are what the producer warps find out about a stage's rows.
template <class T, int kSize, class Notes>
struct KeyMainloop : GradientMainloop<kSize> {
  using Base = GradientMainloop<kSize>;
  using Base::index, Base::kept_pipeline, Base::memory, Base::problem, Base::pipeline;
  static constexpr int kStages = streamed_tiles(kSize) / 2;
  static constexpr bool kTakesBoth = kSize <= 2 * kBox;
  static constexpr int kProducerRegisters = Notes::kProducerRegisters;
  static constexpr bool kHasNotes = true;
  using Rows = BoxTile<kBox, kSize>;

  // Of q, or of upstream.
  [[nodiscard]] __device__ Rows rows_in(int stage, int operand) const {
    return Rows::in(memory.stages, 2 * stage + operand);
  }
  [[nodiscard]] __device__ Notes& notes_in(int stage) const {
    return reinterpret_cast<Notes*>(memory.spare(kGradientWarps))[stage];
  }

  // Calls `visit(matrix, first_key, first_row)` for each tile of scores in the work tile that is
  // not hidden.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(const Visit& visit) const {
#pragma unroll 1
    for (int done = 0;; ++done) {
      // Found anew, so that it takes no registers on the way.
      const FoldWorkTile work_tile = problem.work_tile(opaque(index));
      const int64_t summed = work_tile.visits.first / problem.row_tiles + done;
      const int64_t before = summed * problem.row_tiles;
      if (before >= work_tile.visits.last || work_tile.visits.size() == 0) return;
      const int64_t matrix = problem.fold.matrix(work_tile.kept, summed);
      const Span seeing = problem.rows_seeing(matrix, work_tile.rows);
      const Span own = overlap(seeing, {(work_tile.visits.first - before) * kBox,
                                        (work_tile.visits.last - before) * kBox});
      const int last = same_in_warp(own.size() > 0 ? static_cast<int>(own.last) : 0);
#pragma unroll 1
      for (int row = same_in_warp(static_cast<int>(own.first) & -kBox); row < last; row += kBox) {
        visit(static_cast<int>(matrix), static_cast<int>(work_tile.rows.first), row);
      }
    }
  }

  // Each warp has a stage of its own, which gives it time to fetch the rows' terms.
  __device__ __forceinline__ void produce(const GradientMaps& maps, int warp) const {
    if (warp == 0 && lane_index() == 0) {
      const FoldWorkTile work_tile = problem.work_tile(index);
      const int64_t matrix = problem.fold.matrix(work_tile.kept, 0);
      memory.copy_kept(kept_pipeline, BoxSource(maps.k, problem.k, problem.batch, matrix),
                       BoxSource(maps.v, problem.v, problem.batch, matrix),
                       static_cast<int>(work_tile.rows.first));
    }
    __syncwarp();
    for_each_tile([&](int matrix, int first_key, int first_row) {
      if (pipeline.stage() == warp) {
        pipeline.await_empty();
        copy_rows(maps, matrix, first_row,
                  notes_in(warp).take(problem, matrix, first_key, first_row));
        pipeline.count_own_stores();
      }
      pipeline.advance();
    });
  }

  // Calls `add(first_key, of_keys, of_values)` for each stage, and stores the accumulators. Unless
  // it takes both, they are the same one, which the problem's side names.
  template <class Add>
  __device__ __forceinline__ void mainloop(int warp, float value_factor, const Add& add) const {
    Accumulator<float, kSize> acc[kTakesBoth ? 2 : 1];
    kept_pipeline.take();
    for_each_tile([&](int /*matrix*/, int first_key, int /*first_row*/) {
      add(first_key, acc[0], acc[kTakesBoth ? 1 : 0]);
    });
    const float factor = makes_keys() ? problem.narrow_scorer.scale : value_factor;
    memory.template store<T>(problem.work_tile(opaque(index)).target, acc[0], factor, warp);
    if constexpr (kTakesBoth) {
      memory.template store<T>(problem.value_target(opaque(index)), acc[1], value_factor, warp);
    }
  }

  [[nodiscard]] __device__ bool makes_keys() const { return kTakesBoth || problem.wants_scores(); }

 private:
  __device__ __forceinline__ void copy_rows(const GradientMaps& maps, int matrix, int first_row,
                                            NotedRows noted) const {
    if (!noted.are_needed) {
      if (lane_index() == 0) pipeline.expect(0);
    } else if (noted.unsafe != 0) {
#pragma unroll 1
      for (int i = 0; i < 2; ++i) {
        const MatrixView rows =
            operand<T>(i == 0 ? problem.q : problem.upstream, problem.batch, matrix);
        rows_in(pipeline.stage(), i)
            .copy_only(rows.rows_from(first_row, static_cast<int>(rows.rows) - first_row),
                       [&](int row) { return (noted.unsafe >> row & 1U) == 0; });
      }
      if (lane_index() == 0) pipeline.expect(0);
    } else if (lane_index() == 0) {
      std::uint64_t* barrier = pipeline.expect(2 * Rows::kBytes);
      const BoxSource q(maps.q, problem.q, problem.batch, matrix);
      rows_in(pipeline.stage(), 0).copy(q, first_row, barrier);
      const BoxSource upstream(maps.upstream, problem.upstream, problem.batch, matrix);
      rows_in(pipeline.stage(), 1).copy(upstream, first_row, barrier);
    }
    __syncwarp();
  }
};

}  // namespace softfuse::cuda::sm90
