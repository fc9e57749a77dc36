// merge_states and state_logsumexp.
#include "softfuse/states.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "core/problems.h"
#include "ops/axis_list.h"
#include "ops/backend.h"
#include "ops/checks.h"

namespace softfuse {
namespace {

// Merges two checked states into `merged` or, where that has null data, into `logsumexp`.
void merge_pair(const Backend& backend, const Dims& shape, const ConstStateView& first,
                const ConstStateView& second, const ConstStateView& merged,
                const ConstView& logsumexp = {}) {
  constexpr std::size_t kOperands = 7;
  MergeProblem problem;
  const std::array<const ConstView*, kOperands> views{
      &first.max, &first.sum, &second.max, &second.sum, &merged.max, &merged.sum, &logsumexp};
  const std::array<Operand*, kOperands> operands{
      &problem.first.max,  &problem.first.sum,  &problem.second.max, &problem.second.sum,
      &problem.merged.max, &problem.merged.sum, &problem.logsumexp};

  AxisList<kOperands> axes;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    AxisList<kOperands>::Steps steps{};
    std::ranges::transform(views, steps.begin(),
                           [&](const ConstView* view) { return broadcast_stride(*view, axis); });
    axes.add(shape[axis], steps);
  }
  axes.simplify();
  problem.rows = axes.extent();
  for (std::size_t i = 0; i < kOperands; ++i) {
    *operands[i] = operand_of(*views[i]);
    operands[i]->strides = axes.strides(i);
  }
  if (problem.rows.count > 0) axes.for_each_batch(operands, [&] { backend.run(problem); });
}

// Merges pairwise, so that the error grows with the logarithm of the number of states. Results on
// the way are float64 states in the workspace, two for each level of the tree below its root.
class MergeCall {
 public:
  MergeCall(std::span<const ConstStateView> states, const StateView& out)
      : checks_("merge_states", out.max.device), states_(states), out_(checks_.output(out)) {
    if (states.empty()) checks_.fail("states is empty; expected at least one state");
    for (const ConstStateView& given : states) {
      const ConstStateView state = checks_.input(given);
      if (!state.max.shape.empty()) checks_.shape("a state", state.max, out_.max.shape);
      // A max rounded to float32 would no longer be the one that its sum is measured against.
      if (state.max.dtype == DType::kFloat64) checks_.dtype("out", out_.max, DType::kFloat64);
      checks_.same_or_disjoint("out.max", out_.max, "state.max", state.max);
      checks_.same_or_disjoint("out.sum", out_.sum, "state.sum", state.sum);
      checks_.disjoint("out.max", out_.max, "state.sum", state.sum);
      checks_.disjoint("out.sum", out_.sum, "state.max", state.max);
    }
  }

  [[nodiscard]] std::size_t workspace_size() const {
    const std::size_t levels = std::bit_width(states_.size() - 1);
    return (std::max<std::size_t>(levels, 1) - 1) * 2 * state_bytes();
  }

  void run(const Context& context) const {
    Backend backend(checks_, context);
    if (state_bytes() > 0) merge_into(backend, out_, states_, backend.reserve(workspace_size()));
  }

 private:
  [[nodiscard]] std::size_t state_bytes() const {
    const Dims& shape = out_.max.shape;
    return 2 * sizeof(double) *
           std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
  }

  [[nodiscard]] ConstStateView state_in(const std::byte* memory) const {
    ConstStateView state;
    state.max = {.data = memory, .dtype = DType::kFloat64, .shape = out_.max.shape};
    state.max.device = checks_.device();
    state.sum = state.max;
    state.sum.data = memory + state_bytes() / 2;
    return checks_.input(state);
  }

  void merge_into(const Backend& backend, const ConstStateView& out,
                  std::span<const ConstStateView> states, std::byte* memory) const {
    const auto side = [&](std::span<const ConstStateView> part, std::size_t slot) {
      if (part.size() <= 1) return part.empty() ? ConstStateView{} : checks_.input(part.front());
      const ConstStateView result = state_in(memory + slot * state_bytes());
      merge_into(backend, result, part, memory + 2 * state_bytes());
      return result;
    };
    const std::size_t half = ceil_div(states.size(), 2);
    const ConstStateView first = side(states.first(half), 0);
    merge_pair(backend, out.max.shape, first, side(states.subspan(half), 1), out);
  }

  Checks checks_;
  std::span<const ConstStateView> states_;
  ConstStateView out_;
};

}  // namespace

void merge_states(std::span<const ConstStateView> states, const StateView& out,
                  const Context& context) {
  MergeCall(states, out).run(context);
}

std::size_t merge_states_workspace_size(std::span<const ConstStateView> states,
                                        const StateView& out, const Context& /*context*/) {
  return MergeCall(states, out).workspace_size();
}

void state_logsumexp(const ConstStateView& state, const View& out, const Context& context) {
  const Checks checks("state_logsumexp", state.max.device);
  const ConstStateView source = checks.input(state);
  const ConstView result = checks.output("out", out);
  checks.shape("out", result, source.max.shape);
  checks.dtype("out", result, source.max.dtype);
  checks.same_or_disjoint("out", result, "state.max", source.max);
  checks.same_or_disjoint("out", result, "state.sum", source.sum);
  merge_pair(Backend(checks, context), result.shape, source, {}, {}, result);
}

}  // namespace softfuse
