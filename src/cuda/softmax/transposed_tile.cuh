// A slice of some rows that are neighbours in x, and contiguous in the result. It turns round on
// its way into shared memory: lanes follow the rows to load it, and the entries to reduce and store
// it.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/tiles.cuh"
#include "cuda/softmax/transposed_plan.h"

namespace softfuse::cuda {

inline Grid grid_of(const TransposedPlan& plan) {
  return {.blocks = plan.batch.count * plan.row_tiles * plan.slices,
          .threads = plan.lines * plan.lanes,
          .shared_bytes = plan.shared_bytes,
          .cluster = plan.is_clustered ? static_cast<int>(plan.slices) : 1,
          .dependent = true};
}

template <class T, bool kScales>
class TransposedTile {
 public:
  static constexpr int kRows = 4 / sizeof(T);  // Of a line.
  using States = State<float>[kRows];

  // The rows' tiles count through one matrix after another.
  __device__ TransposedTile(const TransposedPlan& plan, int64_t row_tile, int64_t slice)
      : plan_(plan),
        line_(group_among(plan.lanes)),
        lane_(static_cast<int>(threadIdx.x) & (plan.lanes - 1)) {
    const Span rows = tile_span(take_digit(row_tile, plan.row_tiles), plan.lines * kRows);
    const auto own_part = [&](const BatchedView& batched) {
      return operand<T>(batched, plan.batch, row_tile).cut(rows, tile_span(slice, plan.entries));
    };
    x_ = own_part(plan.x);
    out_ = own_part(plan.out);
    first_in_matrix_ = rows.first;
    first_row_ = row_tile * plan.x.first.rows + rows.first;
  }

  [[nodiscard]] __device__ int lane() const { return lane_; }
  [[nodiscard]] __device__ LaneScope scope() const { return LaneScope(plan_.lanes); }
  // One of this thread's rows: in the tile, and among all.
  [[nodiscard]] __device__ int own_row(int i) const { return line_ * kRows + i; }
  [[nodiscard]] __device__ int64_t index_of(int i) const { return first_row_ + own_row(i); }
  [[nodiscard]] __device__ bool has_row(int i) const {
    return own_row(i) < static_cast<int>(x_.rows);
  }
  // The shared memory after the lines.
  [[nodiscard]] __device__ State<float>* spare() const {
    return reinterpret_cast<State<float>*>(line(plan_.lines));
  }

  __device__ __forceinline__ void fetch() const {
    if (kRows == 1 || plan_.loads_words) {
      fetch_words();
    } else {
      fetch_elements();
    }
    if (const int entry = length() + lane_; entry < round_up(length(), kGroup)) {
      const float hidden[] = {-kInfinity<float>, -kInfinity<float>};
      line(line_)[entry] = Word::pack(hidden);
    }
  }

  // Every second tile takes whole cache lines.
  __device__ __forceinline__ void prefetch() const {
    const int rows = plan_.lines * kRows;
    const int ahead = plan_.lead * rows;
    if (ahead == 0 || (first_in_matrix_ & rows) != 0 ||
        first_in_matrix_ + ahead >= plan_.x.first.rows)
      return;
#pragma unroll 1
    for (int entry = threadIdx.x; entry < length(); entry += blockDim.x)
      prefetch_to_l2(source(ahead, entry));
  }

  __device__ static void await() {
    await_staged();
    __syncthreads();
  }

  __device__ __forceinline__ void reduce(States& states) const {
#pragma unroll
    for (State<float>& state : states) state = State<float>::empty();
    for_each_group([&](int /*entry*/, int i, const float* scores) {
#pragma unroll
      for (int at = 0; at < kGroup; ++at) states[i].max = max_or_nan(states[i].max, scores[at]);
    });
#pragma unroll
    for (State<float>& state : states) {
      state.max = scope().max(state.max);
      score(&state.max, 1);
    }
    for_each_group([&](int /*entry*/, int i, float* scores) {
      score(scores, kGroup);
#pragma unroll
      for (int at = 0; at < kGroup; ++at)
        scores[at] = exp_below(scores[at], shift_for(states[i].max));
      states[i].sum += pairwise_sum<kGroup>(scores);
    });
#pragma unroll
    for (State<float>& state : states) state.sum = scope().sum(state.sum);
  }

  __device__ __forceinline__ void normalise(const States& states, bool log) const {
    Normaliser<float> normalisers[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) normalisers[i] = Normaliser<float>::of(states[i], log);
    if (log) {
      write([&](int i, float score) { return normalisers[i].log_probability(score); });
    } else {
      write([&](int i, float score) { return normalisers[i].probability(score); });
    }
  }

 private:
  static constexpr int kGroup = TransposedPlan::kGroup;
  using Word = Packed<T, kRows>;

  // Which group this thread is in, where each has so many `threads`, a power of two.
  __device__ static int group_among(int threads) {
    return static_cast<int>(threadIdx.x) >> (__ffs(threads) - 1);
  }
  __device__ __forceinline__ void score(float* values, int count) const {
    if constexpr (kScales) plan_.scorer.apply_factors(values, count);
  }
  [[nodiscard]] __device__ int length() const { return static_cast<int>(x_.columns); }
  [[nodiscard]] __device__ Word* line(int index) const {
    return reinterpret_cast<Word*>(dynamic_shared_memory()) + index * plan_.pitch;
  }
  [[nodiscard]] __device__ const T* source(int row, int entry) const {
    return in_global_memory(reinterpret_cast<const T*>(x_.data)) + (row + entry * x_.column_step);
  }

  // A tile has only 64 bytes of each stretch of x, so L2 is asked for its neighbours' too.
  __device__ __forceinline__ void fetch_words() const {
    const int own = static_cast<int>(threadIdx.x) & (plan_.lines - 1);
    const int first = group_among(plan_.lines);
    const int last = own * kRows < static_cast<int>(x_.rows) ? length() : 0;
    const auto target = static_cast<unsigned>(__cvta_generic_to_shared(line(own)));
    const T* from = source(own * kRows, first);
#pragma unroll 4
    for (int entry = first; entry < last;
         entry += plan_.lanes, from += plan_.lanes * x_.column_step) {
      asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], 4;" ::"r"(target + 4 * entry),
                   "l"(from));
    }
    commit_staged();
  }

  // No asynchronous copy is this narrow, so they pass through registers.
  __device__ __forceinline__ void fetch_elements() const {
    constexpr int kInFlight = 16;
    const int row = static_cast<int>(threadIdx.x) & (plan_.lines * kRows - 1);
    const int first = group_among(plan_.lines * kRows);
    const int last = row < static_cast<int>(x_.rows) ? length() : 0;
    const int step = plan_.lanes / kRows;
    T* target = reinterpret_cast<T*>(line(row / kRows)) + row % kRows;
    const T* from = source(row, first);
#pragma unroll 1
    for (int entry = first; entry < last; entry += kInFlight * step) {
      T elements[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, from += step * x_.column_step) {
        if (entry + i * step < last) elements[i] = *from;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (entry + i * step < last) target[(entry + i * step) * kRows] = elements[i];
      }
    }
  }

  // Calls `visit(entry, i, scores)` for this thread's groups of each of its rows.
  template <class Visit>
  __device__ __forceinline__ void for_each_group(const Visit& visit) const {
#pragma unroll 2
    for (int entry = lane_ * kGroup; entry < length(); entry += plan_.lanes * kGroup) {
      float all[kGroup * kRows];
      load_aligned<kGroup * kRows>(reinterpret_cast<const T*>(line(line_) + entry), all);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float scores[kGroup];
#pragma unroll
        for (int at = 0; at < kGroup; ++at) scores[at] = all[at * kRows + i];
        visit(entry, i, scores);
      }
    }
  }

  template <class Result>
  __device__ __forceinline__ void write(const Result& result) const {
    T* out = in_global_memory(reinterpret_cast<T*>(out_.data)) + own_row(0) * out_.row_step;
    if (plan_.stores_groups) {
      for_each_group([&](int entry, int i, float* scores) {
        score(scores, kGroup);
#pragma unroll
        for (int at = 0; at < kGroup; ++at) scores[at] = result(i, scores[at]);
        if (has_row(i))
          store_packed(out + i * out_.row_step + entry, Packed<T, kGroup>::pack(scores));
      });
      return;
    }
    // Lanes take groups by their address in the result.
#pragma unroll
    for (int i = 0; i < kRows; ++i, out += out_.row_step) {
      if (!has_row(i)) break;
      const auto result_at = [&](int entry) {
        float value = widen(reinterpret_cast<const T*>(line(line_) + entry)[i]);
        score(&value, 1);
        return result(i, value);
      };
      const int head = min(
          static_cast<int>(-reinterpret_cast<std::uintptr_t>(out) / sizeof(T) % kGroup), length());
      const int tail = head + (length() - head) / kGroup * kGroup;
#pragma unroll 2
      for (int entry = head + lane_ * kGroup; entry < tail; entry += plan_.lanes * kGroup) {
        float results[kGroup];
#pragma unroll
        for (int at = 0; at < kGroup; ++at) results[at] = result_at(entry + at);
        store_packed(out + entry, Packed<T, kGroup>::pack(results));
      }
      if (lane_ < head) out[lane_] = narrow<T>(result_at(lane_));
      if (tail + lane_ < length()) out[tail + lane_] = narrow<T>(result_at(tail + lane_));
    }
  }

  const TransposedPlan& plan_;
  int line_;
  int lane_;
  MatrixView x_;
  MatrixView out_;
  int64_t first_in_matrix_;
  int64_t first_row_;
};

}  // namespace softfuse::cuda
