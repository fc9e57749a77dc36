// The second pass over rows of several chunks, in place. A block takes a stretch of one row, and
// merges the row's states while its first results arrive.
#include "cuda/common/fragment.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/linear/kernels.h"

namespace softfuse::cuda {
namespace {

constexpr int kMostThreads = 256;
constexpr int kBatch = 4;  // Vectors that a thread has at once.
constexpr int kLineBytes = 128;

// A thread's share of a row's states. The first ones are on their way once it is made.
template <class Real>
class OwnStates {
 public:
  __device__ __forceinline__ OwnStates(const LinearProblem& problem, int64_t row)
      : all_(problem.states_of<Real>(row)), count_(problem.logits.chunks) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      held_[i] = place_of(i) < count_ ? all_[place_of(i)] : State<Real>::empty();
  }

  [[nodiscard]] __device__ const State<Real>* all() const { return all_; }

  // The whole block calls it.
  [[nodiscard]] __device__ __forceinline__ State<Real> of_row() const {
    State<Real> own = merge<Real>(ThreadScope{}, kHeld, [&](int i) { return held_[i]; });
    if (count_ > int64_t{kHeld} * blockDim.x) {
      const auto more = static_cast<int>(ceil_div(count_ - place_of(kHeld), blockDim.x));
      own = merge(
          own, merge<Real>(ThreadScope{}, more, [&](int i) { return all_[place_of(kHeld + i)]; }));
    }
    return merge<Real>(ColumnScope<Real>(1), 1, [&](int /*only*/) { return own; });
  }

 private:
  static constexpr int kHeld = 2;

  __device__ static int64_t place_of(int i) { return int64_t{i} * blockDim.x + threadIdx.x; }

  const State<Real>* all_;
  int64_t count_;
  State<Real> held_[kHeld];
};

// Of a row's entries from `first` on. The whole block makes it.
template <class Real>
class Corrections {
 public:
  __device__ __forceinline__ Corrections(const LinearProblem& problem,
                                         const OwnStates<Real>& states, int64_t first)
      : problem_(problem) {
    chunk_bits_ = __ffs(problem.logits.tiling.columns) - 1;
    whole_ = problem.normaliser(states.of_row());
    states_ = states.all() + (first >> chunk_bits_);
  }

  [[nodiscard]] __device__ Real of(int entry) const {
    return problem_.correction(states_[entry >> chunk_bits_].max, whole_);
  }

  // Neighbours, which may reach into a second chunk.
  template <int kCount>
  __device__ __forceinline__ void apply(int first, Real* values) const {
    const int earlier = (((first >> chunk_bits_) + 1) << chunk_bits_) - first;
    const Real of_first = of(first);
    const Real of_last = of(first + kCount - 1);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Real correction = i < earlier ? of_first : of_last;
      values[i] = problem_.logs() ? values[i] + correction : values[i] * correction;
    }
  }

 private:
  const LinearProblem& problem_;
  int chunk_bits_;
  Normaliser<Real> whole_;
  const State<Real>* states_;
};

// Whole chunks of a row.
struct Stretch {
  int64_t row;
  int64_t first;
  int count;

  __device__ Stretch(const LinearProblem& problem, int64_t block, int length, int64_t per_row) {
    first = take_digit(block, per_row) * length;
    row = block;
    count = static_cast<int>(min(problem.length() - first, int64_t{length}));
  }
};

// For float32 arithmetic on adjacent results.
template <class T>
__global__ __launch_bounds__(kMostThreads) void vector_kernel(
    int64_t first_block, const __grid_constant__ LinearProblem problem, int length,
    int64_t per_row) {
  using Vector = Packed<T, kVector<T>>;
  const Stretch stretch(problem, first_block + blockIdx.x, length, per_row);
  T* start = in_global_memory(problem.out.at<T>(problem.rows, stretch.row)) + stretch.first;
  const AlignedSplit<T, kLineBytes> split(start, stretch.count);
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  Vector batch[kBatch];
  const auto for_each_vector = [&](int first, const auto& visit) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const int at = first + i * threads; at < split.vectors)
        visit(batch[i], split.head + at * kVector<T>);
    }
  };
  const auto load = [&](Vector& vector, int at) {
    vector = *reinterpret_cast<Vector*>(start + at);
  };
  await_previous_kernel();
  let_next_kernel_start();

  const OwnStates<float> states(problem, stretch.row);
  for_each_vector(thread, load);
  int edge = split.edge(thread);
  T at_edge = edge < stretch.count ? start[edge] : T{};
  const Corrections<float> corrections(problem, states, stretch.first);
#pragma unroll 1
  for (int first = thread; first < split.vectors; first += kBatch * threads) {
    for_each_vector(first, [&](const Vector& vector, int at) {
      float values[kVector<T>];
      vector.unpack(values);
      corrections.apply<kVector<T>>(at, values);
      store_vector(start + at, values);
    });
    for_each_vector(first + kBatch * threads, load);
  }
#pragma unroll 1
  for (int next = thread + threads; edge < stretch.count; next += threads) {
    start[edge] = narrow<T>(problem.corrected(widen(at_edge), corrections.of(edge)));
    edge = split.edge(next);
    if (edge < stretch.count) at_edge = start[edge];
  }
}

template <class Real>
__global__ __launch_bounds__(kMostThreads) void element_kernel(
    int64_t first_block, const __grid_constant__ LinearProblem problem, int length,
    int64_t per_row) {
  const Stretch stretch(problem, first_block + blockIdx.x, length, per_row);
  await_previous_kernel();
  const Corrections<Real> corrections(problem, OwnStates<Real>(problem, stretch.row),
                                      stretch.first);
  visit_dtype<Real>(problem.out.dtype, [&]<class T>(T /*element*/) {
    T* row = problem.out.at<T>(problem.rows, stretch.row);
    for (int at = threadIdx.x; at < stretch.count; at += blockDim.x) {
      T& result = row[(stretch.first + at) * problem.out.entries.step[0]];
      result = narrow<T>(problem.corrected<Real>(widen(result), corrections.of(at)));
    }
  });
}

auto kernel_for(const LinearProblem& problem) {
  if (problem.wide) return element_kernel<double>;
  if (problem.out.entries.step[0] != 1) return element_kernel<float>;
  return visit_narrow_dtype(problem.out.dtype,
                            []<class T>(T /*element*/) { return vector_kernel<T>; });
}

}  // namespace

void launch_correction(const Queue& queue, const LinearProblem& problem) {
  constexpr int kEntriesPerState = 8;  // At least, so that merging stays the smaller part.
  const int per_thread = kBatch * kVectorBytes / size_of(problem.out.dtype);
  const int64_t longest = std::max(at_most(kEntriesPerState * problem.logits.chunks, kLongestChunk),
                                   kMostThreads * per_thread);
  const int length =
      round_up(static_cast<int>(ceil_div(problem.length(), ceil_div(problem.length(), longest))),
               problem.logits.tiling.columns);
  const int threads = round_up(at_most(ceil_div(length, per_thread), kMostThreads), kWarpSize);
  const int64_t per_row = ceil_div(problem.length(), length);
  launch(kernel_for(problem), queue,
         {.blocks = problem.rows.count * per_row, .threads = threads, .dependent = true}, problem,
         length, per_row);
}

}  // namespace softfuse::cuda
