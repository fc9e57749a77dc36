// The bindings of softmax_matmul and merge_outputs.
#pragma once

#include "ops/common/binding.h"

namespace softfuse::bindings {

// A result over some keys. Their state is only computed if there are arrays for it.
struct Part {
  View out;
  std::optional<StateView> state;
  PartUpstream upstream;

  void declare_results(auto& its) {
    its.result("out", out, upstream.out);
    its.result("max", Within{state, &StateView::max});
    its.result("sum", Within{state, &StateView::sum}, upstream.state_sum);
  }
  [[nodiscard]] PartView with_state() const { return {out, state.value_or(StateView{})}; }
};

struct SoftmaxMatmul : Part {
  ConstView a;
  ConstView v;
  MatmulOptions options;
  Gradients gradients;

  void declare(auto& its) {
    its.argument("x", a, gradients.x);
    its.argument("v", v, gradients.v);
    its.argument("return_state", ForResults{"bool"});
    its.argument("tf32", options.tf32);
    declare_dropout(its, options.dropout);
    declare_scores(its, options.score, gradients);
    declare_results(its);
  }
  void forward(const Context& context) const {
    if (state) {
      softmax_matmul_and_state(a, v, with_state(), options, context);
    } else {
      softmax_matmul(a, v, out, options, context);
    }
  }
  void backward(const Context& context) const {
    softmax_matmul_backward(a, v, with_state(), upstream, gradients, options, context);
  }
};

struct MergeOutputs : Part {
  Parts<ConstView> outs;
  Parts<ConstView> maxima;
  Parts<ConstView> sums;
  Parts<View> grad_outs;
  Parts<View> grad_sums;

  void declare(auto& its) {
    its.argument("part", outs, grad_outs);
    its.argument("state_max", maxima);
    its.argument("state_sum", sums, grad_sums);
    declare_results(its);
  }
  [[nodiscard]] ConstPartView part(std::size_t i) const {
    return {outs.at(i), {maxima.at(i), sums.at(i)}};
  }
  void forward(const Context& context) const {
    std::vector<ConstPartView> parts(outs.size());
    for (std::size_t i = 0; i < parts.size(); ++i) parts[i] = part(i);
    merge_outputs(parts, with_state(), context);
  }
  void backward(const Context& context) const {
    for (std::size_t i = 0; i < outs.size(); ++i) {
      Gradients gradients;
      if (!grad_outs.empty()) gradients.x = grad_outs.at(i);
      if (!grad_sums.empty()) gradients.state_sum = grad_sums.at(i);
      merge_outputs_backward(part(i), with_state(), upstream, gradients, context);
    }
  }
};

}  // namespace softfuse::bindings
