// The binding of softmax_topk.
#pragma once

#include "ops/common/binding.h"

namespace softfuse::bindings {

struct SoftmaxTopK {
  ConstView x;
  std::int64_t k = 0;
  TopKOptions options;
  TopKView out;
  ConstView grad_values;
  Gradients gradients;

  void declare(auto& its) {
    its.argument("x", x, gradients.x);
    its.argument("k", k);
    its.argument("log", options.log);
    its.argument("renormalize", options.renormalize);
    declare_scores(its, options.score, gradients);
    its.result("values", out.values, grad_values);
    its.result("indices", out.indices);
  }
  void forward(const Context& context) const { softmax_topk(x, k, out, options, context); }
  void backward(const Context& context) const {
    softmax_topk_backward(x, out.indices, grad_values, gradients, options, context);
  }
};

}  // namespace softfuse::bindings
