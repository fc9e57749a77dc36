// Attention's dot products. Both passes make their scores here, to the same bits: a large score
// that came out a little above its row's saved max would overflow its exponential.
#if defined(SOFTFUSE_CPU_ATTENTION_DOTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_ATTENTION_DOTS_INL_H_
#undef SOFTFUSE_CPU_ATTENTION_DOTS_INL_H_
#else
#define SOFTFUSE_CPU_ATTENTION_DOTS_INL_H_
#endif

#include "core/attention/attention.h"
#include "cpu/matmul/work_tiles.h"
#include "cpu/simd/few_rows-inl.h"
#include "cpu/simd/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

template <class Real>
class Dots {
 public:
  // The way follows from a head's queries, which the two passes agree on however they tile it.
  // Takes right_bytes() from the front of `scratch`.
  template <class Problem>
  Dots(std::byte*& scratch, const Attending<Problem>& problem, int64_t depth, int64_t keys)
      : queries_(problem.is_invariant ? kManyQueries : problem.queries),
        transposed_(scratch, engine_of(problem), depth, keys) {}

  void load(const MatrixView& keys) {
    keys_ = keys;
    if (!reads_in_place()) transposed_.load(keys.transposed());
  }

  // Of `rows` of `left` with `some` of the keys, which begin at a whole vector.
  void take(const Tile<Real>& dots, const LeftTile<Real>& left, int64_t rows, Span some) const {
    const int64_t depth = keys_.columns;
    if (reads_in_place()) {
      dots.clear(rows);
      multiply_few_rows(dots, left.tile(), rows, keys_.cut(some, {0, depth}));
      return;
    }
    // A library's product of few rows has short chains of additions, and so smaller errors to
    // match.
    const int64_t chain = queries_ < kManyQueries ? 32 : longest_chain(depth);
    multiply(dots, left, transposed_.from(0, some.first), rows, some.size(), depth,
             {.adds = false, .chain = chain});
  }

 private:
  static constexpr int kManyQueries = 128;

  [[nodiscard]] bool reads_in_place() const {
    return queries_ <= kFewQueries && keys_.column_step == 1;
  }

  int64_t queries_;
  RightTile<Real> transposed_;
  MatrixView keys_{};
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
