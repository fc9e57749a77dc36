#include "ops/linear/logit_tiles.h"

#include <algorithm>
#include <cmath>

#include "core/live_rows.h"

namespace softfuse {
namespace {

constexpr int64_t kKernelTile = 256;  // The most rows or classes that a kernel takes at once.

int64_t clamped_size(double wanted, int64_t least, int64_t whole) {
  const double size =
      std::min(std::max(wanted, static_cast<double>(least)), static_cast<double>(whole));
  return std::max<int64_t>(static_cast<int64_t>(size), 1);
}

// How many lines of `length` logits fit, where each also costs `extra`.
double lines_within(const TileCosts& costs, double room, int64_t length, double extra) {
  const double of_logits = costs.per_logit * static_cast<double>(length);
  return std::min(room / std::max(of_logits + extra, 1.0),
                  costs.most_for_logits / std::max(of_logits, 1e-9));
}

}  // namespace

Box Box::whole(const Dims& shape) {
  Box box{.first = shape, .shape = shape};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) box.first[axis] = 0;
  return box;
}

int64_t Box::rows() const { return element_count(Dims(std::span(shape.begin(), last()))); }

Box Box::with_classes(Span classes) const {
  Box box = *this;
  box.first[last()] = classes.first;
  box.shape[last()] = classes.size();
  return box;
}

std::optional<std::size_t> Box::axis_in(const Dims& array, Along along, std::size_t axis) const {
  std::optional<std::size_t> own;
  if (along == Along::kRows && axis < last() && !array.empty()) own = axis;
  if (along == Along::kClasses && axis == last()) own = 0;
  if (along == Along::kLogits && axis + array.size() > last())
    own = axis + array.size() - shape.size();
  return own && array[*own] != 1 ? own : std::nullopt;
}

int64_t Box::narrow(Dims& array, const Dims& strides, Along along) const {
  int64_t offset = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (const auto own = axis_in(array, along, axis)) {
      offset += first[axis] * strides[*own];
      array[*own] = shape[axis];
    }
  }
  return offset;
}

bool Box::is_first_at(const Dims& array, Along along) const {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (!axis_in(array, along, axis) && first[axis] > 0) return false;
  }
  return true;
}

bool Box::shares(const Dims& array, Along along, const Dims& logits) const {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (!axis_in(array, along, axis) && shape[axis] < logits[axis]) return true;
  }
  return false;
}

Tiles::Split Tiles::Split::of(int64_t length, int64_t most, int64_t unit) {
  if (length <= most) return {.length = length, .unit = length};
  return {.length = length, .unit = unit, .pieces = ceil_div(ceil_div(length, unit), most / unit)};
}

// The longer pieces come last, where the last unit may be short.
Span Tiles::Split::piece(int64_t index) const {
  if (pieces == 1) return {0, length};
  const int64_t units = ceil_div(length, unit);
  const int64_t shorter = pieces - units % pieces;
  const auto start = [&](int64_t at) {
    return std::min((at * (units / pieces) + std::max<int64_t>(at - shorter, 0)) * unit, length);
  };
  return {start(index), start(index + 1)};
}

Tiles::Tiles(const Dims& logits, TileSize size, bool corners_only)
    : logits_(logits), corners_only_(corners_only) {
  const std::size_t last = logits.size() - 1;
  const int64_t unit = size.classes >= 2 * kKernelTile ? kKernelTile : kSmallestTile.classes;
  classes_ = Split::of(logits[last], size.classes, unit);
  if (Box::whole(logits).rows() <= size.rows) return;

  std::size_t axis = last - 1;
  while (inner_ * logits[axis] <= size.rows) inner_ *= logits[axis--];
  axis_ = axis;
  outer_ = element_count(Dims(std::span(logits.begin(), axis)));
  // Whole units, so that the same rows are live in every tiling.
  const int64_t of_rows = size.rows >= 2 * kKernelTile ? kKernelTile : LiveRows::kUnit;
  rows_ = Split::of(logits[axis], size.rows / inner_, inner_ == 1 ? of_rows : 1);
}

Box Tiles::row_stripe(int64_t outer, int64_t piece) const {
  Box box = Box::whole(logits_);
  if (!axis_) return box;
  const Span own = rows_.piece(piece);
  box.first_row = (outer * rows_.length + own.first) * inner_;
  box.first[*axis_] = own.first;
  box.shape[*axis_] = own.size();
  for (std::size_t axis = *axis_; axis-- > 0; outer /= logits_[axis]) {
    box.first[axis] = outer % logits_[axis];
    box.shape[axis] = 1;
  }
  return box;
}

Box Tiles::first() const { return row_stripe(0, 0).with_classes(classes_.piece(0)); }

// The last but one stands in for the last where that is cut short.
int64_t Tiles::after(int64_t piece, const Split& split) const {
  return corners_only_ ? std::max(piece + 1, split.pieces - 2) : piece + 1;
}

void Tiles::for_each_row_stripe(const std::function<void(const Box&)>& visit) const {
  for (int64_t outer = 0; outer < (corners_only_ ? 1 : outer_); ++outer) {
    for (int64_t piece = 0; piece < rows_.pieces; piece = after(piece, rows_)) {
      visit(row_stripe(outer, piece));
    }
  }
}

void Tiles::for_each_class_stripe(const std::function<void(Span)>& visit) const {
  for (int64_t piece = 0; piece < classes_.pieces; piece = after(piece, classes_)) {
    visit(classes_.piece(piece));
  }
}

TileSize whole_rows_within(const TileCosts& costs, double room) {
  const auto [rows, classes] = costs.whole;
  const double wanted = lines_within(costs, room, classes, costs.per_row);
  return {clamped_size(wanted, kSmallestTile.rows, rows), std::max<int64_t>(classes, 1)};
}

LoopPlan plan_loop(const TileCosts& costs, double room) {
  constexpr int64_t kManyClasses = 1024;  // Over which adding to the sums of x costs little.
  constexpr double kMostForSums = 0.75;
  const auto [rows, classes] = costs.whole;
  if (room > 0 && lines_within(costs, room, classes, costs.per_row) >= static_cast<double>(rows)) {
    return {whole_rows_within(costs, room)};
  }

  // With all rows in each tile, the weight's gradient needs no sums.
  const double per_row = costs.per_row + costs.row_sums;
  const double across = lines_within(costs, room - per_row * static_cast<double>(rows), rows, 0);
  if (across >= kManyClasses || rows <= kSmallestTile.rows) {
    return {{std::max<int64_t>(rows, 1), clamped_size(across, kSmallestTile.classes, classes)}};
  }

  const double weight_sums = costs.class_sums * static_cast<double>(classes);
  const bool apart = weight_sums > kMostForSums * room;
  if (!apart) room = std::max(room - weight_sums, 0.0);
  // A square, or as near one as the classes allow.
  const double per_line = std::max({per_row, apart ? costs.per_row + costs.class_sums : 0, 1.0});
  const double side =
      std::min(2 * room / (per_line + std::sqrt(per_line * per_line + 4 * costs.per_logit * room)),
               std::sqrt(costs.most_for_logits / std::max(costs.per_logit, 1e-9)));
  const int64_t width = clamped_size(side, kSmallestTile.classes, classes);
  const double height = width < classes ? side : lines_within(costs, room, classes, costs.per_row);
  return {{clamped_size(height, kSmallestTile.rows, rows), width}, apart && width < classes};
}

}  // namespace softfuse
