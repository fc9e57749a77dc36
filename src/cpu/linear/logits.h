// A tile of logits in a thread's scratch memory: the source of every linear operation.
#pragma once

#include <algorithm>

#include "core/linear/linear.h"
#include "cpu/matmul/work_tiles.h"

namespace softfuse::cpu {

inline constexpr int kTileClasses = 1024;
inline constexpr int kStreamedFeatures = 1024;
// Fewer work tiles than this would leave threads idle, so tiles shrink to reach it.
inline constexpr int kFewestLinearWorkTiles = 16;

// For a result of at most kTileClasses in a chunk.
Tiling tiling_of(const Logits& logits);

// The tile lies at the front of the scratch memory, and what the product needs behind it.
class LogitTile {
 public:
  template <class Problem>
  explicit LogitTile(const Problem& problem)
      : LogitTile(problem.logits, problem.rows, problem.wide) {}

  [[nodiscard]] const Logits& logits() const { return logits_; }
  [[nodiscard]] const Extent& all_rows() const { return all_rows_; }
  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t classes() const { return classes_; }
  [[nodiscard]] bool streams_weight() const;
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
  LogitTile(const Logits& logits, const Extent& all_rows, bool wide);

  [[nodiscard]] int team(int threads) const;

  const Logits& logits_;
  const Extent& all_rows_;
  int64_t size_;  // Of an element.
  int64_t rows_;
  int64_t classes_;
};

}  // namespace softfuse::cpu
