// The part of a call that the sampling operations share: their arguments, and their steps.
#pragma once

#include "core/sample/sample.h"
#include "ops/common/source_call.h"
#include "softfuse/sample.h"

namespace softfuse {

class SamplingCall {
 public:
  // Without `ranks_exactly`, x is a product, whose rounding has made its own ties.
  SamplingCall(std::string_view operation, const ConstView& x, const ScoreOptions& score,
               const Filters& filters, SampleProblem& problem, bool ranks_exactly = true);

  [[nodiscard]] SourceCall& source() { return source_; }

  // The rows' first `axes` tell streams apart.
  void bind_stream(const SampleOptions& options, std::size_t axes);
  void bind_integers(Operand& operand, std::string_view name, const View& out);
  void bind_results(const SampleView& out);

  // Lays the problem out, and finds bad values in host arrays.
  Backend& start(const Context& context, bool wide_result = false);

  [[nodiscard]] bool reports() const { return logprobs_of_.has_value(); }
  // A step for Backend::perform(): the results of a stripe whose x is in memory.
  void draw(const Backend& backend, Arena& arena, SampleProblem stripe) const;

 private:
  template <class Number, class Variant>
  const ConstView* bind_number(RowNumber<Number>& operand, std::string_view name,
                               const Variant& given);
  const ConstView* bind_share(RowNumber<double>& operand, std::string_view name,
                              const PerRow<double>& given);
  void bind_allowed(const ConstView& allowed);

  SampleProblem& problem_;
  SourceCall source_;
  const ConstView* top_p_;
  const ConstView* min_p_;
  const ConstView* wide_words_ = nullptr;  // `allowed`, if it is int64.
  std::optional<Logprobs> logprobs_of_;
  Operand logprobs_;
  Operand ranks_;
};

// A step for Backend::perform(), after the summaries.
void find_cuts(const Backend& backend, Arena& arena, SampleProblem& problem);

}  // namespace softfuse
