#include "ops/common/sums.h"

#include "ops/common/row_layout.h"

namespace softfuse {
namespace {

// For terms that are `arrays` dense arrays over the kept axes, one after another.
void batched(SumMap& map, int64_t arrays) {
  map.summed = {.count = arrays, .size = {arrays}};
  map.summed_terms = {{map.kept.count}};
  map.kept_terms = dense_strides(map.kept);
}

}  // namespace

Summation::Summation(const Checks& checks, const Dims& shape, const ConstView& out) {
  const Dims steps = dense_strides(shape);
  AxisList kept(2, Order::kLogical);
  AxisList summed(1, Order::kLogical);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (axis < out.shape.size() && out.shape[axis] != 1) {
      kept.add(shape[axis], {steps[axis], out.strides[axis]});
    } else {
      summed.add(shape[axis], {steps[axis]});
    }
  }
  first_.kept = checked_extent(checks, "a gradient has", kept);
  first_.summed = checked_extent(checks, "a gradient is summed along", summed);
  first_.kept_terms = kept.strides(0);
  first_.summed_terms = summed.strides(0);
  first_.out = operand_of(out);
  first_.out.strides = kept.strides(1);
}

Summation::Summation(const Extent& kept, int64_t arrays, const Operand& out)
    : first_{.kept = kept, .out = out} {
  batched(first_, arrays);
}

void Summation::make_mean(const Operand& total_weight) {
  first_.is_mean = true;
  first_.total_weight = total_weight;
}

void Summation::place(Arena& arena) {
  int64_t arrays = first_.summed.count;
  for (SumMap level = first_; level.parts() > 1; batched(level, level.parts())) {
    arrays += level.parts();
  }
  terms_ = arena.take<double>(arrays * first_.kept.count);
  if (first_.is_mean) weights_ = arena.take<double>(arrays * first_.kept.count);
}

void Summation::run(const Backend& backend) const {
  SumMap level = first_;
  if (backend.checks().device() != Device::cpu() && level.kept.count == 1 &&
      level.summed.rank == 1 && level.summed_terms.step[0] == 1) {
    level.terms_per_part = SumMap::kTermsPerBlock;
  }
  for (int64_t first = 0;; batched(level, level.parts())) {
    const int64_t next = first + level.kept.count * level.summed.count;
    level.terms = terms_ + first;
    level.partial_terms = terms_ + next;
    if (first_.is_mean) {
      level.weights = weights_ + first;
      level.partial_weights = weights_ + next;
    }
    backend.run_map(level);
    if (level.parts() == 1) return;
    first = next;
  }
}

}  // namespace softfuse
