// merge_outputs, forward and backward.
#include <vector>

#include "core/matmul/output_maps.h"
#include "ops/common/positions.h"
#include "softfuse/matmul.h"

namespace softfuse {
namespace {

int64_t last_of(const Dims& dims) { return dims[dims.size() - 1]; }

// Checks a call's arrays against the shape of the merged result. Inputs come first.
class PartChecks {
 public:
  PartChecks(std::string_view operation, const ConstView& merged)
      : checks_(operation, merged.device), shape_(merged.shape) {
    if (shape_.empty()) checks_.fail("out is 0-d; expected (..., d)");
    rows_ = Dims(std::span(shape_.begin(), shape_.size() - 1));
  }

  [[nodiscard]] const Checks& checks() const { return checks_; }
  [[nodiscard]] const Dims& rows() const { return rows_; }

  ConstView input(std::string_view name, const ConstView& view, bool per_row) {
    if (!per_row || !view.shape.empty()) checks_.shape(name, view, per_row ? rows_ : shape_);
    return arrays_.emplace_back(name, checks_.input(name, view)).second;
  }

  ConstPartView input(const ConstPartView& part) {
    const ConstStateView state = checks_.input(part.state);
    return {input("a part", part.out, false),
            {input("state.max", state.max, true), input("state.sum", state.sum, true)}};
  }

  ConstView output(std::string_view name, const View& view, bool per_row) {
    checks_.shape(name, view, per_row ? rows_ : shape_);
    if (per_row) checks_.dtype(name, view, reduced_dtype(view.dtype));
    const ConstView result = checks_.output(name, view);
    for (const auto& [other_name, other] : arrays_) {
      checks_.disjoint(name, result, other_name, other);
    }
    return arrays_.emplace_back(name, result).second;
  }

 private:
  Checks checks_;
  Dims shape_;
  Dims rows_;
  std::vector<std::pair<std::string_view, ConstView>> arrays_;
};

class Bindings {
 public:
  void add(Operand& operand, const ConstView& view) { list_.push_back({&operand, &view}); }

  void add(Matrix& matrix, const ConstView& view) {
    if (!view.strides.empty()) matrix.entries = {{last_of(view.strides)}};
    is_wide_ = is_wide_ || view.dtype == DType::kFloat64;
    add(static_cast<Operand&>(matrix), view);
  }

  void add(PartOperand& operand, const ConstPartView& part) {
    add(operand.out, part.out);
    add(operand.state.max, part.state.max);
    add(operand.state.sum, part.state.sum);
  }

  template <class Map>
  void run(const Backend& backend, const Dims& rows, Map& map) const {
    map.wide = is_wide_;
    run_over(backend, rows, map, list_);
  }

 private:
  std::vector<Binding> list_;
  bool is_wide_ = false;
};

void merge_few(const Backend& backend, std::span<const ConstPartView> parts,
               const ConstPartView& merged) {
  MergeOutputsMap map{.width = last_of(merged.out.shape),
                      .fragment_size = backend.map_shape().fragment_size,
                      .part_count = static_cast<int>(parts.size())};
  Bindings bindings;
  bindings.add(map.merged, merged);
  for (std::size_t i = 0; i < parts.size(); ++i) bindings.add(map.parts[i], parts[i]);
  bindings.run(backend, merged.state.max.shape, map);
}

ConstView float64_like(const ConstView& view, Arena& arena) {
  return {arena.take<double>(element_count(view.shape)), DType::kFloat64, view.shape,
          dense_strides(view.shape), view.device};
}

}  // namespace

void merge_outputs(std::span<const ConstPartView> parts, const PartView& merged,
                   const Context& context) {
  PartChecks call("merge_outputs", merged.out);
  const Checks& checks = call.checks();
  if (parts.empty()) checks.fail("parts is empty; expected at least one part");
  std::vector<ConstPartView> checked;
  for (const ConstPartView& part : parts) {
    checked.push_back(call.input(part));
    checks.dtype("a part", part.out, parts.front().out.dtype);
    // A max rounded to float32 would no longer be the one that its sum is measured against.
    if (part.state.max.dtype == DType::kFloat64) {
      checks.dtype("out.max", merged.state.max, DType::kFloat64);
    }
  }
  checks.dtype("out.sum", merged.state.sum, merged.state.max.dtype);
  const ConstPartView result{call.output("out", merged.out, false),
                             {call.output("out.max", merged.state.max, true),
                              call.output("out.sum", merged.state.sum, true)}};

  // Many parts merge a few at a time, into two float64 parts that take turns.
  constexpr std::size_t kFew = MergeOutputsMap::kMostParts;
  Backend backend(checks, context);
  std::vector<ConstPartView> carried(
      std::min<std::size_t>(ceil_div(parts.size() - 1, kFew - 1), 3));
  if (!carried.empty()) carried.pop_back();
  const bool reserved = backend.reserve_for([&](Arena& arena) {
    for (ConstPartView& part : carried) {
      part = {float64_like(result.out, arena),
              {float64_like(result.state.max, arena), float64_like(result.state.sum, arena)}};
    }
  });
  if (!reserved) return;
  std::span<ConstPartView> left(checked);
  for (std::size_t turn = 0; left.size() > kFew; ++turn) {
    merge_few(backend, left.first(kFew), carried[turn % 2]);
    left = left.subspan(kFew - 1);
    left.front() = carried[turn % 2];
  }
  merge_few(backend, left, result);
}

void merge_outputs_backward(const ConstPartView& part, const ConstPartView& merged,
                            const PartUpstream& upstream, const Gradients& gradients,
                            const Context& context) {
  PartChecks call("merge_outputs_backward", merged.out);
  if (gradients.mask || gradients.temperature || gradients.target || gradients.v ||
      gradients.weight || gradients.bias || gradients.residual) {
    call.checks().fail("a gradient other than x and state_sum is set; expected only those");
  }
  const ConstPartView own = call.input(part);
  const ConstPartView whole = call.input(merged);
  const ConstView from = call.input("upstream.out", upstream.out, false);
  ConstView sum_from;
  ConstView of_out;
  ConstView of_sum;
  if (upstream.state_sum) sum_from = call.input("upstream.state_sum", *upstream.state_sum, true);
  if (gradients.x) of_out = call.output("gradients.x", *gradients.x, false);
  if (gradients.state_sum) of_sum = call.output("gradients.state_sum", *gradients.state_sum, true);

  OutputGradientMap map{.width = last_of(whole.out.shape)};
  Bindings bindings;
  bindings.add(map.part, own);
  bindings.add(map.merged, whole);
  bindings.add(map.upstream, from);
  bindings.add(map.sum_upstream, sum_from);
  bindings.add(map.out_gradient, of_out);
  bindings.add(map.sum_gradient, of_sum);
  bindings.run(Backend(call.checks(), context), call.rows(), map);
}

}  // namespace softfuse
