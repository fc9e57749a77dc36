// Checks a cache and its scales, and presents pages to AttentionCall as dense keys with lengths.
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
    std::optional<ConstView> table;  // With the axes of the scores.
    int64_t table_step = 0;

   private:
    void present_pages(const Checks& checks, const AttentionInputs& paged);
  };

  CacheScale bind_scale(std::string_view name, const NumberOrArray& scale);
  void check_sequence(int64_t sequence) const;

  PagedProblem& problem_;
  AsDense dense_;
  AttentionCall call_;
};

}  // namespace softfuse
