// A tile of logits in a thread's scratch memory: the source of every linear operation.
#pragma once

#include <algorithm>

#include "core/linear/linear.h"
#include "cpu/matmul/work_tiles.h"

namespace softfuse::cpu {

inline constexpr int kTileClasses = 1024;
inline constexpr int kStreamedFeatures = 1024;
// The error of so many rows evens out. That of fewer must be small in each.
inline constexpr int kManyRows = 64;
// Fewer work tiles than this would leave threads idle, so tiles shrink to reach it.
inline constexpr int kFewestLinearWorkTiles = 16;

// A loss makes its logits again in tiles of other sizes, and needs the same bits.
template <class Problem>
bool is_in_order(const Problem& problem) {
  if constexpr (requires { problem.in_order; }) return problem.in_order;
  return false;
}

Engine engine_of(const Logits& logits, bool wide, bool in_order);

// For a result of at most kTileClasses in a chunk. A long sum that `has_parts` makes up for few
// tiles.
Tiling tiling_of(const Logits& logits, Engine engine, bool has_parts);

template <class Problem>
Tiling tiling_of(const Problem& problem, bool has_parts = false) {
  return tiling_of(problem.logits, engine_of(problem.logits, problem.wide, is_in_order(problem)),
                   has_parts);
}

// The tile lies at the front of the scratch memory, and what the product needs behind it.
class LogitTile {
 public:
  template <class Problem>
  explicit LogitTile(const Problem& problem)
      : LogitTile(problem.logits, problem.rows, problem.wide, is_in_order(problem)) {}

  [[nodiscard]] const Logits& logits() const { return logits_; }
  [[nodiscard]] const Extent& all_rows() const { return all_rows_; }
  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t classes() const { return classes_; }
  [[nodiscard]] Engine engine() const { return engine_; }
  // Of a strip of the weight.
  [[nodiscard]] int64_t strip_depth() const;
  [[nodiscard]] int64_t strip_classes() const;
  [[nodiscard]] bool streams_weight() const;
  [[nodiscard]] bool has_weight_on_left() const;
  [[nodiscard]] int64_t bytes() const;
  [[nodiscard]] int64_t pitch() const { return tile_row_bytes(classes_, size_) / size_; }

  // For a work tile's rows and features, and at most kTileClasses.
  void fill(const LinearWorkTile& work_tile, Span classes, std::byte* scratch) const;

  // Calls `solve(work_tile, scratch)` for each work tile, with `extra_bytes` after this tile's.
  template <class Solve>
  void share_out(int threads, std::byte* workspace, int64_t extra_bytes, const Solve& solve) const {
    share_work_tiles(
        team(threads), logits_.work_tiles(), workspace, bytes() + extra_bytes,
        [&](int64_t index, std::byte* scratch) { solve(logits_.work_tile(index), scratch); });
  }
  [[nodiscard]] std::size_t workspace_size(int threads, int64_t extra_bytes) const {
    return team(threads) * (bytes() + extra_bytes) + kCacheLine;
  }

 private:
  LogitTile(const Logits& logits, const Extent& all_rows, bool wide, bool in_order);

  [[nodiscard]] int team(int threads) const;

  const Logits& logits_;
  const Extent& all_rows_;
  bool in_order_;
  Engine engine_;
  int64_t size_;  // Of an element.
  int64_t rows_;
  int64_t classes_;
};

}  // namespace softfuse::cpu
