// Shares the work tiles of a fused product among threads, each with scratch memory for its tiles.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "core/matmul/gradient.h"
#include "cpu/parallel.h"
#include "cpu/simd/engine.h"

namespace softfuse::cpu {

inline constexpr int kProductRows = 192;
inline constexpr int kProductKeys = 256;
inline constexpr int kProductColumns = 512;
inline constexpr int kAttentionRows = 384;
inline constexpr int kFewQueries = 8;  // They read k and v where those lie.

// How many terms of a score to add up at a time. Its error must stay within twice that of a
// library, which may add up a small depth in halves.
constexpr int64_t longest_chain(int64_t depth) {
  return depth < 2 * kProductKeys ? kProductKeys / 2 : kProductKeys;
}

// Attention's few queries read k where it lies, and its float8 pages are widened to bfloat16.
template <class Problem>
Engine engine_of(const Problem& problem) {
  if constexpr (requires { problem.queries; }) {
    if (problem.queries <= kFewQueries && !problem.is_invariant) return Engine::kFma;
  }
  return engine_for(problem.x.dtype, problem.wide);
}

// Of a work tile's rows, those whose weights are made at once: whole blocks of the engine's.
constexpr int band_rows_for(Engine engine) { return engine == Engine::kAmx ? kAmxBlock : 24; }
inline constexpr int kLargestBand = band_rows_for(Engine::kAmx);

// A problem's tiles are no larger than this, and so need no more memory.
struct TileSizes {
  int64_t rows;
  int64_t keys;
  int64_t columns;
  int64_t element_bytes;
  Engine engine;

  template <class Problem>
  explicit TileSizes(const Problem& problem)
      : rows(std::min<int64_t>(problem.height(), problem.tiling.rows)),
        keys(std::min<int64_t>(problem.length(), problem.tiling.keys)),
        columns(std::min<int64_t>(problem.width(), problem.tiling.columns)),
        element_bytes(problem.wide ? sizeof(double) : sizeof(float)),
        engine(engine_of(problem)) {}

  [[nodiscard]] int64_t bytes(int64_t height, int64_t width) const {
    return height * tile_row_bytes(width, element_bytes);
  }
  [[nodiscard]] int64_t band_rows() const { return std::min<int64_t>(rows, band_rows_for(engine)); }
  // Of a band's weights, all of which a product may read.
  [[nodiscard]] int64_t weight_rows() const {
    return engine == Engine::kAmx ? round_up(band_rows(), kAmxRows) : band_rows();
  }
  [[nodiscard]] int64_t row_state_bytes() const {
    return round_up(rows * int64_t{sizeof(SourceRow<double>) + sizeof(RunningState<double>)},
                    kCacheLine);
  }
  [[nodiscard]] int64_t left_bytes(int64_t height, int64_t depth) const {
    return cpu::left_bytes(engine, height, depth, element_bytes);
  }
  [[nodiscard]] int64_t right_bytes(int64_t depth, int64_t width) const {
    return cpu::right_bytes(engine, depth, width, element_bytes);
  }
};

// The hardware does not foresee a tile's jumps from row to row.
inline constexpr int kRowsFetchedAhead = 4;

// So many rows below an element of `a`.
inline std::uintptr_t address_below(const MatmulSource& problem, int64_t offset) {
  return address_of(problem.x, offset + kRowsFetchedAhead * problem.a.first.row_step);
}

// Calls `visit(tile)` for each tile of scores in a work tile that has a visible entry, cut to the
// scores.
template <class Problem, class Visit>
void for_each_tile(const Problem& problem, const FoldWorkTile& work_tile, const Visit& visit) {
  for (int64_t at = work_tile.visits.first; at < work_tile.visits.last; ++at) {
    ScoreTile tile = problem.tile(work_tile, at);
    if (problem.block_mask.at(tile.matrix).hides(tile.rows, tile.keys)) continue;
    const Span keys = problem.keys_of(tile.matrix, tile.rows);
    const Span seen = overlap(tile.keys, keys);
    if constexpr (requires { problem.hidden_visits(tile, keys); }) {
      if (seen.size() == 0) at += problem.hidden_visits(tile, keys) - 1;
    }
    tile.rows = overlap(tile.rows, {0, problem.height()});
    tile.keys.last = seen.last;
    if (seen.size() > 0) visit(tile);
  }
}

// `work` counts in entries of a softmax.
inline int team_of(int threads, int64_t work_tiles, double work) {
  const int useful = useful_threads(threads, static_cast<int64_t>(std::min(work, 0x1p60)));
  return static_cast<int>(std::clamp<int64_t>(work_tiles, 1, useful));
}

// Threads take the next work tile as they come free, since some work tiles are short. Each has a
// copy of `solve`, which may remember what its scratch memory holds.
template <class Solve>
void share_work_tiles(int team, int64_t work_tiles, std::byte* workspace, int64_t thread_bytes,
                      const Solve& solve) {
  workspace += -reinterpret_cast<std::uintptr_t>(workspace) % kCacheLine;
  std::atomic<int64_t> next = 0;
  parallel_for(team, team, [&](int64_t /*first*/, int64_t /*last*/, int thread) {
    Solve own = solve;
    for (int64_t work_tile = next++; work_tile < work_tiles; work_tile = next++) {
      own(work_tile, workspace + thread * thread_bytes);
    }
  });
}

template <class Problem>
int team_for(int threads, const Problem& problem) {
  constexpr double kColumnsPerEntry = 8;  // That take as long as a score's softmax.
  const double scores = static_cast<double>(problem.rows.count) * (problem.length() + 16);
  return team_of(threads, problem.work_tiles(), scores * (1 + problem.width() / kColumnsPerEntry));
}

template <class Problem>
std::size_t team_bytes(int threads, const Problem& problem, int64_t thread_bytes) {
  return team_for(threads, problem) * thread_bytes + kCacheLine;
}

template <class Problem>
void solve_work_tiles(int threads, const Problem& problem, std::byte* workspace,
                      int64_t thread_bytes,
                      void (*solve)(const Problem&, int64_t work_tile, std::byte* scratch)) {
  share_work_tiles(
      team_for(threads, problem), problem.work_tiles(), workspace, thread_bytes,
      [&](int64_t work_tile, std::byte* scratch) { solve(problem, work_tile, scratch); });
}

// Finishes the rows whose keys were split among work tiles, if any were.
void merge_parts(int threads, const MatmulProblem& problem);

}  // namespace softfuse::cpu
