// A block's share of a long row, held in shared memory as segments. Each warp fetches, reduces and
// writes its own segments, so the only barrier in a kernel is where their states meet. The kernels
// built on this differ in nothing but how far those states travel.
#pragma once

#include "cuda/primitives/fragment.cuh"
#include "cuda/primitives/scopes.cuh"
#include "cuda/primitives/staging.cuh"

namespace softfuse::cuda {

template <class T, bool kPlain>
class Slice {
 public:
  __device__ Slice(const RowProblem& problem, const SlicePlan& plan, int64_t row, int index,
                   int stage = 0)
      : problem_(&problem),
        plan_(&plan),
        warp_(warp_index()),
        warps_(plan.warps),
        row_(row),
        index_(index),
        length_(
            static_cast<int>(min(problem.length() - start(), int64_t{plan.segments} * kSegment))),
        source_(problem.x.at<T>(problem.rows, row) + start()),
        rooms_(dynamic_shared_memory() + stage * stage_bytes(plan.segments, sizeof(T))) {}

  // The slice that is `ordinal`th, counting through one row after another.
  __device__ static Slice at(const RowProblem& problem, const SlicePlan& plan, int64_t ordinal,
                             int stage = 0) {
    const int64_t row = ordinal / plan.slices;
    return Slice(problem, plan, row, static_cast<int>(ordinal - row * plan.slices), stage);
  }

  [[nodiscard]] __device__ int64_t row() const { return row_; }
  [[nodiscard]] __device__ int segments() const { return ceil_div(length_, kSegment); }
  // A segment's place in the whole row, if segments are the row's leaves.
  [[nodiscard]] __device__ int leaf_of(int segment) const {
    return index_ * plan_->segments + segment;
  }

  // Shared memory for the states of this slice's segments, and for the row's leaves.
  [[nodiscard]] __device__ State<float>* segment_states() const {
    return reinterpret_cast<State<float>*>(room(plan_->segments));
  }
  [[nodiscard]] __device__ State<float>* leaves() const {
    return reinterpret_cast<State<float>*>(dynamic_shared_memory() +
                                           plan_->stages * stage_bytes(plan_->segments, sizeof(T)));
  }

  // Starts to copy this warp's segments, as a group each.
  __device__ void fetch() const {
    for_each_segment([&](int segment) {
      // One step more than a segment fills, for the vector that a misaligned one spills into.
      stage_in<kLaneSlots / kWidth + 1>(room(segment), source_ + segment * kSegment,
                                        length_of(segment), problem_->x_end, 0, 1);
      commit_staged();
    });
  }

  // How many groups fetch() makes.
  [[nodiscard]] __device__ int groups() const {
    int count = 0;
    for_each_segment([&](int) { ++count; });
    return count;
  }

  // Calls `publish(segment, state)` in every lane, for each of this warp's segments as it arrives.
  // `later_groups` have been started since this slice's.
  template <class Publish>
  __device__ __forceinline__ void reduce(const Publish& publish, int later_groups = 0) const {
    const Scorer<float> scorer = row_scorer();
    int pending = groups() + later_groups;
    for_each_segment([&](int segment) {
      await_staged(--pending);
      __syncwarp();
      publish(segment, state_of(segment, scorer));
    });
  }

  // Leaves the states in segment_states().
  __device__ __forceinline__ void reduce_segments(int later_groups = 0) const {
    const auto keep = [&](int segment, State<float> state) {
      if (lane_index() == 0) segment_states()[segment] = state;
    };
    reduce(keep, later_groups);
  }

  // One warp, after a barrier, calls `publish(leaf, state)` once for each of this slice's leaves.
  template <class Publish>
  __device__ __forceinline__ void publish_leaves(const Publish& publish) const {
    if (plan_->leaf_is_slice) {
      const State<float> state = merge_in_warp(segment_states(), segments());
      if (lane_index() == 0) publish(index_, state);
      return;
    }
    for (int segment = lane_index(); segment < segments(); segment += kWarpSize) {
      publish(leaf_of(segment), segment_states()[segment]);
    }
  }

  // Writes the results of this warp's segments, given the row's state.
  __device__ __forceinline__ void normalise(State<float> state) const {
    const Scorer<float> scorer = row_scorer();
    const auto normaliser = Normaliser<float>::of(state, problem_->logs());
    const auto write_as = [&](auto element) {
      auto* out = problem_->out.at<decltype(element)>(problem_->rows, row_) + start();
      for_each_segment([&](int segment) {
        write(segment, in_global_memory(out) + segment * kSegment, scorer, normaliser);
      });
    };
    if constexpr (kPlain) {
      write_as(T{});
    } else {
      visit_narrow_dtype(problem_->out.dtype, write_as);
    }
  }

 private:
  static constexpr int kWidth = kVector<T>;
  static constexpr int kSlotBytes = slot_bytes(sizeof(T));

  [[nodiscard]] __device__ int64_t start() const {
    return int64_t{index_} * plan_->segments * kSegment;
  }
  [[nodiscard]] __device__ int length_of(int segment) const {
    return min(length_ - segment * kSegment, kSegment);
  }
  [[nodiscard]] __device__ std::byte* room(int segment) const {
    return rooms_ + segment * kSlotBytes;
  }
  [[nodiscard]] __device__ const T* staged(int segment) const {
    return staged_at(room(segment), source_);
  }
  [[nodiscard]] __device__ Scorer<float> row_scorer() const {
    return kPlain ? Scorer<float>{} : problem_->scorer<float>(row_);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_segment(const Visit& visit) const {
#pragma unroll 1
    for (int segment = warp_; segment * kSegment < length_; segment += warps_) visit(segment);
  }

  // The last segment of a row takes the smallest fragment that holds it.
  __device__ __forceinline__ State<float> state_of(int segment, const Scorer<float>& scorer) const {
    const T* entries = staged(segment);
    const int length = length_of(segment);
    if constexpr (kPlain) {
      if (length == kSegment) return state_of<32, 32>(entries, length, scorer);
      if (length > 24 * kWarpSize) return state_of<32, 24>(entries, length, scorer);
      if (length > 16 * kWarpSize) return state_of<24, 16>(entries, length, scorer);
      if (length > 8 * kWarpSize) return state_of<16, 8>(entries, length, scorer);
    } else if (length > 8 * kWarpSize) {
      return state_of<32, 8>(entries, length, scorer);
    }
    return state_of<8, 0>(entries, length, scorer);
  }

  // Lanes take entries by their position in the row, never by their address, so the sum's order
  // does not depend on where the row lies. Every lane has an entry in its first kFilled slots.
  template <int kSlots, int kFilled>
  __device__ __forceinline__ State<float> state_of(const T* entries, int length,
                                                   const Scorer<float>& scorer) const {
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
    if (!kPlain) scorer.apply(scores.values, kSlots);
    const int ahead = length - lane_index() * kWidth;
    scores.hide_unless([&](int slot) {
      return slot < kFilled || slot / kWidth * kWidth * kWarpSize + slot % kWidth < ahead;
    });
    return scores.reduce(LaneScope());
  }

  // Here lanes take entries by their address in `out`, so that every store is a whole vector.
  template <class Out>
  __device__ __forceinline__ void write(int segment, Out* out, const Scorer<float>& scorer,
                                        Normaliser<float> normaliser) const {
    const auto finish_run = [&]<int kCount>(float (&run)[kCount], bool log) {
      if (!kPlain) scorer.apply(run, kCount);
      if (log) {
#pragma unroll
        for (float& score : run) score = normaliser.log_probability(score);
      } else {
#pragma unroll
        for (float& score : run) score = normaliser.probability(score);
      }
    };

    constexpr int kCount = kVector<Out>;
    const int length = length_of(segment);
    const AlignedSplit split(out, length);
    const int own = split.head + lane_index() * kCount;
    const auto write_vectors = [&](const auto& read, bool log) {
      constexpr int kUnroll = kPlain ? kLaneSlots / kCount : 1;
      Out* target = out + own;
#pragma unroll kUnroll
      for (int step = 0; step < kLaneSlots / kCount; ++step) {
        if (step * kWarpSize >= split.vectors) break;
        float run[kCount];
        read(step * kWarpSize * kCount, run);
        finish_run(run, log);
        if (step * kWarpSize < split.vectors - lane_index()) {
          store_vector(target + step * kWarpSize * kCount, run);
        }
      }
    };
    const T* source = staged(segment);
    if (!is_aligned<kCount>(source_ + split.head)) {
      write_vectors(ShiftedReader<kCount, T>(source + own), problem_->logs());
    } else if (kPlain && !problem_->logs()) {
      write_vectors(AlignedReader<kCount, T>{source + own}, false);
    } else {
      write_vectors(AlignedReader<kCount, T>{source + own}, kPlain || problem_->logs());
    }

    if (split.vectors * kCount == length) return;
    if (const int edge = split.edge(lane_index()); edge < length) {
      float run[] = {widen(source[edge])};
      finish_run(run, problem_->logs());
      store_aligned<1>(out + edge, run);
    }
  }

  const RowProblem* problem_;
  const SlicePlan* plan_;
  int warp_;
  int warps_;
  int64_t row_;
  int index_;
  int length_;
  const T* source_;
  std::byte* rooms_;
};

}  // namespace softfuse::cuda
