// CUDA's team, which is a block of a power of two of warps: see core/topk/ranked.h.
#pragma once

#include "core/topk/selection.h"
#include "cuda/common/launch.cuh"
#include "cuda/topk/part.cuh"

namespace softfuse::cuda {

// Not inlined, since a step reads chunks in many places.
template <class Real>
__device__ __noinline__ RankedValues<Real, 1> read_with_options(const RankedProblem& problem,
                                                                int64_t row, int chunk) {
  return RankedValues<Real, 1>::template read<false>(problem, RowPlace(problem, row), chunk);
}

template <class Arithmetic>
class Team {
 public:
  using Real = Arithmetic;
  using One = OneValue;
  using Part = cuda::Part<Real>;
  static constexpr int64_t kLongestRow = kLongestRankedRow;
  static constexpr int kMostThreads = kMaxTopKThreads;

  template <class T>
  struct Shared {
    __device__ T* operator->() const {
      __shared__ T value;
      return &value;
    }
  };

  __device__ __forceinline__ Team(const RankedProblem& problem, int64_t row, Span chunks)
      : problem_(problem), row_(row), chunks_(chunks), warp_(warp_index()) {
    const RowPlace place(problem, row);
    const Matrix& x = problem.x;
    const int size = size_of(x.dtype);
    own_ = in_global_memory(x.data) + (place.x_offset + lane_index() * kFragmentSize) * size;
    allowed_offset_ = place.allowed_offset;
    if (std::is_same_v<Real, float> && ranks_plainly(problem) && problem.is_contiguous(x) &&
        place.visible.first == 0) {
      plain_chunks_ = static_cast<int>(place.visible.last / kRankedChunk);
    }
  }

  [[nodiscard]] __device__ int64_t row() const { return row_; }
  __device__ static One one() { return {}; }
  __device__ static int rank() { return static_cast<int>(threadIdx.x); }
  __device__ static int size() { return static_cast<int>(blockDim.x); }
  [[nodiscard]] __device__ int group() const { return warp_; }
  __device__ static int groups() { return warp_count(); }
  __device__ static Lanes lanes() { return {}; }
  __device__ static void sync() { __syncthreads(); }

  // Until then a step reads only arguments, which the first step has waited for.
  __device__ static void await_earlier_steps() {
    await_previous_kernel();
    let_next_kernel_start();
  }

  template <class T>
  __device__ __forceinline__ T max(T own) {
    return Lanes::max(of_each_warp(Lanes::max(own)));
  }
  template <class T>
  __device__ __forceinline__ T sum(T own) {
    return Lanes::sum(of_each_warp(Lanes::sum(own)));
  }
  template <class T>
  __device__ __forceinline__ T running_sum(T own, T& total) {
    const T in_warp = Lanes::running_sum(own, total);
    const T ends = Lanes::running_sum(of_each_warp(total), total);
    return warp_ == 0 ? in_warp : Lanes::from_lane(ends, warp_ - 1) + in_warp;
  }

  __device__ static std::uint32_t add(std::uint32_t& sum, std::uint32_t term) {
    return atomicAdd(&sum, term);
  }
  // Shared memory has no 64-bit addition, and a loop of exchanges is slow where entries tie.
  __device__ static void add(Mass& sum, Mass term) {
    auto* halves = reinterpret_cast<std::uint32_t*>(&sum);
    const auto lower = static_cast<std::uint32_t>(term);
    add(halves[1], (Mass{add(halves[0], lower)} + term) >> 32U);
  }

  // To memory that all teams see.
  __device__ static void add_to_row(Mass& sum, Mass term) {
    atomicAdd(reinterpret_cast<unsigned long long*>(&sum), term);  // NOLINT(google-runtime-int)
  }

  __device__ __forceinline__ static void sort(Entry<Real>* items, int count) {
    Entry<Real> own = 0;
    int place = -1;
    visit_ranked(items, count, count, smaller(size(), kMostCounted), [&](int rank, auto item) {
      own = item;
      place = rank;
    });
    if (count > smaller(size(), kMostCounted)) return;  // Then they were sorted in place.
    sync();
    if (place >= 0) items[place] = own;
    sync();
  }

  [[nodiscard]] __device__ __forceinline__ Part read(int chunk) const {
    return part_of(chunk, read_all(std::array{chunk})[0]);
  }

  // Chunks are dealt to the warps in turn, since a vocabulary's likely tokens are often neighbours.
  template <class Wanted, class Visit>
  __device__ __forceinline__ void for_each_part(const Wanted& wanted, const Visit& visit) const {
    constexpr int kAtOnce = std::is_same_v<Real, float> ? 4 : 1;
    const int last = static_cast<int>(chunks_.last);
#pragma unroll 1
    for (int first = static_cast<int>(chunks_.first) + warp_; first < last; first += size()) {
      const int own = first + lane_index() * groups();
      const unsigned plain = __ballot_sync(~0U, static_cast<int>(own < plain_chunks_));
#pragma unroll 1
      for (unsigned left = __ballot_sync(~0U, static_cast<int>(own < last && wanted(own)));
           left != 0;) {
        const int count = clamped(__popc(left & plain), 1, kAtOnce);
        std::array<int, kAtOnce> chunks;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          chunks[i] = i < count ? first + (__ffs(left) - 1) * groups() : chunks[0];
          if (i < count) left &= left - 1;
        }
        // A visit's code, unrolled, would wait for the instruction cache. So the values rotate.
        auto values = read_all(chunks);
#pragma unroll 1
        for (int turn = 0; turn < count; ++turn) {
          visit(part_of(chunks[0], values[0]));
          __syncwarp();
#pragma unroll
          for (int i = 1; i < kAtOnce; ++i) {
            chunks[i - 1] = chunks[i];
            values[i - 1] = values[i];
          }
        }
      }
    }
  }

 private:
  // Lane i gets warp i's value, or 0. The two buffers take turns, so one barrier guards both.
  template <class T>
  __device__ __forceinline__ T of_each_warp(T own) {
    struct Buffers {
      T at[2][kMostThreads / kWarpSize];
    };
    turn_ ^= 1;
    T* buffer = Shared<Buffers>()->at[turn_];
    if (Lanes::leads()) buffer[warp_] = own;
    sync();
    return lane_index() < groups() ? buffer[lane_index()] : T{};
  }

  using Values = RankedValues<Real, 1>;

  [[nodiscard]] __device__ __forceinline__ Part part_of(int chunk, const Values& values) const {
    return values.part(problem_, 0, chunk);
  }

  // Plain chunks, all of whose loads are in flight together; or else the first alone.
  template <std::size_t kCount>
  [[nodiscard]] __device__ __forceinline__ std::array<Values, kCount> read_all(
      const std::array<int, kCount>& chunks) const {
    std::array<Values, kCount> all;
    if constexpr (std::is_same_v<Real, float>) {
      if (chunks[0] < plain_chunks_) {
        read_plainly(chunks, all);
        return all;
      }
    }
    all[0] = read_with_options<Real>(problem_, row_, chunks[0]);
    return all;
  }

  template <std::size_t kCount>
  __device__ __forceinline__ void read_plainly(const std::array<int, kCount>& chunks,
                                               std::array<Values, kCount>& all) const {
    const auto for_each = [&](const auto& visit) {
#pragma unroll
      for (std::size_t i = 0; i < kCount; ++i) visit(chunks[i] * kRankedChunk, all[i]);
    };
    for_each([&](int /*start*/, Values& own) { own.visible = Values::kGroup; });
    if (problem_.allowed.present()) {
      for_each([&](int start, Values& own) {
        own.visible &= problem_.allowed_from(allowed_offset_, start + lane_index() * kFragmentSize);
      });
    }
    visit_narrow_dtype(problem_.x.dtype, [&]<class T>(T /*element*/) {
      const auto* at = reinterpret_cast<const T*>(own_);
      if (phase_of(at) == 0) {
        for_each(
            [&](int start, Values& own) { load_aligned<kFragmentSize>(at + start, own.values); });
        return;
      }
      for_each([&](int start, Values& own) {
#pragma unroll
        for (int i = 0; i < kFragmentSize; ++i) own.values[i] = widen(at[start + i]);
      });
    });
    if (problem_.allowed.present())
      for_each(
          [&](int /*start*/, Values& own) { hide_others<kFragmentSize>(own.visible, own.values); });
  }

  const RankedProblem& problem_;
  int64_t row_;
  Span chunks_;
  const std::byte* own_;  // This lane's part of the first chunk.
  int64_t allowed_offset_;
  int plain_chunks_ = 0;  // The first so many are whole, and have no options but `allowed`.
  int warp_;
  int turn_ = 0;
};

}  // namespace softfuse::cuda
