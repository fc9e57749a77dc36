// A divergence of long rows of aligned vectors, without masks. It takes the general kernel's
// fragments in the same order, and so gives the same bits, but loads them ahead of their turn.
#include <algorithm>

#include "core/loss/divergence.h"
#include "core/product.h"
#include "cuda/common/fragment.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/loss/kernels.h"

namespace softfuse::cuda {
namespace {

constexpr int kPitch = kRowReductionThreads * kFragmentSize;

template <class T>
struct Vectors {
  Packed<T, kFragmentSize> student;
  Packed<T, kFragmentSize> teacher;
};

// A fragment of both models that has been loaded. It stores all of its slots.
template <class T>
class LoadedFragment : public FragmentSlots<LoadedFragment<T>, kFragmentSize> {
 public:
  static constexpr bool kOnlyX = true;

  __device__ LoadedFragment(const Matrix& student, const Vectors<T>& vectors, int64_t first,
                            int count)
      : LoadedFragment::FragmentSlots(first, LoadedFragment::slots_between(0, count)),
        student_(&student),
        vectors_(vectors) {}

  __device__ __forceinline__ void load(const Matrix& array, int64_t /*row_offset*/,
                                       float* values) const {
    (&array == student_ ? vectors_.student : vectors_.teacher).unpack(values);
  }
  __device__ __forceinline__ void store(const Matrix& array, int64_t row_offset,
                                        const float* values) const {
    T* row = in_global_memory(reinterpret_cast<T*>(array.data)) + row_offset;
    store_packed(row + this->entry(0), Packed<T, kFragmentSize>::pack(values));
  }

 private:
  const Matrix* student_;
  Vectors<T> vectors_;
};

template <class T, Pass kPass>
__global__ __launch_bounds__(kRowReductionThreads, 3) void divergence_kernel(
    int64_t first_block, const __grid_constant__ DivergenceProblem problem) {
  int64_t place = first_block + blockIdx.x;
  const int64_t chunk = take_digit(place, problem.chunks.per_row);
  await_previous_kernel();
  if (place >= problem.targets.order.live.among(problem.rows.count)) return;
  const auto row = problem.reduce_row<float>(place);
  const auto with = kPass == Pass::kApply ? problem.from_saved<float>(place)
                                          : DivergenceProblem::Coefficients<float>{};
  const Span span = problem.chunks.span_of(chunk, problem.length());
  const bool counts = row.visible.size() > 0;
  const auto length = static_cast<int>(kPass == Pass::kApply || counts ? span.size() : 0);

  const auto start_of = [&](const Matrix& array, int64_t row_offset) {
    return in_global_memory(reinterpret_cast<const T*>(array.data)) + row_offset + span.first;
  };
  const T* student = start_of(problem.x, row.x_offset);
  const T* teacher = start_of(problem.teacher.x, row.teacher.x_offset);
  const auto fetch = [&](int at) -> Vectors<T> {
    using Vector = Packed<T, kFragmentSize>;
    if (at >= length || !counts) return {};
    return {*reinterpret_cast<const Vector*>(student + at),
            *reinterpret_cast<const Vector*>(teacher + at)};
  };

  constexpr int kAhead = sizeof(T) == 2 ? 2 : 1;
  const int first = static_cast<int>(threadIdx.x) * kFragmentSize;
  Vectors<T> ahead[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) ahead[i] = fetch(first + i * kPitch);
  Totals<float, DivergenceSums> totals;
#pragma unroll 1
  for (int at = first; at < length; at += kPitch) {
    const LoadedFragment<T> fragment(problem.x, ahead[0], span.first + at, length - at);
    ahead[0] = ahead[kAhead - 1];
    ahead[kAhead - 1] = fetch(at + kAhead * kPitch);
    if constexpr (kPass == Pass::kApply) {
      problem.apply(row, with, fragment);
    } else {
      totals.merge(problem.measure(row, fragment));
    }
  }
  if constexpr (kPass == Pass::kMeasure) {
#pragma unroll
    for (float& sum : totals.sums) {
      sum = ColumnScope<float>(1).sum(sum);
      __syncthreads();
    }
    if (threadIdx.x == 0) problem.chunks.at(place, chunk) = totals.as<double>();
  }
}

bool has_vectors(const ScoreSource& source, const Matrix& array, DType dtype) {
  const auto is_whole = [](int64_t count) { return count % kFragmentSize == 0; };
  return array.dtype == dtype && source.is_contiguous(array) &&
         reinterpret_cast<std::uintptr_t>(array.data) % kVectorBytes == 0 &&
         std::all_of(array.strides.step, array.strides.step + source.rows.rank, is_whole);
}

}  // namespace

bool try_launch_divergence(const Queue& queue, const DivergenceProblem& problem,
                           const RowReductionPlan& plan, Pass pass) {
  const DType dtype = problem.x.dtype;
  // What a fused product leaves has padded rows.
  const bool is_padded = problem.maxima != nullptr && problem.teacher.maxima != nullptr;
  if (problem.wide || problem.masking.given || plan.parts != kRowReductionThreads ||
      !(is_padded || problem.length() % kFragmentSize == 0) ||
      !has_vectors(problem, problem.x, dtype) ||
      !has_vectors(problem.teacher, problem.teacher.x, dtype) ||
      (pass == Pass::kApply && !has_vectors(problem, problem.x_gradient, dtype))) {
    return false;
  }
  const auto kernel = visit_narrow_dtype(dtype, [&]<class T>(T /*element*/) {
    return pass == Pass::kApply ? divergence_kernel<T, Pass::kApply>
                                : divergence_kernel<T, Pass::kMeasure>;
  });
  const Grid grid{.blocks = problem.rows.count * problem.chunks.per_row,
                  .threads = kRowReductionThreads,
                  .dependent = true};
  launch(kernel, queue, grid, problem);
  return true;
}

}  // namespace softfuse::cuda
