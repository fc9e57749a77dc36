// A tile of logits in a thread's scratch memory: the source of every linear operation.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/linear/loss.h"
#include "cpu/matmul/work_tiles.h"

namespace softfuse::cpu {

inline constexpr int kTileClasses = 1024;
inline constexpr int kStreamedFeatures = 1024;
// The error of so many rows evens out. That of fewer must be small in each.
inline constexpr int kManyRows = 64;
// Fewer work tiles than this would leave threads idle, so tiles shrink to reach it.
inline constexpr int kFewestLinearWorkTiles = 16;

template <class Problem>
inline constexpr bool kIsLoss =
    std::is_same_v<Problem, LinearLossProblem> || std::is_same_v<Problem, LinearGradientProblem>;

// A loss makes its logits again in tiles of other sizes, and needs the same bits.
template <class Problem>
bool is_in_order(const Problem& problem) {
  if constexpr (requires { problem.in_order; }) return problem.in_order;
  return kIsLoss<Problem>;
}

Engine engine_of(const Logits& logits, bool wide, bool in_order);

template <class Problem>
Engine linear_engine_of(const Problem& problem) {
  return engine_of(problem.logits, problem.wide, is_in_order(problem));
}

int tile_rows_for(const Logits& logits, Engine engine, int classes, int64_t fewest);

// For about `fewest` tiles or more, each of at most kTileClasses and whole `units` of them.
Tiling tiling_of(const Logits& logits, Engine engine, int64_t fewest, int unit);

template <class Problem>
Tiling tiling_of(const Problem& problem, int64_t fewest = kFewestLinearWorkTiles) {
  return tiling_of(problem.logits, linear_engine_of(problem), fewest,
                   kIsLoss<Problem> ? LossChunk::kLength : kCacheLine);
}

// The tile of x that a thread's scratch memory still has, if any.
struct HeldTile {
  const std::byte* data = nullptr;
  int64_t rows = 0;
  int64_t features = 0;
  bool is_irregular = false;
};

struct TileEpilogue {
  MatrixView out;
  const void* visit;
  void (*call)(const void* visit, const LinearWorkTile& part);
};

// The tile lies at the front of the scratch memory, and what the product needs behind it.
class LogitTile {
 public:
  template <class Problem>
  explicit LogitTile(const Problem& problem)
      : LogitTile(problem.logits, problem.rows, problem.wide, is_in_order(problem), true,
                  kIsLoss<Problem> || std::is_same_v<Problem, ProductProblem>) {}

  // For the rows or features that turn out to be live, in no more memory.
  [[nodiscard]] LogitTile for_part(const Logits& live) const;

  [[nodiscard]] const Logits& logits() const { return logits_; }
  [[nodiscard]] const Extent& all_rows() const { return all_rows_; }
  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t classes() const { return classes_; }
  [[nodiscard]] Engine engine() const { return engine_; }
  // Of a strip of the weight.
  [[nodiscard]] int64_t strip_depth() const;
  [[nodiscard]] int64_t strip_classes() const;
  // Whether both operands are read where they lie.
  [[nodiscard]] bool is_unpacked() const;
  [[nodiscard]] bool streams_weight() const;
  [[nodiscard]] bool has_weight_on_left() const;
  // Whether all features of x are packed at once, and stay for later tiles.
  [[nodiscard]] bool holds_x() const { return holds_x_; }
  [[nodiscard]] int64_t bytes() const;
  [[nodiscard]] int64_t pitch() const { return tile_row_bytes(classes_, size_) / size_; }

  // Fills the tile with each classes() of a work tile in turn, and calls `visit(part)` for those.
  // It fetches the same part of `out` beforehand, if that has any.
  template <class Visit>
  void pour(const LinearWorkTile& work_tile, std::byte* scratch, HeldTile& held,
            const MatrixView& out, const Visit& visit) const {
    pour_erased(work_tile, scratch, held,
                {out, &visit, [](const void* erased, const LinearWorkTile& part) {
                   (*static_cast<const Visit*>(erased))(part);
                 }});
  }

  // Pours all work tiles into `epilogue(problem, part, tile, pitch)`.
  template <class Problem>
  void pour_all(void (*epilogue)(const Problem&, const LinearWorkTile&, std::byte*, int64_t),
                int threads, const Problem& problem, const MatrixView& out,
                std::byte* workspace) const {
    share_out(threads, workspace, 0,
              [&, held = HeldTile()](const LinearWorkTile& work_tile, std::byte* scratch) mutable {
                pour(work_tile, scratch, held, out, [&](const LinearWorkTile& part) {
                  epilogue(problem, part, scratch, pitch());
                });
              });
  }

  // Calls `solve(work_tile, scratch)` for each work tile, with `extra_bytes` after this tile's.
  template <class Solve>
  void share_out(int threads, std::byte* workspace, int64_t extra_bytes, const Solve& solve) const {
    share_work_tiles(team(threads), logits_.work_tiles(), workspace, bytes() + extra_bytes,
                     [this, own = solve](int64_t index, std::byte* scratch) mutable {
                       own(logits_.work_tile(index), scratch);
                     });
  }
  [[nodiscard]] std::size_t workspace_size(int threads, int64_t extra_bytes) const {
    return team(threads) * (bytes() + extra_bytes) + kCacheLine;
  }

 private:
  LogitTile(const Logits& logits, const Extent& all_rows, bool wide, bool in_order, bool may_hold,
            bool may_narrow);

  void pour_erased(const LinearWorkTile& work_tile, std::byte* scratch, HeldTile& held,
                   const TileEpilogue& epilogue) const;
  [[nodiscard]] bool may_choose_order() const;
  [[nodiscard]] bool can_hold_x() const;
  [[nodiscard]] int team(int threads) const;

  const Logits& logits_;
  const Extent& all_rows_;
  bool in_order_;
  Engine engine_;
  int64_t size_;  // Of an element.
  int64_t rows_;
  int64_t classes_;
  bool may_narrow_;  // The epilogue takes any part of a chunk.
  bool holds_x_;
};

}  // namespace softfuse::cpu
