// A thread's two rows of a tile of scores: what every kernel of softmax_matmul does with them.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/results.cuh"
#include "cuda/common/tiles.cuh"
#include "cuda/matmul/kernels.h"

namespace softfuse::cuda {

template <class T, bool kLean>
inline constexpr int kTileThreads = TileShape{sizeof(T), kLean}.warps() * kWarpSize;
template <class T, bool kLean>
inline constexpr int kTileBlocks = TileShape{sizeof(T), kLean}.blocks();

// The fragment of a plain problem, which loads no array for its options.
template <int kSlots, int kWidth>
class PlainFragment : public FragmentSlots<PlainFragment<kSlots, kWidth>, kSlots, kWidth> {
 public:
  static constexpr bool kOnlyX = true;

  __device__ PlainFragment(const Extent& /*entries*/, int64_t first, int begin, int end, int pitch)
      : PlainFragment::FragmentSlots(first, PlainFragment::slots_between(begin, end, pitch),
                                     pitch) {}
};

// One of a thread's two rows. If it does not exist, it is another, with nothing visible.
template <class Real>
struct OwnRow {
  SourceRow<Real> source;
  bool exists;
};

// For a warp's rows that follow each other in a matrix.
template <class Real, bool kPlain>
__device__ auto rows_from(const MatmulSource& problem, int64_t matrix, int64_t first) {
  return [&problem, matrix, first](int row) -> OwnRow<Real> {
    const bool exists = first + row < problem.height();
    const int64_t index = matrix * problem.height() + (exists ? first + row : problem.height() - 1);
    if constexpr (kPlain) {
      return {{.index = index, .visible = problem.visible(index), .scorer = problem.narrow_scorer},
              exists};
    } else {
      return {problem.row<Real>(index), exists};
    }
  };
}

// The two rows, kKeys keys at a time. A thread's slots are groups of kWidth neighbouring keys.
template <class T, bool kPlain, int kWidth = kFragmentSize, int kKeys = kDepth<T>>
class ThreadRows {
 public:
  using Real = Arithmetic<T>;
  using Key = std::conditional_t<kPlain, int, int64_t>;
  using Fragment = std::conditional_t<kPlain, PlainFragment<kKeys / kQuad, kWidth>,
                                      GlobalFragment<kKeys / kQuad, kWidth>>;

  __device__ __forceinline__ ThreadRows(const MatmulSource& problem, int64_t matrix,
                                        int64_t warps_first)
      : ThreadRows(problem, rows_from<Real, kPlain>(problem, matrix, warps_first)) {}

  template <class OwnRowAt>
  __device__ __forceinline__ ThreadRows(const MatmulSource& problem, const OwnRowAt& own_row_at)
      : problem_(problem) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [source, exists] = own_row_at(row_in_warp(half));
      rows_[half] = source;
      exists_[half] = exists;
      if constexpr (kPlain)
        rows_[half].scorer.softcap = 0;  // Known here, so that its code is left out.
      if (!exists) rows_[half].visible = {};
    }
  }

  __device__ const SourceRow<Real>& operator[](int half) const { return rows_[half]; }

  [[nodiscard]] __device__ bool exists(int half) const { return exists_[half]; }

  [[nodiscard]] __device__ bool sees_all(int half, Key first) const {
    const Span visible = rows_[half].visible;
    const Key last = first + kKeys;
    return ((first - static_cast<Key>(visible.first)) | (static_cast<Key>(visible.last) - last)) >=
           0;
  }

  // Until the next call, the mask is not read if it changes none of the warp's scores in this tile.
  __device__ __forceinline__ void check_mask(int64_t matrix, int64_t warps_first, Key first) {
    const unsigned flags = problem_.block_mask.at(matrix).of({warps_first, warps_first + kWarpRows},
                                                             {first, first + kKeys});
    is_full_ = (flags & BlockMask::kChanges) == 0;
  }

  // It holds what the row sees.
  template <class Kind = Fragment>
  [[nodiscard]] __device__ __forceinline__ Kind fragment(int half, Key first) const {
    __builtin_assume(problem_.entries.rank == 1);
    const int own = kWidth * place_in_quad();
    const auto near = [&](int64_t key) {
      return static_cast<int>(clamped<Key>(static_cast<Key>(key) - first, 0, kKeys)) - own;
    };
    const Span visible = rows_[half].visible;
    return Kind(problem_.entries, first + own, near(visible.first), near(visible.last),
                kQuad * kWidth);
  }

  // Turns raw values into scores. A plain kernel may bring the entries of a mask, to be `added`.
  __device__ __forceinline__ void score(int half, Key first, Real* values, Real* slopes = nullptr,
                                        const Real* added = nullptr) const {
    const SourceRow<Real>& row = rows_[half];
    if constexpr (kPlain) {
      if (added != nullptr || row.scorer.changes()) {
        row.scorer.scale_all(values, Fragment::kSize);
        if (added != nullptr) row.scorer.mask_all(values, added, Fragment::kSize);
        row.scorer.apply_temperature(values, Fragment::kSize);
      }
      if (sees_all(half, first)) return;
      const int begin = static_cast<int>(row.visible.first) - first - kWidth * place_in_quad();
      const auto count = static_cast<unsigned>(row.visible.size());
#pragma unroll
      for (int i = 0; i < Fragment::kSize; ++i) {
        const int key = i / kWidth * kQuad * kWidth + i % kWidth;
        const unsigned place = key - begin;  // Wraps around before the span.
        values[i] = place < count ? values[i] : -kInfinity<Real>;
      }
    } else if (is_full_) {
      using Unmasked = PlainFragment<kKeys / kQuad, kWidth>;
      problem_.score(row, fragment<Unmasked>(half, first), values, slopes);
    } else {
      problem_.score(row, fragment(half, first), values, slopes);
    }
  }

  // Turns a row of upstream times v transposed into gradients, given what score() made.
  __device__ __forceinline__ void differentiate(const MatmulGradientSource& problem, GradientOf of,
                                                int half, Key first, const RowTerms<Real>& terms,
                                                const Real* scores, const Real* slopes,
                                                Accumulator<Real, kKeys>& gradients) const {
    Real own[Fragment::kSize];
    gradients.get_row(half, own);
    problem.differentiate(of, rows_[half], terms, fragment(half, first), scores, slopes, own);
    gradients.set_row(half, own);
  }

  // Starts to fetch the mask of later keys.
  __device__ __forceinline__ void prefetch_mask(Key first) const {
    const Matrix& mask = problem_.masking.mask;
    const int64_t key = first + place_in_quad() * (kKeys / kQuad);
    if (!mask.present() || is_full_ || key >= problem_.length()) return;
#pragma unroll
    for (const SourceRow<Real>& row : rows_) {
      prefetch_to_l1(mask.data +
                     (row.mask_offset + key * mask.entries.step[0]) * size_of(mask.dtype));
    }
  }

 private:
  const MatmulSource& problem_;
  SourceRow<Real> rows_[2];
  bool exists_[2];
  bool is_full_ = false;
};

// Puts a thread's slots of a row where their keys belong in a tile.
template <class T, int kColumns>
__device__ __forceinline__ void write_slots(SharedTile<T, kColumns> tile, int row, int first_key,
                                            const Arithmetic<T>* values) {
  T* own = tile.at(row, first_key + kFragmentSize * place_in_quad());
#pragma unroll
  for (int i = 0; i < kRowSlots<T>; i += std::is_same_v<T, double> ? 1 : kFragmentSize) {
    if constexpr (std::is_same_v<T, double>) {
      own[i] = values[i];
    } else {
      store_aligned<kFragmentSize>(own + kQuad * i, values + i);
    }
  }
}

template <class Real, int kKeys>
__device__ __forceinline__ void add_keys_into_first(Accumulator<Real, kKeys>& acc) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Real own[kKeys / kQuad];
    acc.get_row(half, own);
    acc.at(half, 0) = LaneScope(kQuad).sum(pairwise_sum<kKeys / kQuad>(own));
  }
}

// The keys that any of the rows see. Every warp finds them for itself.
__device__ inline Span keys_in_warp(const MatmulSource& problem, int64_t matrix, Span rows) {
  if (problem.has_moving_band() && rows.first < problem.height()) {
    const int64_t row =
        lane_index() == 0 ? rows.first : clamped(rows.last, 0, problem.height()) - 1;
    const Span own = problem.visible(matrix * problem.height() + row);
    return {__shfl_sync(~0U, own.first, 0), __shfl_sync(~0U, own.last, 1)};
  }
  Span keys = problem.keys_of(matrix, {rows.first + lane_index(), rows.last}, kWarpSize);
#pragma unroll 1
  for (int distance = 1; distance < kWarpSize && problem.masking.narrows(); distance *= 2) {
    keys = hull(keys, {from_partner(keys.first, distance), from_partner(keys.last, distance)});
  }
  return keys;
}

// The first of some indices, `step` apart, whose `tile_at(index)` the mask does not hide; or else
// their end. Every warp finds it for itself.
template <class TileAt>
__device__ __forceinline__ int64_t first_shown(const MatmulSource& problem, Span indices, int step,
                                               const TileAt& tile_at) {
  if (!problem.block_mask.present()) return indices.first;
#pragma unroll 1
  for (int64_t first = indices.first; first < indices.last; first += kWarpSize * step) {
    bool is_shown = false;
    if (const int64_t own = first + lane_index() * step; own < indices.last) {
      const ScoreTile tile = tile_at(own);
      is_shown = !problem.block_mask.at(tile.matrix).hides(tile.rows, tile.keys);
    }
    const unsigned shown = __ballot_sync(~0U, is_shown);
    if (shown != 0) return first + (__ffs(shown) - 1) * step;
  }
  return indices.last;
}

// The form of a kernel that the plan names. `kernel_for(T{}, is_plain)` gives each.
template <class KernelFor>
auto form_of(const MatmulPlan& plan, const KernelFor& kernel_for) {
  if (plan.operands == DType::kFloat64) return kernel_for(double{}, std::false_type());
  return visit_narrow_dtype(plan.operands, [&](auto element) {
    return plan.plain ? kernel_for(element, std::true_type())
                      : kernel_for(element, std::false_type());
  });
}

// A block for each work tile. The kernel takes the problem, and then the `others`.
template <class Kernel, class Problem, class... Others>
void launch_work_tiles(Kernel kernel, const Queue& queue, const Problem& problem,
                       const MatmulPlan& plan, const Others&... others) {
  const Grid grid{
      .blocks = problem.work_tiles(), .threads = plan.threads, .shared_bytes = plan.shared_bytes};
  launch(kernel, queue, grid, problem, others...);
}

template <class Problem, class KernelFor>
void launch_form(const Queue& queue, const Problem& problem, const MatmulPlan& plan,
                 const KernelFor& kernel_for) {
  launch_work_tiles(form_of(plan, kernel_for), queue, problem, plan, plan);
}

}  // namespace softfuse::cuda
