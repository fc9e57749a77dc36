// A thread's two rows in Hopper's forward kernel: raw scores become weights where they lie.
#pragma once

#include "cuda/attention/options_sm90.cuh"
#include "cuda/attention/scheduler_sm90.cuh"
#include "cuda/matmul/online_softmax.cuh"
#include "cuda/sm90/lines.cuh"

namespace softfuse::cuda::sm90 {

// The keys that a thread's two rows see.
class SeenKeys {
 public:
  // `spans` are those of the warp's rows.
  __device__ __forceinline__ explicit SeenKeys(const int2* spans) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first_[half] = spans[row_in_warp(half)].x;
      last_[half] = spans[row_in_warp(half)].y;
    }
    common_first_ = __reduce_max_sync(~0U, max(first_[0], first_[1]));
    common_last_ = __reduce_min_sync(~0U, min(last_[0], last_[1]));
  }

  // The same for the whole warp.
  [[nodiscard]] __device__ bool has_all(int first, int count) const {
    return first >= common_first_ && first + count <= common_last_;
  }

  template <int kKeys>
  __device__ __forceinline__ void hide_others(Accumulator<float, kKeys>& values, int first,
                                              float with) const {
    // A bit for each of the thread's slots before a key. Bits become predicates several at a time.
    const auto slots_before = [&](int key) {
      const int place = clamped(key - first - column_of(0), 0, kKeys);
      return __funnelshift_lc(~0U, 0, place / 8 * 2 + min(place % 8, 2));
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned seen = slots_before(last_[half]) & ~slots_before(first_[half]);
#pragma unroll
      for (int i = 0; i < kKeys / kQuad; ++i) {
        values.at(half, i) = (seen & 1U << i) != 0 ? values.at(half, i) : with;
      }
    }
  }

 private:
  int first_[2];
  int last_[2];
  int common_first_;
  int common_last_;
};

// The options that a kernel has code and registers for, beside those that hide a range.
enum class Options : std::uint8_t { kNone, kCapAndBooleanMask, kAll };

template <class T, int kKeys, Options kOptions>
class SoftmaxRows {
 public:
  __device__ __forceinline__ SoftmaxRows(const AttentionProblem& problem, int64_t matrix,
                                         int64_t warps_first, const int2* spans,
                                         std::byte* bias_stage)
      : problem_(problem),
        seen_(spans),
        mask_(problem, matrix, warps_first),
        bias_stage_(bias_stage) {
    if (drops()) dropout_ = of_row(warps_dropout(problem), matrix * problem.height() + warps_first);
  }

  // Starts to fetch a tile's mask, once the one before has been read.
  __device__ __forceinline__ void fetch_mask(int first) const {
    stages_bias() ? mask_.stage(first, bias_stage_) : mask_.prefetch(first);
  }

  // What can be done while the tile's product runs.
  __device__ __forceinline__ void prepare(int first, bool reads_mask) {
    reads_mask_ = reads_mask;
    if (hides()) mask_.read(first, shown_);
    if (drops()) kept_ = KeyBits<kKeys>::kept(dropout_, first);
  }

  // Returns whether any accumulator of the warp needs one of the `rescales`. Calls `mask_is_read()`
  // on its way.
  template <class Then>
  __device__ __forceinline__ bool exponentiate(Accumulator<float, kKeys>& values, int first,
                                               float* rescales, const Then& mask_is_read) {
    float factor = score(values, first);
    mask_is_read();
    float largest[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float row[kSlots];
      values.get_row(half, row);
      largest[half] = largest_of(row) * factor;
      running_[half].max = max_or_nan(running_[half].max, largest[half]);
    }
    // A thread has the max of its own slots. Its quad compares them only to move a reference.
    const bool moves =
        !all_in_warp(running_[0].covers(largest[0]) & running_[1].covers(largest[1]));
    float shifts[] = {running_[0].reference, running_[1].reference};
    if (moves || !are_moderate_) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        rescales[half] = running_[half].update_max(LaneScope(kQuad).max(largest[half]));
        shifts[half] = running_[half].shift();
      }
      const auto are_within = [](float a, float b) {
        return all_in_warp(fmaxf(fabsf(a), fabsf(b)) < kModerateScore);
      };
      are_moderate_ = are_within(running_[0].reference, running_[1].reference);
      if (!are_within(shifts[0], shifts[1])) {
        values.map(
            [&](int half, int /*slot*/, float value) { return value * factor - shifts[half]; });
        factor = 1;
        shifts[0] = shifts[1] = 0;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[kChains];
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        float& value = values.at(half, i);
        value = two_to_the(fmaf(value, factor * kLog2E, shifts[half] * -kLog2E));
        sums[i % kChains] = i < kChains ? value : sums[i % kChains] + value;
      }
      running_[half].add(pairwise_sum<kChains>(sums));
    }
    if (drops()) kept_.replace_others(values, 0);
    return moves;
  }

  // Writes the warp's rows, which begin `first` into the work tile's.
  template <int kSize>
  __device__ __forceinline__ void finish(const MatmulWorkTile& work_tile, MatrixView target,
                                         const StateRows& states, int first,
                                         Accumulator<float, kSize>& acc, std::byte* spare) {
    if (problem_.ends_with_sink(work_tile)) [[unlikely]] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t row =
            row_index(problem_, work_tile.matrix, work_tile.rows.first + first, half);
        const auto sink = problem_.sink<float>(row);
        acc.scale_row(half, running_[half].add_sink(sink, place_in_quad() == 0));
      }
    }
    const auto finish_row = [&](int half, bool leads) {
      for (RunningState<float>& row : running_) {
        row.max = LaneScope(kQuad).max(row.max);
        row.sum = LaneScope(kQuad).sum(row.sum);
      }
      RunningState<float> whole = running_[0];
      if (half == 1) whole = running_[1];
      // The state would otherwise be rescaled in double, which waits for the tensor cores.
      const float rescale = whole.measure_from_max();
      const int row = first + row_in_warp(half);
      if (!states.are_known) [[unlikely]] {
        return rescale * problem_.finish(work_tile, work_tile.rows.first + row, whole, leads);
      }
      if (leads) states.write(row, whole.state());
      return rescale * problem_.work_tile_factor(whole.sum);
    };
    finish_rows(problem_, work_tile, target, first, acc, finish_row,
                [&] { store_by_lines<T>(target, acc, spare); });
  }

 private:
  static constexpr int kSlots = kKeys / kQuad;
  static constexpr int kChains = 2;

  [[nodiscard]] __device__ bool hides() const {
    return reads_mask_ && (kOptions != Options::kAll || has_boolean_mask(problem_));
  }
  [[nodiscard]] __device__ bool stages_bias() const {
    return kOptions == Options::kAll && bias_stage_ != nullptr;
  }
  [[nodiscard]] __device__ bool drops() const {
    return kOptions == Options::kAll && problem_.dropout.active;
  }

  // Leaves values that are the scores but for a positive factor, and returns that.
  __device__ __forceinline__ float score(Accumulator<float, kKeys>& values, int first) const {
    float factor = cap_scores<kOptions != Options::kNone>(problem_, values);
    if (kOptions == Options::kAll && reads_mask_ && !has_boolean_mask(problem_)) {
      add_mask(values, first, factor);
      factor = 1;
    }
    if (hides()) shown_.replace_others(values, -kInfinity<float>);
    if (!seen_.has_all(first, kKeys)) seen_.hide_others(values, first, -kInfinity<float>);
    return factor;
  }

  __device__ __forceinline__ void add_mask(Accumulator<float, kKeys>& values, int first,
                                           float factor) const {
    constexpr int kAtOnce = 16;  // More would spill.
    if (stages_bias()) {
      await_staged();
      __syncwarp();
    }
#pragma unroll
    for (int done = 0; done < 2 * kSlots; done += kAtOnce) {
      const int half = done / kSlots;
      const int slot = done % kSlots;
      float added[kAtOnce];
      float own[kAtOnce];
      if (stages_bias()) {
        mask_.template load_staged<T, kAtOnce>(half, slot, bias_stage_, added);
      } else {
        mask_.template load<T, kAtOnce>(half, first + slot * kQuad, added);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) own[i] = values.at(half, slot + i) * factor;
      problem_.narrow_scorer.mask_all(own, added, kAtOnce);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) values.at(half, slot + i) = own[i];
    }
    __syncwarp();
  }

  __device__ __forceinline__ static float largest_of(float* row) {
#pragma unroll
    for (int i = kChains; i < kSlots; ++i) row[i % kChains] = max_or_nan(row[i % kChains], row[i]);
    return max_or_nan(row[0], row[1]);
  }

  const AttentionProblem& problem_;
  SeenKeys seen_;
  MaskRows<kKeys> mask_;
  std::byte* bias_stage_;  // Null if the mask is read from global memory.
  bool reads_mask_ = false;
  bool are_moderate_ = false;  // The references.
  KeyBits<kKeys> shown_;
  KeyBits<kKeys> kept_;
  RowDropout dropout_;  // Of the warp's first row.
  RunningState<float> running_[2];
};

}  // namespace softfuse::cuda::sm90
