// The general form of a slice: any options, and any types but float64. A segment and its mask are
// staged side by side. Reducing it leaves its exponentials there in float, or for log_softmax its
// scores, so the options are applied once and the second pass is one multiplication.
#pragma once

#include "cuda/primitives/run.cuh"
#include "cuda/rows/slice.cuh"

namespace softfuse::cuda {

// Reads a lane's first kRuns runs from shared memory, at any address.
template <int kRuns, class T>
__device__ __forceinline__ void read_staged(const T* own, float* values) {
  const auto read_all = [&](const auto& read) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) read(i * kRunSize * kWarpSize, values + i * kRunSize);
  };
  if (__cvta_generic_to_shared(own) % alignof(Packed<T, kRunSize>) == 0) {
    read_all(AlignedReader<kRunSize, T>{own});
  } else {
    read_all(ShiftedReader<kRunSize, T>(own));
  }
}

// A run whose mask has been staged. Its entries count from the start of their segment.
class StagedRun : public RunSlots<StagedRun, kRunSize> {
 public:
  __device__ StagedRun(const std::byte* mask, int first, int begin, int end)
      : RunSlots(first, begin - first, end - first), mask_(mask) {}

  __device__ __forceinline__ void load(const Matrix& mask, int64_t /*row_offset*/,
                                       float* values) const {
    visit_loadable<float>(mask.dtype, [&]<class T>(T /*element*/) {
      read_staged<1>(reinterpret_cast<const T*>(mask_) + static_cast<int>(entry(0)), values);
    });
  }

 private:
  const std::byte* mask_;
};

class ScoredSlice : public Slice<ScoredSlice> {
 public:
  static constexpr int kRegisters = 80;

  __device__ ScoredSlice(const RowProblem& problem, const SlicePlan& plan, int64_t row, int index,
                         int stage = 0)
      : Slice(problem, plan, row, index, stage, plan.room_bytes), source_(problem.row<float>(row)) {
    begin_ = static_cast<int>(clamped(source_.visible.first - start(), 0, length_));
    end_ = static_cast<int>(clamped(source_.visible.last - start(), 0, length_));
  }

  // For a kernel that has the row's state from elsewhere.
  __device__ __forceinline__ void await() const {
    reduce([](int /*segment*/, State<float> /*state*/) {});
  }

  __device__ __forceinline__ void normalise(State<float> state) const {
    const auto whole =
        Normaliser<float>::of(settled(state, problem_->masking.given), problem_->logs());
    const auto scale = static_cast<float>(problem_->dropout.scale);
    const int64_t first = problem_->out.offset(problem_->rows, row_) + start();
    __syncwarp();
    for_each_segment([&](int segment) {
      Normaliser<float> own = whole;
      if (!problem_->logs()) own.factor = whole.probability(segment_states()[segment].max) * scale;
      visit_narrow_dtype(problem_->out.dtype, [&]<class Out>(Out /*element*/) {
        auto* out = in_global_memory(reinterpret_cast<Out*>(problem_->out.data));
        write(segment, out + first + segment * kSegment, own);
      });
    });
  }

 private:
  friend Slice;
  using Scores = Fragment<float, kLaneSlots, kRunSize>;
  static constexpr int kRuns = kLaneSlots / kRunSize;
  static constexpr int kRunPitch = kRunSize * kWarpSize;

  struct Visible {
    int begin;
    int end;
  };

  [[nodiscard]] __device__ Visible visible_of(int segment) const {
    return {.begin = max(begin_ - segment * kSegment, 0),
            .end = min(end_ - segment * kSegment, kSegment)};
  }
  [[nodiscard]] __device__ const std::byte* address(const Matrix& array, int64_t row_offset,
                                                    int segment) const {
    const int64_t entry = start() + segment * kSegment;
    return array.data + (row_offset + entry * array.entries.step[0]) * size_of(array.dtype);
  }
  [[nodiscard]] __device__ std::byte* mask_room(int segment) const {
    return room(segment) + slot_bytes(size_of(problem_->x.dtype));
  }

  __device__ void fetch(int segment) const {
    const Visible visible = visible_of(segment);
    if (visible.begin >= visible.end) return;
    const auto stage = [&](std::byte* target, const Matrix& array, int64_t row_offset) {
      const std::byte* first = address(array, row_offset, segment);
      const int bytes = size_of(array.dtype);
      const int skipped = visible.begin * bytes;
      stage_in<4>(target + ((phase_of(first) + skipped) & -kVectorBytes), first + skipped,
                  visible.end * bytes - skipped, array.end, 0, 1);
    };
    stage(room(segment), problem_->x, source_.x_offset);

    const Matrix& mask = problem_->masking.mask;
    if (!mask.present()) return;
    if (mask.entries.step[0] == 1) {
      stage(mask_room(segment), mask, source_.mask_offset);
      return;
    }
    visit_loadable<float>(mask.dtype, [&]<class T>(T /*element*/) {
      const auto* first = reinterpret_cast<const T*>(address(mask, source_.mask_offset, segment));
      T* staged = staged_at(mask_room(segment), first);
#pragma unroll 4
      for (int i = visible.begin + lane_index(); i < visible.end; i += kWarpSize) {
        staged[i] = in_global_memory(first)[i * mask.entries.step[0]];
      }
    });
  }

  __device__ __forceinline__ Scores scores_of(int segment, Visible visible) const {
    Scores scores;
    const int own = lane_index() * kRunSize;
    const std::byte* x = staged_at(room(segment), address(problem_->x, source_.x_offset, 0));
    visit_narrow_dtype(problem_->x.dtype, [&]<class T>(T /*element*/) {
      read_staged<kRuns>(reinterpret_cast<const T*>(x) + own, scores.values);
    });
    const std::byte* mask = staged_at(
        mask_room(segment), address(problem_->masking.mask, source_.mask_offset, segment));
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const StagedRun run(mask, own + i * kRunPitch, visible.begin, visible.end);
      problem_->score(source_, run, scores.values + i * kRunSize);
    }
    return scores;
  }

  __device__ __forceinline__ State<float> state_of(int segment) const {
    const Visible visible = visible_of(segment);
    const bool weighs = problem_->sink == Sink::kSoftmax;
    auto state = State<float>::empty();
    Scores values;
    if (visible.begin >= visible.end) {
#pragma unroll
      for (float& value : values.values) value = weighs ? 0 : -kInfinity<float>;
    } else {
      values = scores_of(segment, visible);
      state = weighs ? values.reduce<true>(LaneScope()) : values.reduce(LaneScope());
      if (problem_->dropout.active) drop(segment, values);
    }
    if (problem_->reduces()) return state;

    __syncwarp();
    if (lane_index() == 0) segment_states()[segment] = state;
#pragma unroll
    for (int slot = 0; slot < kLaneSlots; slot += 4) {
      const int unit = 2 * lane_index() + slot % kRunSize / 4;
      store_aligned<4>(kept(segment, unit) + slot / kRunSize * kRunPitch, values.values + slot);
    }
    return state;
  }

  __device__ __forceinline__ void drop(int segment, Scores& weights) const {
    const RowDropout dropout = problem_->dropout_of(row_);
    const int64_t own = start() + segment * kSegment + lane_index() * kRunSize;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      dropout.for_each(own + i * kRunPitch, kRunSize, [&](int slot, bool dropped) {
        if (dropped) weights.values[i * kRunSize + slot] = 0;
      });
    }
  }

  // Four kept values. Lanes take every second such unit, so in every second line of shared memory
  // neighbours swap places, and the lanes meet different banks.
  [[nodiscard]] __device__ float* kept(int segment, int unit) const {
    return reinterpret_cast<float*>(room(segment)) + 4 * (unit ^ (unit >> 3 & 1));
  }

  // Lanes take entries by their address in `out`, so that every store is a whole vector.
  template <class Out>
  __device__ __forceinline__ void write(int segment, Out* out, Normaliser<float> normaliser) const {
    constexpr int kCount = kVector<Out>;
    constexpr int kUnits = kCount / 4;
    const bool logs = problem_->logs();
    const int length = length_of(segment);
    const AlignedSplit split(out, length);
    const int own = split.head + lane_index() * kCount;
    const int skip = split.head % 4;
    const float* units[kUnits + 1];
#pragma unroll
    for (int i = 0; i <= kUnits; ++i) units[i] = kept(segment, own / 4 + i);

#pragma unroll
    for (int step = 0; step < kLaneSlots / kCount; ++step) {
      if (step * kWarpSize >= split.vectors) break;
      const int at = step * kWarpSize * kCount;
      float run[kCount + 4];
#pragma unroll
      for (int i = 0; i < kUnits; ++i) load_aligned<4>(units[i] + at, run + 4 * i);
      if (skip != 0) {
        load_aligned<4>(units[kUnits] + at, run + kCount);
#pragma unroll
        for (int i = 0; i <= kCount; ++i) run[i] = skip >= 2 ? run[i + 2] : run[i];
#pragma unroll
        for (int i = 0; i < kCount; ++i) run[i] = skip % 2 != 0 ? run[i + 1] : run[i];
      }
      if (logs) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) run[i] = normaliser.log_probability(run[i]);
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) run[i] *= normaliser.factor;
      }
      if (step * kWarpSize < split.vectors - lane_index()) store_vector(out + own + at, run);
    }

    if (split.vectors * kCount == length) return;
    if (const int edge = split.edge(lane_index()); edge < length) {
      const float value = kept(segment, edge / 4)[edge % 4];
      out[edge] = narrow<Out>(logs ? normaliser.log_probability(value) : value * normaliser.factor);
    }
  }

  SourceRow<float> source_;
  int begin_;  // What is visible of the slice.
  int end_;
};

}  // namespace softfuse::cuda
