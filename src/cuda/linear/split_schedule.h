// The work tiles of a product over live rows, whose number the host does not know. So the device
// sees to it that the last wave is full: it cuts that wave's tiles into pieces along their sums.
#pragma once

#include "core/linear/linear.h"

namespace softfuse::cuda {

class SplitSchedule {
 public:
  // As a work tile's part, which is otherwise its place among all pieces.
  static constexpr int64_t kWhole = -1;

  SOFTFUSE_INLINE SplitSchedule(const ProductProblem& problem, int64_t most_pieces)
      : logits_(problem.logits.live_part()) {
    if (logits_.features() == 0 && problem.blend.adds) return;
    const int64_t last_wave = logits_.work_tiles() % logits_.tiling.slots;
    if (last_wave > 0) {
      parts_ = logits_.tiling.parts_up_to(most_pieces / last_wave, last_wave, logits_.steps());
    }
    split_ = parts_ > 1 ? last_wave : 0;
    whole_ = logits_.work_tiles() - split_;
  }

  [[nodiscard]] SOFTFUSE_INLINE int64_t classes() const { return logits_.classes(); }
  [[nodiscard]] SOFTFUSE_INLINE int64_t split_tiles() const { return split_; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t pieces() const { return split_ * parts_; }
  [[nodiscard]] SOFTFUSE_INLINE int64_t work_tiles() const { return whole_ + pieces(); }

  [[nodiscard]] SOFTFUSE_INLINE LinearWorkTile work_tile(int64_t index) const {
    if (index >= whole_) return piece(index - whole_);
    LinearWorkTile tile = logits_.work_tile(index);
    tile.part = kWhole;
    return tile;
  }

  // A tile's pieces lie split_tiles() apart, so that neighbours read the same features.
  [[nodiscard]] SOFTFUSE_INLINE LinearWorkTile piece(int64_t place) const {
    int64_t part = place;
    LinearWorkTile tile = logits_.work_tile(whole_ + take_digit(part, split_));
    tile.features = logits_.features_of(part, parts_);
    tile.part = place;
    return tile;
  }

 private:
  Logits logits_;
  int64_t whole_ = 0;
  int64_t split_ = 0;
  int64_t parts_ = 1;
};

}  // namespace softfuse::cuda
