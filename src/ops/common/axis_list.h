// Simplifies the axes that several arrays step along together.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdlib>
#include <span>

#include "core/layout.h"
#include "softfuse/view.h"

namespace softfuse {

inline Operand operand_of(const ConstView& view) {
  // Operand serves inputs and outputs alike; only outputs are written through it.
  return {.data = static_cast<std::byte*>(const_cast<void*>(view.data)), .dtype = view.dtype};
}

// A view's stride along one of its axes, where a 0-d view or an axis of size 1 is broadcast.
inline int64_t broadcast_stride(const ConstView& view, std::size_t axis) {
  return view.shape.empty() || view.shape[axis] == 1 ? 0 : view.strides[axis];
}

// The same along an axis of an array of `rank` axes, with which the view's last axes line up.
inline int64_t broadcast_stride(const ConstView& view, std::size_t axis, std::size_t rank) {
  const std::size_t missing = rank - view.shape.size();
  return axis < missing ? 0 : broadcast_stride(view, axis - missing);
}

inline int64_t broadcast_size(const ConstView& view, std::size_t axis, std::size_t rank) {
  const std::size_t missing = rank - view.shape.size();
  return axis < missing ? 1 : view.shape[axis - missing];
}

enum class Order : std::uint8_t {
  kMemory,  // By the first array's strides, smallest first.
  kLogical  // Row-major, so that an index means the same whatever the strides.
};

class AxisList {
 public:
  static constexpr std::size_t kMostArrays = 24;
  using Steps = std::array<int64_t, kMostArrays>;

  AxisList(std::size_t arrays, Order order) : arrays_(arrays), order_(order) {}

  // Before any axis is added.
  void configure(std::size_t arrays, Order order) {
    arrays_ = arrays;
    order_ = order;
  }

  // Outermost first. `steps` has one for each array.
  void add(int64_t size, const Steps& steps) {
    if (size == 1) return;
    // A broadcast axis goes last, so that the innermost axis is one that moves through memory.
    const auto key = [&](const Steps& of) {
      return order_ == Order::kLogical ? 0 : static_cast<std::uint64_t>(std::abs(of[0])) - 1;
    };
    std::size_t place = rank_++;
    for (; place > 0 && key(axes_[place - 1].steps) >= key(steps); --place) {
      axes_[place] = axes_[place - 1];
    }
    axes_[place] = {.size = size, .steps = steps};
  }

  // Joins neighbours along which every array steps evenly. Leaves at least one axis.
  void simplify() {
    const auto is_empty = [](const Axis& axis) { return axis.size == 0; };
    const bool empty = std::any_of(axes_.begin(), axes_.begin() + rank_, is_empty);
    if (empty || rank_ == 0) {
      axes_[0].size = empty ? 0 : 1;
      axes_[0].steps.fill(1);
      rank_ = 1;
    }
    std::size_t last = 0;
    for (std::size_t next = 1; next < rank_; ++next) {
      const auto continues = [&](int64_t inner, int64_t outer) {
        return inner * axes_[last].size == outer;
      };
      const Steps& inner = axes_[last].steps;
      if (std::equal(inner.begin(), inner.begin() + arrays_, axes_[next].steps.begin(),
                     continues)) {
        axes_[last].size *= axes_[next].size;
      } else {
        axes_[++last] = axes_[next];
      }
    }
    rank_ = last + 1;
  }

  [[nodiscard]] std::size_t rank() const { return rank_; }

  // The innermost axes, as many as a kernel can step along.
  [[nodiscard]] Extent extent() const {
    Extent extent{.rank = static_cast<int>(kernel_rank())};
    for (std::size_t axis = 0; axis < kernel_rank(); ++axis) {
      extent.size[axis] = axes_[axis].size;
      extent.count *= axes_[axis].size;
    }
    extent.find_inverses();
    return extent;
  }

  [[nodiscard]] Strides strides(std::size_t array) const {
    Strides strides;
    for (std::size_t axis = 0; axis < kernel_rank(); ++axis) {
      strides.step[axis] = axes_[axis].steps[array];
    }
    return strides;
  }

  // Calls `launch` once for each position along the axes beyond a kernel's, with the operands
  // moved there. Nearly always there are no such axes, and one call.
  template <class Launch>
  void for_each_batch(std::span<Operand* const> operands, const Launch& launch) const {
    traverse(rank_, operands, launch);
  }

 private:
  struct Axis {
    int64_t size;
    Steps steps;
  };

  [[nodiscard]] std::size_t kernel_rank() const { return std::min<std::size_t>(rank_, kMaxAxes); }

  template <class Launch>
  void traverse(std::size_t rank, std::span<Operand* const> operands, const Launch& launch) const {
    if (rank <= kMaxAxes) {
      launch();
      return;
    }
    const Axis& axis = axes_[rank - 1];
    const auto move = [&](int64_t positions) {
      for (std::size_t i = 0; i < operands.size(); ++i) {
        Operand& operand = *operands[i];
        if (operand.present()) operand.data += positions * axis.steps[i] * size_of(operand.dtype);
      }
    };
    for (int64_t position = 0; position < axis.size; ++position) {
      move(position);
      traverse(rank - 1, operands, launch);
      move(-position);
    }
  }

  std::array<Axis, kMaxRank> axes_;
  std::size_t arrays_;
  Order order_;
  std::size_t rank_ = 0;
};

// Calls `visit(array, offset)` for each element of a view in host memory.
template <class Visit>
void for_each_element(const ConstView& view, const Visit& visit) {
  AxisList axes(1, Order::kMemory);
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    axes.add(view.shape[axis], {view.strides[axis]});
  }
  axes.simplify();
  const Extent extent = axes.extent();
  Operand array = operand_of(view);
  array.strides = axes.strides(0);
  axes.for_each_batch(std::array{&array}, [&] {
    for (int64_t i = 0; i < extent.count; ++i) visit(array, array.offset(extent, i));
  });
}

}  // namespace softfuse
