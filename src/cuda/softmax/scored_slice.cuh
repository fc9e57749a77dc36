// A slice with any options, and any types but float64. A segment and its mask are
// staged side by side. Reducing it leaves its exponentials there in float, or for log_softmax its
// scores, so the options are applied once and the second pass is one multiplication.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/softmax/slice.cuh"

namespace softfuse::cuda {

// The options are branches, and a kernel that jumps over most of its code waits for instructions.
// So the usual calls get copies in which what the plan has checked is constant. nvcc does not carry
// a __builtin_assume about a kernel's arguments that far.
struct AnyCall {
  static constexpr int kRegisters = 96;
  static constexpr bool kIsUsual = false;
  static constexpr bool kMayMask = true;

  __device__ static RowEpilogue epilogue(const RowProblem& problem) { return problem.epilogue; }
  __device__ static DType type_of(const Matrix& array) { return array.dtype; }
  __device__ static DType type_of_mask(const Matrix& mask) { return mask.dtype; }
  __device__ static int x_bytes(const SlicePlan& plan) { return plan.x_bytes; }
  __device__ static int mask_bytes(const SlicePlan& plan) { return plan.mask_bytes; }
  __device__ static int room_bytes(const SlicePlan& plan) { return plan.room_bytes; }
};

// See Plan::usual. `Mask` is void, Keep or T.
template <class T, class Mask>
struct UsualCall {
  static constexpr int kRegisters = 72;
  static constexpr bool kIsUsual = true;
  static constexpr bool kMayMask = !std::is_void_v<Mask>;
  static constexpr bool kHides = std::is_same_v<Mask, Keep>;

  __device__ static RowEpilogue epilogue(const RowProblem& /*problem*/) {
    return RowEpilogue::kSoftmax;
  }
  __device__ static DType type_of(const Matrix& /*array*/) { return dtype_of<T>(); }
  __device__ static DType type_of_mask(const Matrix& /*mask*/) {
    return kHides ? DType::kBool : dtype_of<T>();
  }
  __device__ static int x_bytes(const SlicePlan& /*plan*/) { return sizeof(T); }
  __device__ static int mask_bytes(const SlicePlan& /*plan*/) {
    if (!kMayMask) return 0;
    return kHides ? 1 : sizeof(T);
  }
  __device__ static int room_bytes(const SlicePlan& /*plan*/) { return 2 * slot_bytes(sizeof(T)); }
};

// A lane's entries of a segment that has been staged, with its mask. They count from its start.
template <class Call>
class StagedFragment : public FragmentSlots<StagedFragment<Call>, kLaneSlots, kFragmentSize> {
 public:
  static constexpr bool kOnlyX = !Call::kMayMask;
  static constexpr int kPitch = kFragmentSize * kWarpSize;

  __device__ StagedFragment(const std::byte* mask, int begin, int end)
      : StagedFragment::FragmentSlots(
            own(), StagedFragment::slots_between(begin - own(), end - own(), kPitch), kPitch),
        mask_(mask) {}

  // From any address.
  __device__ __forceinline__ static void read(const std::byte* staged, DType dtype, float* values) {
    visit_loadable<float>(dtype, [&]<class T>(T /*element*/) {
      const auto read_all = [&](const auto& read) {
#pragma unroll
        for (int slot = 0; slot < kLaneSlots; slot += kFragmentSize)
          read(slot * kWarpSize, values + slot);
      };
      const T* first = reinterpret_cast<const T*>(staged) + own();
      if (__cvta_generic_to_shared(staged) % alignof(Packed<T, kFragmentSize>) == 0) {
        read_all(AlignedReader<kFragmentSize, T>{first});
      } else {
        read_all(ShiftedReader<kFragmentSize, T>(first));
      }
    });
  }

  __device__ __forceinline__ void load(const Matrix& mask, int64_t /*row_offset*/,
                                       float* values) const {
    read(mask_, Call::type_of_mask(mask), values);
  }

 private:
  __device__ static int own() { return lane_index() * kFragmentSize; }

  const std::byte* mask_;
};

template <class Call>
class ScoredSlice : public Slice<ScoredSlice<Call>> {
 public:
  static constexpr int kRegisters = Call::kRegisters;

  __device__ ScoredSlice(const RowProblem& problem, const SlicePlan& plan, int64_t row, int index,
                         int stage = 0)
      : Base(problem, plan, row, index, stage, Call::room_bytes(plan)),
        source_(problem.row<float>(row)),
        x_(first_of(problem.x, source_.x_offset, Call::x_bytes(plan))),
        mask_(first_of(problem.masking.mask, source_.mask_offset, Call::mask_bytes(plan))),
        end_(length_) {
    if (Call::kIsUsual) source_.scorer.softcap = 0;
    if (!problem.masking.narrows()) return;
    begin_ = static_cast<int>(clamped(source_.visible.first - start(), 0, length_));
    end_ = static_cast<int>(clamped(source_.visible.last - start(), 0, length_));
  }

  // For a kernel that has the row's state from elsewhere.
  __device__ __forceinline__ void await() const {
    this->reduce([](int /*segment*/, State<float> /*state*/) {});
  }

  __device__ __forceinline__ void normalise(State<float> state) const {
    const auto whole = Normaliser<float>::of(settled(state, problem_->masking.given), logs());
    const auto scale = static_cast<float>(problem_->dropout.scale);
    const int64_t first = problem_->out.offset(problem_->rows, row_) + start();
    __syncwarp();
    for_each_segment([&](int segment) {
      Normaliser<float> own = whole;
      if (!logs()) own.factor = whole.probability(this->segment_states()[segment].max) * scale;
      visit_narrow_dtype(Call::type_of(problem_->out), [&]<class Out>(Out /*element*/) {
        auto* out = in_global_memory(reinterpret_cast<Out*>(problem_->out.data));
        write(segment, out + first + segment * kSegment, own);
      });
    });
  }

 private:
  using Base = Slice<ScoredSlice>;
  friend Base;
  using Base::for_each_segment, Base::length_of, Base::room, Base::start;
  using Base::length_, Base::plan_, Base::problem_, Base::row_;
  using Scores = ThreadScores<float, kLaneSlots, kFragmentSize>;
  static constexpr int kFragments = kLaneSlots / kFragmentSize;
  static constexpr int kFragmentPitch = StagedFragment<Call>::kPitch;

  struct Visible {
    int begin;
    int end;
  };

  [[nodiscard]] __device__ bool logs() const { return !Call::kIsUsual && problem_->logs(); }
  [[nodiscard]] __device__ Visible visible_of(int segment) const {
    return {.begin = max(begin_ - segment * kSegment, 0),
            .end = min(end_ - segment * kSegment, kSegment)};
  }
  [[nodiscard]] __device__ const std::byte* first_of(const Matrix& array, int64_t row_offset,
                                                     int bytes) const {
    return array.data + (row_offset + start() * array.entries.step[0]) * bytes;
  }
  [[nodiscard]] __device__ std::byte* staged_x(int segment) const {
    return staged_at(room(segment), x_);
  }
  [[nodiscard]] __device__ std::byte* mask_room(int segment) const {
    return room(segment) + slot_bytes(Call::x_bytes(*plan_));
  }

  __device__ void fetch(int segment) const {
    const Visible visible = visible_of(segment);
    if (visible.begin >= visible.end) return;
    const auto stage = [&](std::byte* target, const std::byte* slice, int bytes,
                           const std::byte* end) {
      const std::byte* first = slice + segment * kSegment * bytes;
      if (phase_of(slice) == 0 && visible.end - visible.begin == kSegment) {
        stage_in_whole(target, first, kSegment * bytes);
        return;
      }
      const int skipped = visible.begin * bytes;
      stage_in<2>(target + ((phase_of(slice) + skipped) & -kVectorBytes), first + skipped,
                  visible.end * bytes - skipped, end, 0, 1);
    };
    stage(room(segment), x_, Call::x_bytes(*plan_), problem_->x.end);

    const Matrix& mask = problem_->masking.mask;
    if (Call::mask_bytes(*plan_) == 0) return;
    if (Call::kIsUsual || mask.entries.step[0] == 1) {
      stage(mask_room(segment), mask_, Call::mask_bytes(*plan_), mask.end);
      return;
    }
    visit_loadable<float>(mask.dtype, [&]<class T>(T /*element*/) {
      const auto* slice = in_global_memory(reinterpret_cast<const T*>(mask_));
      T* staged = staged_at(mask_room(segment), slice);
#pragma unroll 2
      for (int i = visible.begin + lane_index(); i < visible.end; i += kWarpSize) {
        staged[i] = slice[(segment * kSegment + i) * mask.entries.step[0]];
      }
    });
  }

  __device__ __forceinline__ Scores scores_of(int segment, Visible visible) const {
    Scores scores;
    StagedFragment<Call>::read(staged_x(segment), Call::type_of(problem_->x), scores.values);
    const StagedFragment<Call> fragment(staged_at(mask_room(segment), mask_), visible.begin,
                                        visible.end);
    // What was never staged would look extreme, and slow the mask down.
    if (Call::mask_bytes(*plan_) != 0) fragment.hide(scores.values, 0.0F);
    problem_->score(source_, fragment, scores.values);
    return scores;
  }

  __device__ __forceinline__ State<float> state_of(int segment) const {
    const Visible visible = visible_of(segment);
    const bool exponentiates = Call::epilogue(*problem_) == RowEpilogue::kSoftmax;
    auto state = State<float>::empty();
    Scores values;
    if (visible.begin >= visible.end) {
#pragma unroll
      for (float& value : values.values) value = exponentiates ? 0 : -kInfinity<float>;
    } else {
      values = scores_of(segment, visible);
      state = exponentiates ? values.reduce<true>(LaneScope()) : values.reduce(LaneScope());
      if (problem_->dropout.active) drop(segment, values);
    }
    if (!Call::kIsUsual && problem_->reduces()) return state;

    __syncwarp();
    if (lane_index() == 0) this->segment_states()[segment] = state;
#pragma unroll
    for (int slot = 0; slot < kLaneSlots; slot += 4) {
      const int unit = 2 * lane_index() + slot % kFragmentSize / 4;
      store_aligned<4>(kept(segment, unit) + slot / kFragmentSize * kFragmentPitch,
                       values.values + slot);
    }
    return state;
  }

  __device__ __forceinline__ void drop(int segment, Scores& weights) const {
    const RowDropout dropout = problem_->dropout_of(row_);
    const int64_t own = start() + segment * kSegment + lane_index() * kFragmentSize;
    if (dropout.start % kDrawsPerBlock == 0) {
      // Without a branch between them, the draws overlap.
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const Draws draws = dropout.block_at(own + i * kFragmentPitch);
#pragma unroll
        for (int slot = 0; slot < kFragmentSize; ++slot) {
          if (draws.is_below(slot, dropout.threshold)) weights.values[i * kFragmentSize + slot] = 0;
        }
      }
      return;
    }
    unsigned dropped = 0;
#pragma unroll 1
    for (int i = 0; i < kFragments; ++i) {
      dropout.for_each(own + i * kFragmentPitch, kFragmentSize, [&](int slot, bool drops) {
        dropped |= (drops ? 1U : 0U) << (i * kFragmentSize + slot);
      });
    }
#pragma unroll
    for (int slot = 0; slot < kLaneSlots; ++slot) {
      if ((dropped >> slot & 1U) != 0) weights.values[slot] = 0;
    }
  }

  // Four kept values. Lanes take every second such unit, so in every second line of shared memory
  // neighbours swap places, and the lanes meet different banks.
  [[nodiscard]] __device__ float* kept(int segment, int unit) const {
    return reinterpret_cast<float*>(room(segment)) + 4 * (unit ^ (unit >> 3 & 1));
  }

  // By up to three places, without moving the values from registers to memory.
  template <int kCount>
  __device__ __forceinline__ static void shift_down(float* fragment, int skip) {
#pragma unroll
    for (int i = 0; i <= kCount; ++i) fragment[i] = skip >= 2 ? fragment[i + 2] : fragment[i];
#pragma unroll
    for (int i = 0; i < kCount; ++i) fragment[i] = skip % 2 != 0 ? fragment[i + 1] : fragment[i];
  }

  // Lanes take entries by their address in `out`, so that every store is a whole vector.
  template <class Out>
  __device__ __forceinline__ void write(int segment, Out* out, Normaliser<float> normaliser) const {
    constexpr int kCount = kVector<Out>;
    constexpr int kUnits = kCount / 4;
    const int length = length_of(segment);
    const auto write_vectors = [&](int head, int vectors, int skip, bool log) {
      const int own = head + lane_index() * kCount;
      const float* units[kUnits + 1];
#pragma unroll
      for (int i = 0; i <= kUnits; ++i) units[i] = kept(segment, (own >> 2) + i);
#pragma unroll
      for (int step = 0; step < kLaneSlots / kCount; ++step) {
        if (step * kWarpSize >= vectors) break;
        const int at = step * kWarpSize * kCount;
        float fragment[kCount + 4];
#pragma unroll
        for (int i = 0; i < kUnits; ++i) load_aligned<4>(units[i] + at, fragment + 4 * i);
        if (skip != 0) {
          load_aligned<4>(units[kUnits] + at, fragment + kCount);
          shift_down<kCount>(fragment, skip);
        }
        if (log) {
#pragma unroll
          for (int i = 0; i < kCount; ++i) fragment[i] = normaliser.log_probability(fragment[i]);
        } else {
#pragma unroll
          for (int i = 0; i < kCount; ++i) fragment[i] *= normaliser.factor;
        }
        if (step * kWarpSize < vectors - lane_index()) store_vector(out + own + at, fragment);
      }
    };
    // The usual case, with every test folded away.
    if (!logs() && length == kSegment && phase_of(out) == 0) {
      write_vectors(0, kSegment / kCount, 0, false);
      return;
    }

    const AlignedSplit split(out, length);
    write_vectors(split.head, split.vectors, split.head % 4, logs());
    if (split.vectors * kCount == length) return;
    if (const int edge = split.edge(lane_index()); edge < length) {
      const float value = kept(segment, edge / 4)[edge % 4];
      out[edge] =
          narrow<Out>(logs() ? normaliser.log_probability(value) : value * normaliser.factor);
    }
  }

  SourceRow<float> source_;
  const std::byte* x_;
  const std::byte* mask_;
  int begin_ = 0;  // What is visible of the slice.
  int end_;
};

}  // namespace softfuse::cuda
