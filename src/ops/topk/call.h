// What the operations that choose share: the arrays of k entries for each row, and the summaries.
#pragma once

#include "core/topk/topk.h"
#include "ops/common/source_call.h"
#include "softfuse/topk.h"

namespace softfuse {

void bind_choice(SourceCall& call, int64_t k, const TopKView& out, TopKProblem& problem);

struct RankedProblem;

// A step for Backend::perform().
void summarise(const Backend& backend, Arena& arena, RankedProblem& problem);

// For a backward pass. `upstream` gets the gradient of the values.
void bind_chosen(SourceCall& call, const ConstView& indices, const ConstView& grad_values,
                 bool renormalize, Chosen& chosen, Matrix& upstream);

}  // namespace softfuse
