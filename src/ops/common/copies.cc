#include "ops/common/copies.h"

#include <algorithm>

#include "core/array_maps.h"
#include "ops/common/overlap.h"
#include "ops/common/row_layout.h"
#include "ops/common/sums.h"

namespace softfuse {
namespace {

constexpr int64_t kLineBytes = 128;

}  // namespace

View scratch_view(const Dims& shape, DType dtype, Device device) {
  constexpr int64_t kManyLines = 8;
  if (shape.empty()) return {nowhere(), dtype, {}, {}, device};
  Dims padded = shape;
  int64_t& length = padded[shape.size() - 1];
  const bool is_long = length * size_of(dtype) >= kManyLines * kLineBytes;
  length = round_up(length, (is_long ? kLineBytes : int64_t{Arena::kAlignment}) / size_of(dtype));
  return {nowhere(), dtype, shape, dense_strides(padded), device};
}

void give_memory(Arena& arena, View& scratch) {
  int64_t elements = is_empty(scratch) ? 0 : 1;
  if (!scratch.shape.empty()) {
    const std::size_t last = scratch.shape.size() - 1;
    // A lone row is padded like any other.
    elements *=
        last == 0 ? round_up(scratch.shape[0], kLineBytes) : scratch.shape[0] * scratch.strides[0];
  }
  scratch.data = arena.take<std::byte>(elements * size_of(scratch.dtype), kLineBytes);
}

View take_array(Arena& arena, const Dims& shape, DType dtype, Device device) {
  View array = scratch_view(shape, dtype, device);
  give_memory(arena, array);
  return array;
}

Matrix spaced_rows(const Operand& start, const Extent& rows, int64_t stripe, int64_t pitch) {
  Matrix matrix{{start.data, start.dtype, dense_strides(rows)}, {{1}}};
  for (int64_t& step : matrix.strides.step) step *= pitch;
  matrix.end = start.data + stripe * pitch * size_of(start.dtype);
  return matrix;
}

Matrix take_rows(Arena& arena, const Extent& rows, int64_t stripe, int64_t pitch, DType dtype) {
  return spaced_rows({arena.take<std::byte>(stripe * pitch * size_of(dtype)), dtype}, rows, stripe,
                     pitch);
}

void follow(Matrix& operand, const View& scratch) {
  operand.data = static_cast<std::byte*>(scratch.data);
  operand.end = is_empty(scratch) ? nullptr : end_of(scratch);
}

void copy(const Backend& backend, Arena& arena, const ConstView& source, const ConstView& target,
          const Blend& blend, bool only_finite, const LiveRows& live) {
  constexpr int64_t kFewestPerPart = 16;
  if (is_empty(target)) return;
  const std::size_t rank = source.shape.size();
  AxisList kept(2, Order::kLogical);
  AxisList summed(1, Order::kLogical);
  for (std::size_t axis = 0; axis < rank; ++axis) {
    (broadcast_size(target, axis, rank) == 1 ? summed : kept)
        .add(source.shape[axis], {source.strides[axis], broadcast_stride(target, axis, rank)});
  }
  const MapShape wanted = backend.map_shape();
  CopyMap map{.kept = checked_extent(backend.checks(), "an array has", kept),
              .summed = checked_extent(backend.checks(), "a gradient is summed along", summed),
              .summed_source = summed.strides(0),
              .live = live,
              .blend = blend,
              .only_finite = only_finite,
              .width = wanted.fragment_size};
  const auto over_kept = [&](const ConstView& view, const Strides& strides) {
    return Matrix{{operand_of(view).data, view.dtype, strides}, {{strides.step[0]}}};
  };
  map.source = over_kept(source, kept.strides(0));
  map.target = over_kept(target, kept.strides(1));
  map.parts = std::clamp<int64_t>(wanted.items / map.fragments(), 1,
                                  std::max<int64_t>(map.summed.count / kFewestPerPart, 1));
  if (map.parts == 1) {
    backend.run_map(map);
    return;
  }
  const Arena::Loan loan(arena);
  Summation sum(map.kept, map.parts, map.target);
  sum.place(arena);
  map.partials = sum.terms();
  backend.run_map(map);
  sum.run(backend);
}

std::optional<ConstView> with_contiguous_rows(const Backend& backend, Arena& arena,
                                              const ConstView& array) {
  constexpr int64_t kShortestSide = 32;
  constexpr int64_t kFewestElements = 1 << 20;
  const auto is_long_side = [&](std::size_t axis) { return array.shape[axis] >= kShortestSide; };
  const std::size_t last = array.shape.size() - 1;
  const auto inner =
      static_cast<std::size_t>(std::ranges::find(array.strides, 1) - array.strides.begin());
  const int64_t count = element_count(array.shape);
  if (array.device == Device::cpu() || array.dtype == DType::kFloat64 || count < kFewestElements ||
      inner >= last || array.strides[last] == 1 || !is_long_side(inner) || !is_long_side(last)) {
    return std::nullopt;
  }
  ConstView dense{arena.take<std::byte>(count * size_of(array.dtype), kLineBytes), array.dtype,
                  array.shape, dense_strides(array.shape), array.device};
  copy(backend, arena, array, dense);
  return dense;
}

// As the sum of no terms.
void set_to_zero(const Backend& backend, Arena& arena, const ConstView& target) {
  ConstView none{target.data, target.dtype, {0}, {0}, target.device};
  for (const int64_t size : target.shape) {
    none.shape.push_back(size);
    none.strides.push_back(0);
  }
  copy(backend, arena, none, target);
}

}  // namespace softfuse
