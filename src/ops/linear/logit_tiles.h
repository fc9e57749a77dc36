// Cuts a layer's logits into tiles that fit a workspace. Plain arithmetic on shapes.
#pragma once

#include <functional>
#include <optional>

#include "core/layout.h"
#include "ops/common/checks.h"

namespace softfuse {

// How an array lines up with the logits.
enum class Along : std::uint8_t {
  kRows,     // Its first axes are the rows', unless it is 0-d.
  kClasses,  // Its first axis is the classes'.
  kLogits,   // It is broadcast to them.
};

// Some classes of some rows, which follow each other in row-major order.
struct Box {
  Dims first;
  Dims shape;
  int64_t first_row = 0;

  static Box whole(const Dims& shape);

  [[nodiscard]] int64_t rows() const;
  [[nodiscard]] Span classes() const { return {first[last()], first[last()] + shape[last()]}; }
  [[nodiscard]] Box with_classes(Span classes) const;

  // What it has of an array.
  template <class AnyView>
  [[nodiscard]] AnyView cut(AnyView view, Along along) const {
    if (view.strides.empty()) view.strides = dense_strides(view.shape);
    const int64_t offset = narrow(view.shape, view.strides, along);
    using Byte = std::conditional_t<std::is_same_v<AnyView, View>, std::byte, const std::byte>;
    Byte* data = view.data != nullptr ? static_cast<Byte*>(view.data) : nowhere();
    view.data = data + offset * size_of(view.dtype);
    return view;
  }
  template <class AnyView>
  [[nodiscard]] std::optional<AnyView> cut(const std::optional<AnyView>& view, Along along) const {
    return view ? std::optional(cut(*view, along)) : std::nullopt;
  }

  // Of the boxes that have the same part of an array of this shape: whether it is the first, and
  // whether there are others.
  [[nodiscard]] bool is_first_at(const Dims& array, Along along) const;
  [[nodiscard]] bool shares(const Dims& array, Along along, const Dims& logits) const;

 private:
  [[nodiscard]] std::size_t last() const { return shape.size() - 1; }
  // The array's axis for one of the logits', unless it is broadcast along that.
  [[nodiscard]] std::optional<std::size_t> axis_in(const Dims& array, Along along,
                                                   std::size_t axis) const;
  int64_t narrow(Dims& array, const Dims& strides, Along along) const;
};

// Along the last axis, which unlike a box's is never taken for broadcast.
template <class AnyView>
[[nodiscard]] AnyView columns_of(const AnyView& array, Span columns) {
  AnyView part = Box::whole(array.shape).with_classes(columns).cut(array, Along::kLogits);
  part.shape[part.shape.size() - 1] = columns.size();
  return part;
}

struct TileSize {
  int64_t rows;
  int64_t classes;
};

// A backend multiplies fewer than 64 rows in another order. So that a logit has the same bits in
// every tiling, a tile has all rows or at least a third of these.
inline constexpr TileSize kSmallestTile{.rows = 192, .classes = 128};

// Nearly equal tiles of at most a size; always at least one.
class Tiles {
 public:
  // With `corners_only`, visits are limited to the first and last stripes. They have every size.
  Tiles(const Dims& logits, TileSize size, bool corners_only);

  [[nodiscard]] Box first() const;
  // Each has all classes.
  void for_each_row_stripe(const std::function<void(const Box&)>& visit) const;
  void for_each_class_stripe(const std::function<void(Span)>& visit) const;

 private:
  struct Split {
    int64_t length = 1;
    int64_t unit = 1;
    int64_t pieces = 1;

    static Split of(int64_t length, int64_t most, int64_t unit);
    [[nodiscard]] Span piece(int64_t index) const;
  };

  [[nodiscard]] Box row_stripe(int64_t outer, int64_t piece) const;
  [[nodiscard]] int64_t after(int64_t piece, const Split& split) const;

  Dims logits_;
  bool corners_only_;
  std::optional<std::size_t> axis_;  // Along which rows are split. Those before it have size 1.
  int64_t outer_ = 1;                // The positions along those...
  int64_t inner_ = 1;                // ...and along the row axes after it.
  Split rows_;
  Split classes_;
};

// A guess at the bytes that a loop over tiles needs.
struct TileCosts {
  TileSize whole;
  double per_logit = 0;
  double per_row = 0;
  double most_for_logits = 0;  // A larger tile would gain no speed.
  // A gradient that several tiles add to, if it needs an array of sums.
  double row_sums = 0;    // That of x, for each row.
  double class_sums = 0;  // That of the weight, for each class.
};

struct LoopPlan {
  TileSize tile;
  // The weight's sums do not fit, so its gradient takes a second loop, class by class.
  bool weight_apart = false;
};

// As large as `room` allows, and kSmallestTile for none.
LoopPlan plan_loop(const TileCosts& costs, double room);
TileSize whole_rows_within(const TileCosts& costs, double room);

}  // namespace softfuse
