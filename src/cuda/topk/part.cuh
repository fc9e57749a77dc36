// CUDA's lanes and part: see core/topk/ranked.h. A warp has a chunk, and each lane 8 neighbours.
#pragma once

#include "core/topk/ranked.h"
#include "cuda/common/fragment.cuh"
#include "cuda/topk/ranking.cuh"

namespace softfuse::cuda {

static_assert(kRankedChunk == kWarpSize * kFragmentSize);

class Lanes {
 public:
  __device__ static bool leads() { return lane_index() == 0; }

  template <class T>
  __device__ static T max(T own) {
    if constexpr (std::is_same_v<T, std::uint32_t>) {
      return __reduce_max_sync(~0U, own);
    } else if constexpr (std::is_same_v<T, float>) {  // A weight, whose bits grow with it.
      return __uint_as_float(max(__float_as_uint(own)));
    } else if constexpr (std::is_same_v<T, double>) {
      return with_bits<double>(max(with_bits<std::uint64_t>(own)));
    } else {
      using Half = std::conditional_t<sizeof(T) == 8, std::uint32_t, std::uint64_t>;
      constexpr unsigned kBits = 8 * sizeof(Half);
      const Half upper = max(static_cast<Half>(own >> kBits));
      return T{upper} << kBits | max(own >> kBits == upper ? static_cast<Half>(own) : Half{0});
    }
  }

  __device__ static int sum(int own) { return __reduce_add_sync(~0U, own); }
  template <class T>
  __device__ __forceinline__ static T sum(T own) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      own = own + by_word(own, [&](unsigned word) { return __shfl_xor_sync(~0U, word, distance); });
    return own;
  }

  template <class T>
  __device__ __forceinline__ static T running_sum(T own, T& total) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const T before =
          by_word(own, [&](unsigned word) { return __shfl_up_sync(~0U, word, distance); });
      if (lane_index() >= distance) own = before + own;
    }
    total = from_lane(own, kWarpSize - 1);
    return own;
  }

  template <class T>
  __device__ __forceinline__ static T from_lane(T own, int lane) {
    return by_word(own, [&](unsigned word) { return __shfl_sync(~0U, word, lane); });
  }

 private:
  template <class T, class Shuffle>
  __device__ __forceinline__ static T by_word(T value, const Shuffle& shuffle) {
    auto words = with_bits<std::array<unsigned, sizeof(T) / 4>>(value);
#pragma unroll
    for (unsigned& word : words) word = shuffle(word);
    return with_bits<T>(words);
  }
};

// Not inlined, since weights are found in many places.
template <class Real, std::size_t kCount>
__device__ __noinline__ std::array<Real, kCount> scaled_and_capped(std::array<Real, kCount> values,
                                                                   Real scale, Real softcap,
                                                                   Real inverse) {
  const Scorer<Real> scorer{.scale = scale, .softcap = softcap, .inverse_softcap = inverse};
#pragma unroll
  for (Real& value : values) value = scorer.capped(scorer.scaled(value));
  return values;
}

struct OneValue : OneEntry {
  template <class Real, class Fragment>
  __device__ __forceinline__ static void scale_and_cap(const Scorer<Real>& scorer,
                                                       const Fragment& /*fragment*/, Real* values) {
    std::array<Real, Fragment::kSize> all;
    memcpy(all.data(), values, sizeof all);
    all = scaled_and_capped(all, scorer.scale, scorer.softcap, scorer.inverse_softcap);
    memcpy(values, all.data(), sizeof all);
  }
};

template <int kChunks>
using ChunkFragment = GlobalFragment<kChunks * kFragmentSize, kFragmentSize, RowKind::kOneAxis>;

// This lane's entries of some chunks, from that one on.
template <int kChunks>
__device__ ChunkFragment<kChunks> fragment_of(const RankedProblem& problem, int chunk) {
  const int first = chunk * kRankedChunk + lane_index() * kFragmentSize;
  return {problem.entries, first, 0, static_cast<int>(problem.length() - first), kRankedChunk};
}

template <int kSlots, class Real>
__device__ __forceinline__ void hide_others(unsigned visible, Real* values) {
#pragma unroll
  for (int i = 0; i < kSlots; ++i)
    values[i] = (visible >> i & 1U) != 0 ? values[i] : -kInfinity<Real>;
}

template <class Real, class AnyFragment = ChunkFragment<1>>
struct Part {
  static constexpr int kSize = AnyFragment::kSize;

  AnyFragment fragment;
  Real ranked[kSize];
  unsigned visible;  // A bit for each slot.

  [[nodiscard]] __device__ __forceinline__ typename Rank<Real>::Key best_key() const {
    return Rank<Real>::of(fragment.max(ranked), visible != 0 ? 1 : -1);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_from(Entry<Real> floor, const Visit& visit) const {
    const Real lowest = value_of(floor);
    unsigned slots = 0;
#pragma unroll
    for (int slot = 0; slot < kSize; ++slot) slots |= ranked[slot] < lowest ? 0 : 1U << slot;
#pragma unroll 1
    for (slots &= fragment.held(); slots != 0; slots &= slots - 1) {
      const int slot = __ffs(slots) - 1;
      const auto key = Rank<Real>::of(pick<kSize>(ranked, slot), (visible >> slot & 1U) - 0.5F);
      const auto item = entry_of<Real>(key, static_cast<int>(fragment.entry(0)) + slot);
      if (item >= floor) visit(item);
    }
  }
};

// Whether a row's values rank as they are, but for those that are hidden.
SOFTFUSE_INLINE bool ranks_plainly(const RankedProblem& problem) {
  return !problem.wide && !problem.masking.mask.present() && problem.narrow_scorer.scale > 0;
}

// Where a row lies.
struct RowPlace {
  int64_t index;
  int64_t x_offset;
  int64_t mask_offset;
  int64_t allowed_offset;
  Span visible;

  __device__ __forceinline__ RowPlace(const RankedProblem& problem, int64_t row)
      : RowPlace(problem.source_row<float>(row),
                 problem.allowed.present() ? problem.allowed.offset(problem.rows, row) : 0) {}

 private:
  __device__ __forceinline__ RowPlace(const SourceRow<float>& row, int64_t allowed_offset)
      : index(row.index),
        x_offset(row.x_offset),
        mask_offset(row.mask_offset),
        allowed_offset(allowed_offset),
        visible(row.visible) {}
};

// This lane's values of kChunks chunks.
template <class Real, int kChunks>
struct RankedValues {
  static constexpr int kSlots = kChunks * kFragmentSize;
  static constexpr unsigned kGroup = (1U << kFragmentSize) - 1;

  Real values[kSlots];
  unsigned visible;

  template <bool kPlain>
  __device__ __forceinline__ static RankedValues read(const RankedProblem& problem,
                                                      const RowPlace& row, int chunk) {
    const auto all = fragment_of<kChunks>(problem, chunk);
    const auto seen = problem.masking.narrows() ? all.within(row.visible) : all;
    RankedValues own;
    own.visible = seen.held();
    if (problem.allowed.present()) {
#pragma unroll
      for (int slot = 0; slot < kSlots; slot += kFragmentSize) {
        if (!all.holds(slot)) continue;
        const auto entry = static_cast<int>(all.entry(slot));
        own.visible &= ~((~problem.allowed_from(row.allowed_offset, entry) & kGroup) << slot);
      }
    }
    seen.load(problem.x, row.x_offset, own.values);
    if constexpr (!kPlain) {
      SourceRow<Real> source = problem.row<Real>(row.index);
      source.mask_offset = row.mask_offset;
      Real slopes[kSlots];
      problem.score<Until::kRanking>(source, seen, own.values, slopes);
#pragma unroll
      for (int i = 0; i < kSlots; ++i) own.visible &= is_hidden(slopes[i]) ? ~(1U << i) : ~0U;
    }
    if (own.visible != ~0U >> (32 - kSlots)) hide_others<kSlots>(own.visible, own.values);
    return own;
  }

  // The `i`th of them, which is that `chunk` of the row.
  [[nodiscard]] __device__ __forceinline__ Part<Real> part(const RankedProblem& problem, int i,
                                                           int chunk) const {
    Part<Real> result{fragment_of<1>(problem, chunk), {}, visible >> i * kFragmentSize & kGroup};
#pragma unroll
    for (int slot = 0; slot < kFragmentSize; ++slot)
      result.ranked[slot] = values[i * kFragmentSize + slot];
    return result;
  }
};

}  // namespace softfuse::cuda
