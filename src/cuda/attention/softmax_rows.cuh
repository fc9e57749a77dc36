// A thread's two rows in a 16-bit forward kernel: raw scores become weights where they lie.
#pragma once

#include "cuda/attention/mask_rows.cuh"
#include "cuda/attention/tile_scorer.cuh"
#include "cuda/matmul/online_softmax.cuh"

namespace softfuse::cuda {

// The keys that a thread's two rows see.
class SeenKeys {
 public:
  SeenKeys() = default;
  // `span_of(row)` gives those of one of the warp's rows.
  template <class SpanOf>
  __device__ __forceinline__ explicit SeenKeys(const SpanOf& span_of) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int2 span = span_of(row_in_warp(half));
      first_[half] = span.x;
      last_[half] = span.y;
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
    // A bit for each of the thread's slots before a key.
    const auto slots_before = [&](int key) {
      const int place = clamped(key - first - column_of(0), 0, kKeys);
      return __funnelshift_lc(~0U, 0, place / 8 * 2 + min(place % 8, 2));
    };
    const auto seen = [&](int half) {
      return slots_before(last_[half]) & ~slots_before(first_[half]);
    };
    SlotBits{seen(0), seen(1)}.replace_others(values, with);
  }

 private:
  int first_[2];
  int last_[2];
  int common_first_;
  int common_last_;
};

template <class T, int kKeys, CompiledOptions kOptions>
class SoftmaxRows {
 public:
  __device__ __forceinline__ SoftmaxRows(const AttentionProblem& problem, int64_t matrix,
                                         int64_t warps_first, std::byte* bias_stage)
      : problem_(problem), mask_(problem, matrix, warps_first), bias_stage_(bias_stage) {}

  // While the first product runs.
  __device__ __forceinline__ void see(const auto& span_of) { seen_ = SeenKeys(span_of); }

  // Starts to fetch a tile's mask, once the one before has been read.
  __device__ __forceinline__ void fetch_mask(int first) const {
    stages_bias() ? mask_.stage(first, bias_stage_) : mask_.prefetch(first);
  }

  // What can be done while the tile's product runs. The caller may know that the rows see all of
  // it.
  __device__ __forceinline__ void prepare(int first, bool reads_mask, SlotBits kept,
                                          bool sees_all = false) {
    sees_all_ = sees_all;
    first_ = first;
    kept_ = kept;
    reads_mask_ = reads_mask;
    if (hides()) mask_.read(first, shown_);
  }

  // Returns whether any accumulator of the warp needs one of the `rescales`. Calls `mask_is_read()`
  // on its way.
  template <class Then>
  __device__ __forceinline__ bool exponentiate(Accumulator<float, kKeys>& values, float* rescales,
                                               const Then& mask_is_read) {
    const float factor = TileScorer<kOptions>(problem_)(values, *this);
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
    float factors[] = {factor, factor};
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
        // Only the large rows, so that no row's bits depend on its neighbours.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const bool is_large = !(fabsf(shifts[half]) < kModerateScore);
          const float early_factor = is_large ? factor : 1;
          const float early_shift = is_large ? shifts[half] : 0;
#pragma unroll
          for (int i = 0; i < kSlots; ++i)
            values.at(half, i) = values.at(half, i) * early_factor - early_shift;
          factors[half] = is_large ? 1 : factor;
          shifts[half] = is_large ? 0 : shifts[half];
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[kChains];
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        float& value = values.at(half, i);
        value = two_to_the(fmaf(value, factors[half] * kLog2E, shifts[half] * -kLog2E));
        sums[i % kChains] = i < kChains ? value : sums[i % kChains] + value;
      }
      running_[half].add(pairwise_sum<kChains>(sums));
    }
    if (drops()) kept_.replace_others(values, 0);
    return moves;
  }

  // While the last product runs, each quad merges its threads' states.
  __device__ __forceinline__ void close() {
#pragma unroll
    for (RunningState<float>& row : running_) {
      row.max = LaneScope(kQuad).max(row.max);
      row.sum = LaneScope(kQuad).sum(row.sum);
      row.excess = 0;
    }
  }
  [[nodiscard]] __device__ __forceinline__ RunningState<float> state(int half) const {
    RunningState<float> own = running_[0];  // An index would put both in local memory.
    if (half == 1) own = running_[1];
    return own;
  }

  // The options, for the scorer.
  [[nodiscard]] __device__ bool adds() const { return reads_mask_ && !has_boolean_mask(problem_); }
  __device__ __forceinline__ void add_bias(Accumulator<float, kKeys>& values,
                                           const auto& add) const {
    if (stages_bias()) {
      await_staged();
      __syncwarp();
    }
    // The usual case is one stretch of code. Jumps over the others would miss the instruction
    // cache.
    if (stages_bias() && add.are_harmless(values)) [[likely]] {
#pragma unroll
      for (int done = 0; done < 2 * kSlots; done += 2) {
        float bias[2];
        float* own = &values.at(done / kSlots, done % kSlots);
        mask_.template load_staged<T>(done / kSlots, done % kSlots, bias_stage_, bias);
        own[0] = add.to_harmless(own[0], bias[0]);
        own[1] = add.to_harmless(own[1], bias[1]);
      }
    } else {
      add_any_bias(values, add);
    }
    __syncwarp();
  }
  __device__ __forceinline__ void hide(Accumulator<float, kKeys>& values) const {
    if (hides()) shown_.replace_others(values, -kInfinity<float>);
    if (!sees_all_ && !seen_.has_all(first_, kKeys))
      seen_.hide_others(values, first_, -kInfinity<float>);
  }

 private:
  static constexpr int kSlots = kKeys / kQuad;
  static constexpr int kChains = 2;

  [[nodiscard]] __device__ bool hides() const {
    return reads_mask_ &&
           (kOptions < CompiledOptions::kAllButDropout || has_boolean_mask(problem_));
  }
  [[nodiscard]] __device__ bool stages_bias() const {
    return kOptions == CompiledOptions::kAll && bias_stage_ != nullptr;
  }
  [[nodiscard]] __device__ bool drops() const {
    return kOptions == CompiledOptions::kAll && problem_.dropout.active;
  }

  __device__ __forceinline__ void add_any_bias(Accumulator<float, kKeys>& values,
                                               const auto& add) const {
    constexpr int kAtOnce = 16;  // More would spill.
#pragma unroll
    for (int done = 0; done < 2 * kSlots; done += kAtOnce) {
      const int half = done / kSlots;
      const int slot = done % kSlots;
      float bias[kAtOnce];
      float own[kAtOnce];
      mask_.template load<T, kAtOnce>(half, first_ + slot * kQuad, bias);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) own[i] = values.at(half, slot + i);
      add(own, bias);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) values.at(half, slot + i) = own[i];
    }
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
  int first_ = 0;          // Of the tile's keys.
  bool reads_mask_ = false;
  bool sees_all_ = false;
  bool are_moderate_ = false;  // The references.
  KeyBits<kKeys> shown_;
  SlotBits kept_;
  RunningState<float> running_[2];
};

}  // namespace softfuse::cuda
