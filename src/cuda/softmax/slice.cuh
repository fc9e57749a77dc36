// A block's share of a long row, held in shared memory as segments. Each warp fetches, reduces and
// writes its own segments, so the only barrier in a kernel is where their states meet. The kernels
// built on this differ in nothing but how far those states travel.
#pragma once

#include "cuda/common/online_softmax.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/tiles.cuh"

namespace softfuse::cuda {

// A `Form` has fetch(segment), staged_x(segment), state_of(segment), await() and normalise(state).
template <class Form>
class Slice {
 public:
  // The slice that is `ordinal`th, counting through one row after another.
  __device__ static Form at(const RowProblem& problem, const SlicePlan& plan, int64_t ordinal,
                            int stage = 0) {
    const int64_t row = ordinal / plan.slices;
    return Form(problem, plan, row, static_cast<int>(ordinal - row * plan.slices), stage);
  }

  [[nodiscard]] __device__ int64_t row() const { return row_; }
  [[nodiscard]] __device__ int segments() const { return ceil_div(length_, kSegment); }
  // A segment's place in the whole row, if segments are the row's chunks.
  [[nodiscard]] __device__ int chunk_of(int segment) const {
    return index_ * plan_->segments + segment;
  }

  // Shared memory for the states of this slice's segments, and for the row's chunks.
  [[nodiscard]] __device__ State<float>* segment_states() const {
    return reinterpret_cast<State<float>*>(room(plan_->segments));
  }
  [[nodiscard]] __device__ State<float>* chunks() const {
    return reinterpret_cast<State<float>*>(
        dynamic_shared_memory() + plan_->stages * stage_bytes(plan_->segments, room_bytes_));
  }

  // Starts to copy this warp's segments, as a group each.
  __device__ void fetch_all() const {
    for_each_segment([&](int segment) {
      form().fetch(segment);
      commit_staged();
    });
  }

  // One warp starts to bring the slice of x into L2.
  __device__ void prefetch() const {
    constexpr int kLineBytes = kLineVectors * kVectorBytes;
    const Matrix& x = problem_->x;
    const std::byte* first = x.data + (x.offset(problem_->rows, row_) + start()) * plan_->x_bytes;
    for (int at = lane_index() * kLineBytes; at < length_ * plan_->x_bytes;
         at += kWarpSize * kLineBytes)
      prefetch_to_l2(first + at);
  }

  // Calls `publish(segment, state)` in every lane, for each of this warp's segments as it arrives.
  template <class Publish>
  __device__ __forceinline__ void reduce(const Publish& publish, int left_out = -1) const {
    int pending = 0;
    for_each_segment([&](int) { ++pending; });
    for_each_segment([&](int segment) {
      await_staged(--pending);
      __syncwarp();
      if (left_out >= 0 && left_out / kSegment == segment) hide(segment, left_out % kSegment);
      publish(segment, form().state_of(segment));
    });
  }

  // Leaves the states in segment_states().
  __device__ __forceinline__ void reduce_segments(int left_out = -1) const {
    reduce(
        [&](int segment, State<float> state) {
          if (lane_index() == 0) segment_states()[segment] = state;
        },
        left_out);
  }

  // The entry that the problem leaves out, counted from this slice's start; or -1.
  [[nodiscard]] __device__ int left_out() const {
    return problem_->left_out_among(row_, start(), length_);
  }

  // One warp, after a barrier, calls `publish(chunk, state)` once for each of this slice's chunks.
  template <class Publish>
  __device__ __forceinline__ void publish_chunks(const Publish& publish) const {
    if (plan_->chunk_is_slice) {
      const State<float> state = merge_in_warp(segment_states(), segments());
      if (lane_index() == 0) publish(index_, state);
      return;
    }
    for (int segment = lane_index(); segment < segments(); segment += kWarpSize) {
      publish(chunk_of(segment), segment_states()[segment]);
    }
  }

 private:
  friend Form;

  __device__ Slice(const RowProblem& problem, const SlicePlan& plan, int64_t row, int index,
                   int stage, int room_bytes)
      : problem_(&problem),
        plan_(&plan),
        warp_(warp_index()),
        warps_(plan.warps),
        row_(row),
        index_(index),
        length_(
            static_cast<int>(min(problem.length() - start(), int64_t{plan.segments} * kSegment))),
        room_bytes_(room_bytes),
        rooms_(dynamic_shared_memory() + stage * stage_bytes(plan.segments, room_bytes)) {}

  [[nodiscard]] __device__ const Form& form() const { return static_cast<const Form&>(*this); }
  [[nodiscard]] __device__ int64_t start() const {
    return int64_t{index_} * plan_->segments * kSegment;
  }
  [[nodiscard]] __device__ int length_of(int segment) const {
    return min(length_ - segment * kSegment, kSegment);
  }
  [[nodiscard]] __device__ std::byte* room(int segment) const {
    return rooms_ + segment * room_bytes_;
  }

  __device__ void hide(int segment, int entry) const {
    visit_narrow_dtype(problem_->x.dtype, [&]<class T>(T /*element*/) {
      T* staged = reinterpret_cast<T*>(form().staged_x(segment));
      if (lane_index() == 0) staged[entry] = narrow<T>(-kInfinity<float>);
    });
    __syncwarp();
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_segment(const Visit& visit) const {
#pragma unroll 1
    for (int segment = warp_; segment * kSegment < length_; segment += warps_) visit(segment);
  }

  const RowProblem* problem_;
  const SlicePlan* plan_;
  int warp_;
  int warps_;
  int64_t row_;
  int index_;
  int length_;
  int room_bytes_;
  std::byte* rooms_;
};

}  // namespace softfuse::cuda
