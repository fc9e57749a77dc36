// The gradients of k and v on Hopper. A warpgroup keeps its keys of both, and walks down the rows
// of every head that shares them. It makes the scores transposed, which suits the products that
// follow.
#include "cuda/sm90/attention/gradient.cuh"

namespace softfuse::cuda::sm90 {
namespace {

// What the filling warps find out about a stage's rows.
struct alignas(kVectorBytes) RowNotes {
  float exponents[kBox];
  float offsets[kBox];
  RowTerms<float> terms[kBox];
  int2 visible[kBox];  // The first key, and how many.
  bool are_quick;      // They are usual, and see all of the block's keys.
};
static_assert(sizeof(RowNotes) == kRowNoteBytes);

template <class T, int kSize>
struct KeyWalk {
  using Tile = BoxTile<kBox, kSize>;
  static constexpr bool kHasNotes = true;

  const AttentionGradientProblem& problem;
  int64_t index;
  GradientMemory<kSize> memory;
  Ring& ring;
  Ring& kept_ring;

  // Of q, or of upstream.
  [[nodiscard]] __device__ Tile rows_in(int stage, int operand) const {
    return Tile::in(memory.stages, 2 * stage + operand);
  }
  [[nodiscard]] __device__ RowNotes& notes_in(int stage) const {
    return reinterpret_cast<RowNotes*>(memory.spare(kGradientWarps))[stage];
  }

  // Calls `visit(matrix, first_key, first_row)` for each of the item's tiles that is not hidden.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(const Visit& visit) const {
#pragma unroll 1
    for (int done = 0;; ++done) {
      // Found anew, so that it takes no registers on the way.
      const FoldItem item = problem.item(opaque(index));
      const int64_t summed = item.visits.first / problem.row_tiles + done;
      const int64_t before = summed * problem.row_tiles;
      if (before >= item.visits.last || item.visits.size() == 0) return;
      const int64_t matrix = problem.fold.matrix(item.kept, summed);
      const Span seeing = problem.rows_seeing(matrix, item.rows);
      const Span own = overlap(
          seeing, {(item.visits.first - before) * kBox, (item.visits.last - before) * kBox});
      const int last = same_in_warp(own.size() > 0 ? static_cast<int>(own.last) : 0);
#pragma unroll 1
      for (int row = same_in_warp(static_cast<int>(own.first) & -kBox); row < last; row += kBox) {
        visit(static_cast<int>(matrix), static_cast<int>(item.rows.first), row);
      }
    }
  }

  // Each warp has a stage of its own, which gives it time to fetch the rows' terms.
  __device__ __forceinline__ void fill(const GradientMaps& maps, int warp) const {
    if (warp == 0 && lane_index() == 0) {
      const FoldItem item = problem.item(index);
      const int64_t matrix = problem.fold.matrix(item.kept, 0);
      memory.copy_kept(kept_ring, BoxSource(maps.k, problem.k, problem.batch, matrix),
                       BoxSource(maps.v, problem.v, problem.batch, matrix),
                       static_cast<int>(item.rows.first));
    }
    __syncwarp();
    for_each_tile([&](int matrix, int first_key, int first_row) {
      if (ring.stage() == warp) {
        ring.await_drained();
        copy_rows(maps, matrix, first_row, note_rows(matrix, first_key, first_row));
        ring.count_own_stores();
      }
      ring.advance();
    });
  }

  __device__ __forceinline__ void drain(int warp) const {
    Sums<float, kSize> of_keys;
    Sums<float, kSize> of_values;
    kept_ring.take();
    for_each_tile([&](int /*matrix*/, int first_key, int /*first_row*/) {
      add(warp / kWarpsInGroup, first_key + warp * kWarpRows, of_keys, of_values);
    });
    memory.template store<T>(problem.item(opaque(index)).target, of_keys,
                             problem.narrow_scorer.scale, warp);
    memory.template store<T>(problem.value_target(opaque(index)), of_values, 1, warp);
  }

 private:
  // Returns a bit for each row that may hold anything, since it is silent or sees none of the keys.
  [[nodiscard]] __device__ __forceinline__ std::uint64_t note_rows(int matrix, int first_key,
                                                                   int first_row) const {
    RowNotes& notes = notes_in(ring.stage());
    std::uint64_t unsafe = 0;
    bool are_quick = true;
#pragma unroll 1
    for (int at = 0; at < kBox; at += kWarpSize) {
      const int own = at + lane_index();
      const bool exists = first_row + own < problem.height();
      const int64_t row = matrix * problem.height() + first_row + (exists ? own : 0);
      const RowTerms<float> terms = problem.terms<float>(row);
      const Span seen = overlap({first_key, first_key + 2 * kBox},
                                problem.masking.visible(problem.rows, row, problem.length()));
      const int count = exists ? static_cast<int>(seen.size()) : 0;
      notes.exponents[own] = exponent_of(terms);
      notes.offsets[own] = terms.offset;
      notes.terms[own] = terms;
      notes.visible[own] = {static_cast<int>(seen.first), count};
      are_quick &= is_usual(terms) && count == 2 * kBox;
      const bool is_unsafe = exists && (terms.is_silent() || count == 0);
      unsafe |= std::uint64_t{__ballot_sync(~0U, static_cast<int>(is_unsafe))} << at;
    }
    are_quick = all_in_warp(are_quick);
    if (lane_index() == 0) notes.are_quick = are_quick;
    __syncwarp();
    return unsafe;
  }

  __device__ __forceinline__ void copy_rows(const GradientMaps& maps, int matrix, int first_row,
                                            std::uint64_t unsafe) const {
    if (unsafe != 0) {
#pragma unroll 1
      for (int i = 0; i < 2; ++i) {
        const Patch rows = operand<T>(i == 0 ? problem.q : problem.upstream, problem.batch, matrix);
        rows_in(ring.stage(), i)
            .copy_only(rows.rows_from(first_row, static_cast<int>(rows.rows) - first_row),
                       [&](int row) { return (unsafe >> row & 1U) == 0; });
      }
      if (lane_index() == 0) ring.expect(0);
    } else if (lane_index() == 0) {
      std::uint64_t* barrier = ring.expect(2 * Tile::kBytes);
      const BoxSource q(maps.q, problem.q, problem.batch, matrix);
      rows_in(ring.stage(), 0).copy(q, first_row, barrier);
      const BoxSource upstream(maps.upstream, problem.upstream, problem.batch, matrix);
      rows_in(ring.stage(), 1).copy(upstream, first_row, barrier);
    }
    __syncwarp();
  }

  // A thread's two rows of sums are keys here, and its slots are queries.
  __device__ __forceinline__ void add(int warpgroup, int warps_first_key,
                                      Sums<float, kSize>& of_keys,
                                      Sums<float, kSize>& of_values) const {
    Sums<float, kBox> scores;
    Sums<float, kBox> gradients;
    const int stage = ring.take();
    start_dots<T>(scores, memory.kept(warpgroup, 0), rows_in(stage, 0));
    start_dots<T>(gradients, memory.kept(warpgroup, 1), rows_in(stage, 1));
    const RowNotes& notes = notes_in(stage);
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
    ring.release_own_reads(stage);
  }

  // Two slots share a load.
  __device__ __forceinline__ static float pair_at(const float* by_row, int slot) {
    const float2 pair = reinterpret_cast<const float2*>(by_row)[slot / 2 * kQuad + place_in_quad()];
    return slot % 2 == 0 ? pair.x : pair.y;
  }
};

}  // namespace

void launch_key_gradient(const Queue& queue, const AttentionGradientProblem& problem,
                         const MatmulPlan& plan) {
  launch_walk<KeyWalk>(queue, problem, plan, kBox);
}

}  // namespace softfuse::cuda::sm90
