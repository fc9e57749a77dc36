// The part of a call that attention and its backward pass share: q, k, v and their heads.
#pragma once

#include "core/attention/attention.h"
#include "ops/attention/structure.h"
#include "ops/matmul/call.h"
#include "softfuse/attention.h"

namespace softfuse {

// Whether k and v are a cache that only the forward pass reads: paged, narrower than q, or scaled.
bool is_cache(const AttentionInputs& inputs);

class AttentionCall {
 public:
  template <class Problem>
  AttentionCall(std::string_view operation, const AttentionInputs& inputs,
                const AttentionOptions& options, Attending<Problem>& problem)
      : AttentionCall(operation, inputs, options, problem,
                      {problem.q, problem.k, problem.sinks, problem.packing}) {
    problem.queries = scores_.shape[scores_.shape.size() - 2];
    problem.key_heads = key_heads_;
    problem.group = scores_.shape.size() > 2 ? grouped_shape_[grouped_shape_.size() - 3] : 1;
    problem.has_one_axis_of_sequences = scores_.shape.size() <= 4;
    problem.is_invariant = options.batch_invariant;
  }

  [[nodiscard]] SourceCall& source() { return source_; }
  [[nodiscard]] const Checks& checks() const { return source_.checks(); }
  [[nodiscard]] Structure& structure() { return structure_; }
  [[nodiscard]] Dims out_shape() const;

  // Products see the heads as two axes, (key heads, group), so that keys simply broadcast.
  [[nodiscard]] const Dims& grouped_shape() const { return grouped_shape_; }
  [[nodiscard]] ConstView grouped(const ConstView& view) const;

  // An array of the sinks' shape, with an axis for each of the rows'.
  [[nodiscard]] ConstView along_heads(const ConstView& view) const;

  // As in MatmulCall.
  void finish(std::initializer_list<BatchedArray> results, bool joins);
  // As in SourceCall.
  Backend& start(const Context& context);

 private:
  struct Operands {
    BatchedView& q;
    BatchedView& k;
    Operand& sinks;
    Packing& packing;
  };

  AttentionCall(std::string_view operation, const AttentionInputs& inputs,
                const AttentionOptions& options, MatmulSource& problem, const Operands& operands);

  MatmulSource& problem_;
  Operands operands_;
  ConstView scores_;
  ScoreOptions score_;
  SourceCall source_;
  const ConstView& q_;
  const ConstView& k_;
  const ConstView& v_;
  int64_t key_heads_;
  Dims grouped_shape_;
  Structure structure_;
};

}  // namespace softfuse
