// A slice whose segments stay as they were read, in the least shared memory. It is plain, or has
// the options that are cheap to apply in both passes: scale, temperature and the result's type.
// A boolean mask of 16-bit entries is applied once, by overwriting those that it hides.
#pragma once

#include "cuda/softmax/slice.cuh"

namespace softfuse::cuda {

template <class T, bool kPlain>
class RawSlice : public Slice<RawSlice<T, kPlain>> {
 public:
  static constexpr int kRegisters = kPlain ? 64 : 80;

  __device__ RawSlice(const RowProblem& problem, const SlicePlan& plan, int64_t row, int index,
                      int stage = 0)
      : Base(problem, plan, row, index, stage, kMayMask ? plan.room_bytes : slot_bytes(sizeof(T))),
        source_(problem.x.at<T>(problem.rows, row) + this->start()),
        scorer_(kPlain ? Scorer<float>{} : problem.scorer<float>(row)) {
    if (is_masked()) mask_ = problem.masking.mask.at<Keep>(problem.rows, row) + this->start();
  }

  // For a kernel that has the row's state from elsewhere.
  __device__ void await() const {
    await_staged();
    __syncwarp();
    if (is_masked()) this->for_each_segment([&](int segment) { apply_mask(segment); });
  }

  // Writes the results of this warp's segments, given the row's state.
  __device__ __forceinline__ void normalise(State<float> state) const {
    const auto normaliser = Normaliser<float>::of(settled(state, is_masked()), problem_->logs());
    const auto write_as = [&]<class Out>(Out /*element*/) {
      Out* out = problem_->out.template at<Out>(problem_->rows, this->row()) + this->start();
      this->for_each_segment([&](int segment) {
        write(segment, in_global_memory(out) + segment * kSegment, normaliser);
      });
    };
    if constexpr (kPlain) {
      write_as(T{});
    } else {
      visit_narrow_dtype(problem_->out.dtype, write_as);
    }
  }

 private:
  using Base = Slice<RawSlice>;
  friend Base;
  using Base::length_of;
  using Base::problem_;
  using Base::room;
  static constexpr int kWidth = kVector<T>;
  static constexpr bool kMayMask = !kPlain && sizeof(T) == 2;

  [[nodiscard]] __device__ bool is_masked() const {
    return kMayMask && this->plan_->mask_bytes != 0;
  }
  [[nodiscard]] __device__ std::byte* mask_room(int segment) const {
    return room(segment) + slot_bytes(sizeof(T));
  }

  [[nodiscard]] __device__ T* staged_x(int segment) const {
    return staged_at(room(segment), source_);
  }

  __device__ __forceinline__ void score(float* values, int count) const {
    if (!kPlain) scorer_.apply_factors(values, count);
  }

  __device__ void fetch(int segment) const {
    // One step more than a segment fills, for the vector that a misaligned one spills into.
    stage_in<kLaneSlots / kWidth + 1>(room(segment), source_ + segment * kSegment,
                                      length_of(segment), problem_->x.end, 0, 1);
    if (!is_masked()) return;
    stage_in<kLaneSlots / kVectorBytes + 1>(mask_room(segment), mask_ + segment * kSegment,
                                            length_of(segment), problem_->masking.mask.end, 0, 1);
  }

  // Lanes take the room's vectors. What lies there around the segment is never used.
  __device__ __forceinline__ void apply_mask(int segment) const {
    if constexpr (kMayMask) {
      const float nothing[] = {-kInfinity<float>, -kInfinity<float>};
      const std::uint32_t hidden = Packed<T, 2>::pack(nothing).words[0];
      const int start = phase_of(mask_) - phase_of(source_) / int{sizeof(T)};
      const auto hide_in = [&](int vector) {
        auto* place = reinterpret_cast<Packed<T, kWidth>*>(room(segment)) + vector;
        const auto* keeps =
            reinterpret_cast<const std::uint32_t*>(mask_room(segment) + (start & ~3)) + 2 * vector;
        Packed<T, kWidth> entries = *place;
#pragma unroll
        for (int i = 0; i < entries.kWords; ++i) {
          const unsigned four = __funnelshift_r(keeps[i / 2], keeps[i / 2 + 1], 8 * start);
          // A byte that is not 0 gets its sign set, which prmt then spreads over an entry.
          unsigned shown = (four & 0x7f7f7f7fU) + 0x7f7f7f7fU | four;
          asm("prmt.b32 %0, %0, 0, %1;" : "+r"(shown) : "r"(i % 2 == 0 ? 0x9988 : 0xbbaa));
          entries.words[i] = (entries.words[i] & shown) | (hidden & ~shown);
        }
        *place = entries;
      };
#pragma unroll
      for (int first = 0; first < kSegment / kWidth; first += kWarpSize)
        hide_in(first + lane_index());
      if (phase_of(source_) != 0 && lane_index() == 0) hide_in(kSegment / kWidth);
      __syncwarp();
    }
  }

  // The last segment of a row takes the smallest fragment that holds it.
  __device__ __forceinline__ State<float> state_of(int segment) const {
    if (is_masked()) apply_mask(segment);
    const T* entries = staged_x(segment);
    const int length = length_of(segment);
    if constexpr (kPlain) {
      if (length == kSegment) return state_of<32, 32>(entries, length);
      if (length > 24 * kWarpSize) return state_of<32, 24>(entries, length);
      if (length > 16 * kWarpSize) return state_of<24, 16>(entries, length);
      if (length > 8 * kWarpSize) return state_of<16, 8>(entries, length);
    } else if (length > 8 * kWarpSize) {
      return state_of<32, 8>(entries, length);
    }
    return state_of<8, 0>(entries, length);
  }

  // Lanes take entries by their position in the row, never by their address, so the sum's order
  // does not depend on where the row lies. Every lane has an entry in its first kFilled slots.
  template <int kSlots, int kFilled>
  __device__ __forceinline__ State<float> state_of(const T* entries, int length) const {
    ThreadScores<float, kSlots, kWidth> scores;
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
    score(scores.values, kSlots);
    const int ahead = length - lane_index() * kWidth;
    scores.hide_unless([&](int slot) {
      return slot < kFilled || slot / kWidth * kWidth * kWarpSize + slot % kWidth < ahead;
    });
    return scores.reduce(LaneScope());
  }

  // Here lanes take entries by their address in `out`, so that every store is a whole vector.
  template <class Out>
  __device__ __forceinline__ void write(int segment, Out* out, Normaliser<float> normaliser) const {
    const auto finish_fragment = [&]<int kSize>(float (&fragment)[kSize], bool log) {
      score(fragment, kSize);
      if (log) {
#pragma unroll
        for (float& score : fragment) score = normaliser.log_probability(score);
      } else {
#pragma unroll
        for (float& score : fragment) score = normaliser.probability(score);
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
        float fragment[kCount];
        read(step * kWarpSize * kCount, fragment);
        finish_fragment(fragment, log);
        if (step * kWarpSize < split.vectors - lane_index()) {
          store_vector(target + step * kWarpSize * kCount, fragment);
        }
      }
    };
    const T* source = staged_x(segment);
    if (!is_aligned<kCount>(source_ + split.head)) {
      write_vectors(ShiftedReader<kCount, T>(source + own), problem_->logs());
    } else if (kPlain && !problem_->logs()) {
      write_vectors(AlignedReader<kCount, T>{source + own}, false);
    } else {
      write_vectors(AlignedReader<kCount, T>{source + own}, kPlain || problem_->logs());
    }

    if (split.vectors * kCount == length) return;
    if (const int edge = split.edge(lane_index()); edge < length) {
      float fragment[] = {widen(source[edge])};
      finish_fragment(fragment, problem_->logs());
      store_aligned<1>(out + edge, fragment);
    }
  }

  const T* source_;
  Scorer<float> scorer_;
  const Keep* mask_ = nullptr;
};

}  // namespace softfuse::cuda
