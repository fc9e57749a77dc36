// Checks the arrays of a paged call, and presents it to AttentionCall as a dense one with lengths.
#pragma once

#include "core/attention/pages.h"
#include "ops/attention/call.h"

namespace softfuse {

class PagedCall {
 public:
  PagedCall(std::string_view operation, const AttentionInputs& inputs,
            const AttentionOptions& options, PagedProblem& problem);

  [[nodiscard]] SourceCall& source() { return call_.source(); }
  [[nodiscard]] Structure& structure() { return call_.structure(); }
  [[nodiscard]] Dims out_shape() const { return call_.out_shape(); }

  // As in AttentionCall.
  void finish(const BatchedArray& result, bool joins);
  Backend& start(const Context& context);

 private:
  struct AsDense {
    AsDense(const Checks& checks, const AttentionInputs& paged, AttentionOptions given);

    AttentionInputs inputs;
    AttentionOptions options;
    ConstView table;  // With the axes of the scores.
  };

  void check_values() const;

  PagedProblem& problem_;
  AsDense dense_;
  AttentionCall call_;
};

}  // namespace softfuse
