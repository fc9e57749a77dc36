// Sequences that lie end to end along the tokens. To the kernels they are one long sequence, in
// which a query sees only the keys of its own.
#pragma once

#include "core/matmul/matmul.h"

namespace softfuse {

// Where each sequence begins, and where the last one ends.
struct Offsets {
  Operand array{};
  int64_t count = 0;
  int64_t tokens = 0;

  [[nodiscard]] SOFTFUSE_INLINE int64_t operator[](int64_t i) const {
    return array.integer_at(i * array.strides.step[0]);
  }

  [[nodiscard]] SOFTFUSE_INLINE bool has(int64_t offset) const {
    return 0 <= offset && offset <= tokens;
  }
  [[nodiscard]] SOFTFUSE_INLINE bool has(Span span) const {
    return 0 <= span.first && span.first <= span.last && span.last <= tokens;
  }

  // The sequence that has a token: -1 before the first, and count - 1 after the last. The search
  // steps over offsets that are out of range, which would lead it away from good sequences too.
  [[nodiscard]] SOFTFUSE_INLINE int64_t sequence_of(int64_t token) const {
    int64_t before = -1;
    for (int64_t after = count; after - before > 1;) {
      const int64_t middle = (before + after) / 2;
      int64_t probe = middle;
      SOFTFUSE_ROLLED
      while (probe < after && !has((*this)[probe])) ++probe;
      if (probe < after && (*this)[probe] <= token) {
        before = probe;
      } else {
        after = middle;
      }
    }
    return before;
  }

  [[nodiscard]] SOFTFUSE_INLINE Span span(int64_t sequence) const {
    return {(*this)[sequence], (*this)[sequence + 1]};
  }

  // Whether the offsets decrease beside a sequence, so that another one has this token of it too.
  [[nodiscard]] SOFTFUSE_INLINE bool disputes(int64_t sequence, int64_t token) const {
    const auto runs_back_over = [&](int64_t other) {
      const Span back{(*this)[other + 1], (*this)[other]};
      return has(back) && back.first <= token && token < back.last;
    };
    return (sequence > 0 && runs_back_over(sequence - 1)) ||
           (sequence + 2 < count && runs_back_over(sequence + 1));
  }
};

struct Packing {
  Offsets queries{};
  Offsets keys{};
  Operand key_lengths{};  // In pages, each sequence's keys count from 0, up to `keys.tokens`.

  [[nodiscard]] SOFTFUSE_INLINE bool present() const { return queries.count > 0; }

  [[nodiscard]] SOFTFUSE_INLINE int64_t sequences() const { return queries.count - 1; }

  // For the padding too, so that it can look up what a sequence has.
  [[nodiscard]] SOFTFUSE_INLINE int64_t nearest_sequence(int64_t sequence) const {
    return larger(smaller(sequence, sequences() - 1), 0);
  }

  [[nodiscard]] SOFTFUSE_INLINE Span keys_of(int64_t sequence) const {
    if (!key_lengths.present()) return keys.span(sequence);
    return {0, key_lengths.integer_at(sequence * key_lengths.strides.step[0])};
  }

  // Whether a row's query lies before the first sequence, or after the last.
  [[nodiscard]] SOFTFUSE_INLINE bool leaves_out(int64_t row) const {
    const int64_t token = take_digit(row, queries.tokens);
    const int64_t first = queries[0];
    const int64_t last = queries[queries.count - 1];
    // Only bad offsets make it both.
    return (queries.has(first) && token < first) != (queries.has(last) && token >= last);
  }

  // At least the queries whose sequences have any of these keys.
  [[nodiscard]] SOFTFUSE_INLINE Span queries_of(Span of_keys) const {
    const auto offset = [&](int64_t i, int64_t if_bad) {
      const int64_t own = queries[clamped(i, 0, queries.count - 1)];
      return queries.has(own) ? own : if_bad;
    };
    return {offset(keys.sequence_of(of_keys.first), 0),
            offset(keys.sequence_of(of_keys.last - 1) + 1, queries.tokens)};
  }
};

// Finds the keys that each query sees, once for all the tiles that will ask.
struct VisibleKeysMap {
  Packing packing{};
  Masking masking{};
  Extent rows{};
  int64_t length = 0;
  VisibleKeys found{};

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return found.count; }
  static int64_t cost() { return 64; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    found.spans[row] = keys_of(row);
  }

 private:
  [[nodiscard]] SOFTFUSE_INLINE Span keys_of(int64_t row) const {
    const int64_t token = row % packing.queries.tokens;
    const int64_t sequence = packing.queries.sequence_of(token);
    if (sequence < 0 || sequence == packing.sequences()) {
      return packing.leaves_out(row) ? Span{} : VisibleKeys::spoiled();
    }
    const Span queries = packing.queries.span(sequence);
    const Span keys = packing.keys_of(sequence);
    if (!packing.queries.has(queries) || !packing.keys.has(keys) ||
        packing.queries.disputes(sequence, token)) {
      return VisibleKeys::spoiled();
    }
    // The options count within the sequence, and a piece within all of the keys.
    Masking own = masking;
    own.queries = queries.size();
    own.left += queries.first;
    own.right -= queries.first;
    own.start -= keys.first;
    own.total = keys.size();
    const Span all = overlap({0, length}, {-own.start, own.total - own.start});
    return overlap(all, own.visible(rows, row, length));
  }
};

}  // namespace softfuse
