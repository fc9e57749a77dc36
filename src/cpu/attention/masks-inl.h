// What both passes of attention save by the flags of a mask's blocks.
#if defined(SOFTFUSE_CPU_ATTENTION_MASKS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_ATTENTION_MASKS_INL_H_
#undef SOFTFUSE_CPU_ATTENTION_MASKS_INL_H_
#else
#define SOFTFUSE_CPU_ATTENTION_MASKS_INL_H_
#endif

#include "core/matmul/matmul.h"
#include "cpu/simd/fragment-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// A span of rows or keys, without the blocks at its ends for which `is_empty(block)`.
template <class IsEmpty>
HWY_INLINE Span without_empty_ends(Span span, const IsEmpty& is_empty) {
  const auto block_of = [&](int64_t entry) HWY_ATTR {
    return overlap(span, tile_span(entry / BlockMask::kSide, BlockMask::kSide));
  };
  while (span.size() > 0 && is_empty(block_of(span.first))) span.first = block_of(span.first).last;
  while (span.size() > 0 && is_empty(block_of(span.last - 1))) {
    span.last = block_of(span.last - 1).first;
  }
  return span;
}

HWY_INLINE Span shown_keys(const BlockMask::OfMatrix& blocks, Span rows, Span keys) {
  return without_empty_ends(keys, [&](Span some) HWY_ATTR { return blocks.hides(rows, some); });
}

HWY_INLINE Span shown_rows(const BlockMask::OfMatrix& blocks, Span rows, Span keys) {
  return without_empty_ends(rows, [&](Span some) HWY_ATTR { return blocks.hides(some, keys); });
}

HWY_INLINE bool is_full(const MatmulSource& problem, const BlockMask::OfMatrix& blocks, Span rows,
                        Span keys) {
  return !problem.masking.mask.present() || (blocks.of(rows, keys) & BlockMask::kChanges) == 0;
}

struct UnmaskedFragment : Fragment {
  static constexpr bool kOnlyX = true;
};

// Turns a row's dots into scores, and reads no mask in a tile that `is_full`.
template <class Real>
HWY_INLINE void score_row(const MatmulSource& problem, const SourceRow<Real>& row,
                          const Fragment& fragment, bool is_full, Real* scores,
                          std::type_identity_t<Real>* slopes = nullptr) {
  const Fragment seen = problem.visible_part(row, fragment);
  if (is_full) {
    problem.score(row, UnmaskedFragment{seen}, scores, slopes);
  } else {
    problem.score(row, seen, scores, slopes);
  }
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
