// merge_states and state_logsumexp, forward and backward.
#include "softfuse/states.h"

#include <algorithm>
#include <bit>

#include "core/softmax/state_maps.h"
#include "ops/common/positions.h"

namespace softfuse {
namespace {

void merge_pair(const Backend& backend, const Dims& shape, const ConstStateView& first,
                const ConstStateView& second, const ConstStateView& merged,
                const ConstView& logsumexp = {}) {
  MergeMap map;
  const Binding bindings[] = {{&map.first.max, &first.max},   {&map.first.sum, &first.sum},
                              {&map.second.max, &second.max}, {&map.second.sum, &second.sum},
                              {&map.merged.max, &merged.max}, {&map.merged.sum, &merged.sum},
                              {&map.logsumexp, &logsumexp}};
  run_over(backend, shape, map, bindings);
}

void state_backward(std::string_view operation, const ConstStateView& given,
                    const ConstStateView* given_merged, const ConstView& given_upstream,
                    const View& grad_sum, const Context& context) {
  const Checks checks(operation, grad_sum.device);
  const ConstView gradient = checks.output("grad_sum", grad_sum);
  const ConstStateView state = checks.input(given);
  const ConstStateView merged =
      given_merged != nullptr ? checks.input(*given_merged) : ConstStateView{};
  const ConstView upstream = checks.input("the upstream gradient", given_upstream);
  checks.dtype("grad_sum", gradient, reduced_dtype(gradient.dtype));
  for (const ConstView* input : {&state.max, &state.sum, &merged.max, &upstream}) {
    if (!input->shape.empty()) checks.shape("an input", *input, gradient.shape);
    checks.disjoint("grad_sum", gradient, "an input", *input);
  }
  StateGradientMap map;
  const Binding bindings[] = {{&map.gradient, &gradient},
                              {&map.state.max, &state.max},
                              {&map.state.sum, &state.sum},
                              {&map.merged_max, &merged.max},
                              {&map.upstream, &upstream}};
  run_over(Backend(checks, context), gradient.shape, map, bindings);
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

  void run(const Context& context) const {
    Backend backend(checks_, context);
    const std::size_t levels = std::max<std::size_t>(std::bit_width(states_.size() - 1), 1);
    const auto workspace = backend.reserve((levels - 1) * 2 * state_bytes());
    if (workspace && state_bytes() > 0) merge_into(backend, out_, states_, *workspace);
  }

 private:
  [[nodiscard]] std::size_t state_bytes() const {
    return 2 * sizeof(double) * element_count(out_.max.shape);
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

void merge_states_backward(const ConstStateView& state, const ConstStateView& merged,
                           const ConstView& grad_merged_sum, const View& grad_sum,
                           const Context& context) {
  state_backward("merge_states_backward", state, &merged, grad_merged_sum, grad_sum, context);
}

void state_logsumexp_backward(const ConstStateView& state, const ConstView& grad_out,
                              const View& grad_sum, const Context& context) {
  state_backward("state_logsumexp_backward", state, nullptr, grad_out, grad_sum, context);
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
