// Speculative decoding. Every position gets a token, as if all drafts before it were accepted. A
// draft is accepted if it is that token.
//
// So for certain drafts the tokens are plain draws, and the very ones of sample.
#pragma once

#include "core/sample/sample.h"

namespace softfuse {

struct VerifyProblem : SampleProblem {
  int64_t drafts = 0;  // For each sequence, which has one row more.
  Operand draft{};
  Matrix draft_probs{};
  Operand counts{};

  // -1 for padding, and for a bad value.
  [[nodiscard]] SOFTFUSE_INLINE int64_t draft_of(int64_t row) const {
    if (offset_of(rows, step, row) == drafts) return -1;
    const int64_t index = draft.integer_at(draft.offset(rows, row));
    return index >= 0 && index < length() ? index : -1;
  }

  [[nodiscard]] SOFTFUSE_INLINE double draft_probability(int64_t row, int64_t token) const {
    return draft_probs.number_at(draft_probs.offset(rows, row) +
                                 token * draft_probs.entries.step[0]);
  }

  // Tells logits that were given for probabilities. Rounding may take a true one past 1.
  [[nodiscard]] SOFTFUSE_INLINE static bool is_probability(double q) { return q >= 0 && q <= 1.01; }
};

// Ends each sequence after its first token that is not its draft.
struct AcceptMap : VerifyProblem {
  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return rows.count / (drafts + 1); }
  [[nodiscard]] int64_t cost() const { return 16 * (drafts + 1); }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t sequence) const {
    const int64_t first = sequence * (drafts + 1);
    int64_t count = 0;
    bool has_ended = false;
    for (int64_t row = first; row <= first + drafts; ++row) {
      int64_t& token = token_of(row);
      if (has_ended) token = -1;
      count += token >= 0 ? 1 : 0;
      has_ended = token < 0 || token != draft_of(row);
    }
    *counts.at<int64_t>(rows, first) = count;
  }
};

}  // namespace softfuse
