// The same segment of a student's row and of a teacher's, shared by some lanes.
#pragma once

#include "core/loss/divergence.h"
#include "cuda/softmax/segment.cuh"

namespace softfuse::cuda {

inline constexpr int kPairVectors = 2 * kLaneVectors * kWarpSize;  // Of a warp.

// A fragment of both models, without masks. The slots that it does not hold load as -inf.
template <class T>
class FragmentPair : public FragmentSlots<FragmentPair<T>, kVector<T>> {
 public:
  static constexpr bool kOnlyX = true;

  __device__ FragmentPair(const Matrix& student, const VectorFragment<T, T>& of_student,
                          const Vector<T>* of_teacher)
      : FragmentPair::FragmentSlots(of_student.entry(0), of_student.held()),
        student_(&student),
        of_student_(of_student),
        of_teacher_(of_teacher) {}

  [[nodiscard]] __device__ FragmentPair within(Span /*all*/) const { return *this; }
  __device__ static void hide(float* /*values*/) {}

  __device__ __forceinline__ void load(const Matrix& array, int64_t row_offset,
                                       float* values) const {
    &array == student_ ? of_student_.load(array, row_offset, values) : of_teacher_->unpack(values);
  }
  __device__ __forceinline__ void store(const Matrix& array, int64_t row_offset,
                                        const float* values) const {
    of_student_.store(array, row_offset, values);
  }

 private:
  const Matrix* student_;
  VectorFragment<T, T> of_student_;
  const Vector<T>* of_teacher_;
};

// A thread's part of a segment. It lies in shared memory of the thread's own, since the arithmetic
// needs the registers.
template <class T>
class SegmentPair {
 public:
  // Waits for its vectors, which are aligned in `target_row`. `room` is the warp's. A row that does
  // not count is left unread.
  __device__ __forceinline__ SegmentPair(const DivergenceProblem& problem, const VectorPlan& plan,
                                         const DivergenceProblem::Row<float>& row, T* target_row,
                                         int64_t index, uint4* room)
      : problem_(&problem),
        lanes_(plan.lanes),
        segment_(problem, target_row, plan, index, {}),
        student_(reinterpret_cast<Vector<T>*>(room) + lane_index()) {
    if (row.visible.size() == 0) return;
    segment_.stage(problem.x, row.x_offset, student_, kWarpSize);
    segment_.stage(problem.teacher.x, row.teacher.x_offset, student_ + kToTeacher, kWarpSize);
    commit_staged();
    unsigned strangers = 0;  // Slots that share a vector with the segment.
#pragma unroll
    for (int step = 0; step < kLaneVectors; ++step) {
      const unsigned held = segment_.fragment(step).held();
      if (held != 0) strangers |= (held ^ kAllSlots) << step * kVector<T>;
    }
    await_staged();
#pragma unroll 1
    for (; strangers != 0; strangers &= strangers - 1) {
      const unsigned slot = __ffs(static_cast<int>(strangers)) - 1;
      T* own = reinterpret_cast<T*>(student_ + slot / kVector<T> * kWarpSize) + slot % kVector<T>;
      own[0] = own[kToTeacher * kVector<T>] = narrow<T>(-kInfinity<float>);
    }
    asm volatile("" ::: "memory");  // Vectors alias those elements.
  }

  // For those that have entries.
  template <class Visit>
  __device__ __forceinline__ void for_each_fragment(const Visit& visit) const {
#pragma unroll 1
    for (int step = 0; step < kLaneVectors; ++step) {
      const Vector<T>* own = student_ + step * kWarpSize;
      const FragmentPair<T> fragment(problem_->x, segment_.fragment(step, own), own + kToTeacher);
      if (fragment.is_empty()) continue;
      visit(fragment);
    }
  }

  [[nodiscard]] __device__ float total(float (&sums)[kVector<T>]) const {
    return segment_.total(sums);
  }

  // Merges the segment into each model's state. The scores are made twice, to save their registers.
  __device__ __forceinline__ void add_to(State<float> (&states)[2],
                                         const DivergenceProblem::Row<float>& row) const {
    const auto for_each_scores = [&](const auto& visit) {
      for_each_fragment([&](const FragmentPair<T>& fragment) {
        float scores[kVector<T>];
        problem_->read(row, fragment, scores);
        visit(0, scores);
        problem_->teacher.read(row.teacher, fragment, scores);
        visit(1, scores);
      });
    };
    float maxima[] = {states[0].max, states[1].max};
    for_each_scores([&](int model, const float* scores) {
      maxima[model] = max_or_nan(maxima[model], FragmentPair<T>::max(scores));
    });
    for (float& max : maxima) max = LaneScope(lanes_).max(max);
    float sums[2][kVector<T>] = {};
    for_each_scores([&](int model, const float* scores) {
#pragma unroll
      for (int i = 0; i < kVector<T>; ++i)
        sums[model][i] += exp_below(scores[i], shift_for(maxima[model]));
    });
#pragma unroll
    for (int model = 0; model < 2; ++model)
      states[model] = {maxima[model], rescaled(states[model], maxima[model]) + total(sums[model])};
  }

 private:
  static constexpr unsigned kAllSlots = ~(~0U << kVector<T>);
  static constexpr int kToTeacher = kPairVectors / 2;

  const DivergenceProblem* problem_;
  int lanes_;
  Segment<T> segment_;
  Vector<T>* student_;
};

}  // namespace softfuse::cuda
