// Every kernel, by the name that Python knows it by.
#pragma once

#include <map>
#include <string>

#include "bindings/bind.h"
#include "ops/attention/bindings.h"
#include "ops/linear/bindings.h"
#include "ops/loss/bindings.h"
#include "ops/matmul/bindings.h"
#include "ops/sample/bindings.h"
#include "ops/softmax/bindings.h"
#include "ops/topk/bindings.h"

namespace softfuse::bindings {

class Table {
 public:
  Table() {
    add<Softmax>("softmax");
    add<LogSoftmax>("log_softmax");
    add<LogSumExp>("logsumexp");
    add<SoftmaxState>("softmax_state");
    add<StateLogSumExp>("state_logsumexp");
    add<MergeStates>("merge_states");
    add<SoftmaxTopK>("softmax_topk");
    add<CrossEntropy>("cross_entropy");
    add<TokenLogprobs>("token_logprobs");
    add<Divergence>("divergence");
    add<MergeLossTotals>("merge_loss_totals");
    add<SoftmaxMatmul>("softmax_matmul");
    add<MergeOutputs>("merge_outputs");
    add<Attention>("attention");
    add<LinearSoftmax>("linear_softmax");
    add<LinearLogSoftmax>("linear_log_softmax");
    add<LinearSoftmaxTopK>("linear_softmax_topk");
    add<LinearCrossEntropy>("linear_cross_entropy");
    add<LinearTokenLogprobs>("linear_token_logprobs");
    add<LinearDivergence>("linear_divergence");
    add<Sample>("sample");
    add<LinearSample>("linear_sample");
    add<FilteredSoftmax>("filtered_softmax");
    add<VerifyDraft>("verify_draft");
  }

  [[nodiscard]] const Kernel& at(const std::string& name) const {
    const auto found = kernels_.find(name);
    if (found == kernels_.end()) throw TypeError("softfuse: no kernel has the name " + name);
    return found->second;
  }

 private:
  template <class Binding>
  void add(const std::string& name) {
    kernels_[name] = kernel_of<Binding, &Binding::forward>();
    if constexpr (requires { &Binding::backward; }) {
      kernels_[name + "_backward"] = kernel_of<Binding, &Binding::backward>();
    }
  }

  std::map<std::string, Kernel> kernels_;
};

inline const Kernel& kernel_named(const std::string& name) {
  static const Table kTable;
  return kTable.at(name);
}

}  // namespace softfuse::bindings
