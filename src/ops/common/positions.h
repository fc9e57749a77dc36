// Maps whose arrays meet position by position.
#pragma once

#include <span>

#include "ops/common/axis_list.h"
#include "ops/common/backend.h"

namespace softfuse {

// An operand and its checked view, which is 0-d or begins with the map's axes. A view with null
// data leaves the operand absent.
struct Binding {
  Operand* operand;
  const ConstView* view;
};

template <class Map>
void run_over(const Backend& backend, const Dims& shape, Map& map,
              std::span<const Binding> bindings) {
  AxisList axes(bindings.size(), Order::kMemory);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    AxisList::Steps steps{};
    std::ranges::transform(bindings, steps.begin(),
                           [&](const Binding& each) { return broadcast_stride(*each.view, axis); });
    axes.add(shape[axis], steps);
  }
  axes.simplify();
  map.rows = axes.extent();
  std::array<Operand*, AxisList::kMostArrays> operands{};
  for (std::size_t i = 0; i < bindings.size(); ++i) {
    operands[i] = bindings[i].operand;
    *operands[i] = operand_of(*bindings[i].view);
    operands[i]->strides = axes.strides(i);
  }
  if (backend.only_asks()) return;
  axes.for_each_batch(std::span(operands).first(bindings.size()), [&] { backend.run_map(map); });
}

}  // namespace softfuse
