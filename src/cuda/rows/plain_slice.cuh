// The plain form of a slice: no options, and one type. Segments stay as they were read.
#pragma once

#include "cuda/rows/slice.cuh"

namespace softfuse::cuda {

template <class T>
class PlainSlice : public Slice<PlainSlice<T>> {
 public:
  static constexpr int kRegisters = 64;

  __device__ PlainSlice(const RowProblem& problem, const SlicePlan& plan, int64_t row, int index,
                        int stage = 0)
      : Base(problem, plan, row, index, stage, slot_bytes(sizeof(T))),
        source_(problem.x.at<T>(problem.rows, row) + this->start()) {}

  // For a kernel that has the row's state from elsewhere.
  __device__ static void await() {
    await_staged();
    __syncwarp();
  }

  // Writes the results of this warp's segments, given the row's state.
  __device__ __forceinline__ void normalise(State<float> state) const {
    const auto normaliser = Normaliser<float>::of(state, problem_->logs());
    T* out = problem_->out.template at<T>(problem_->rows, this->row()) + this->start();
    this->for_each_segment([&](int segment) {
      write(segment, in_global_memory(out) + segment * kSegment, normaliser);
    });
  }

 private:
  using Base = Slice<PlainSlice>;
  friend Base;
  using Base::length_of;
  using Base::problem_;
  using Base::room;
  static constexpr int kWidth = kVector<T>;

  [[nodiscard]] __device__ const T* staged(int segment) const {
    return staged_at(room(segment), source_);
  }

  __device__ void fetch(int segment) const {
    // One step more than a segment fills, for the vector that a misaligned one spills into.
    stage_in<kLaneSlots / kWidth + 1>(room(segment), source_ + segment * kSegment,
                                      length_of(segment), problem_->x.end, 0, 1);
  }

  // The last segment of a row takes the smallest fragment that holds it.
  __device__ __forceinline__ State<float> state_of(int segment) const {
    const T* entries = staged(segment);
    const int length = length_of(segment);
    if (length == kSegment) return state_of<32, 32>(entries, length);
    if (length > 24 * kWarpSize) return state_of<32, 24>(entries, length);
    if (length > 16 * kWarpSize) return state_of<24, 16>(entries, length);
    if (length > 8 * kWarpSize) return state_of<16, 8>(entries, length);
    return state_of<8, 0>(entries, length);
  }

  // Lanes take entries by their position in the row, never by their address, so the sum's order
  // does not depend on where the row lies. Every lane has an entry in its first kFilled slots.
  template <int kSlots, int kFilled>
  __device__ __forceinline__ State<float> state_of(const T* entries, int length) const {
    Fragment<float, kSlots, kWidth> scores;
    const auto load = [&](const auto& read) {
#pragma unroll
      for (int slot = 0; slot < kSlots; slot += kWidth)
        read(slot * kWarpSize, scores.values + slot);
    };
    const T* own = entries + lane_index() * kWidth;
    // Only whole segments of 16-bit entries are worth code for each phase.
    if constexpr (kFilled == kLaneSlots && sizeof(T) == 2) {
      with_phased_reader(own, phase_of(source_) / sizeof(T), load);
    } else if (phase_of(source_) == 0) {
      load(AlignedReader<kWidth, T>{own});
    } else {
      load(ShiftedReader<kWidth, T>(own));
    }
    const int ahead = length - lane_index() * kWidth;
    scores.hide_unless([&](int slot) {
      return slot < kFilled || slot / kWidth * kWidth * kWarpSize + slot % kWidth < ahead;
    });
    return scores.reduce(LaneScope());
  }

  // Here lanes take entries by their address in `out`, so that every store is a whole vector.
  __device__ __forceinline__ void write(int segment, T* out, Normaliser<float> normaliser) const {
    const auto finish_run = [&]<int kCount>(float (&run)[kCount], bool log) {
      if (log) {
#pragma unroll
        for (float& score : run) score = normaliser.log_probability(score);
      } else {
#pragma unroll
        for (float& score : run) score = normaliser.probability(score);
      }
    };

    const int length = length_of(segment);
    const AlignedSplit split(out, length);
    const int own = split.head + lane_index() * kWidth;
    const auto write_vectors = [&](const auto& read, bool log) {
      T* target = out + own;
#pragma unroll
      for (int step = 0; step < kLaneSlots / kWidth; ++step) {
        if (step * kWarpSize >= split.vectors) break;
        float run[kWidth];
        read(step * kWarpSize * kWidth, run);
        finish_run(run, log);
        if (step * kWarpSize < split.vectors - lane_index()) {
          store_vector(target + step * kWarpSize * kWidth, run);
        }
      }
    };
    const T* source = staged(segment);
    if (!is_aligned<kWidth>(source_ + split.head)) {
      write_vectors(ShiftedReader<kWidth, T>(source + own), problem_->logs());
    } else if (!problem_->logs()) {
      write_vectors(AlignedReader<kWidth, T>{source + own}, false);
    } else {
      write_vectors(AlignedReader<kWidth, T>{source + own}, true);
    }

    if (split.vectors * kWidth == length) return;
    if (const int edge = split.edge(lane_index()); edge < length) {
      float run[] = {widen(source[edge])};
      finish_run(run, problem_->logs());
      store_aligned<1>(out + edge, run);
    }
  }

  const T* source_;
};

}  // namespace softfuse::cuda
