// The linear operations for any type and strides. A block stages tiles of x and of the weight some
// steps ahead, and each warp multiplies 16 rows by all of the tile's classes.
#include "cuda/common/launch.cuh"
#include "cuda/common/results.cuh"
#include "cuda/linear/choice_epilogue.cuh"
#include "cuda/linear/softmax_epilogues.cuh"

namespace softfuse::cuda {
namespace {

template <class T>
constexpr int kWarps = TileShape{sizeof(T), true}.warps();
template <class T>
constexpr int kBlocks = TileShape{sizeof(T), true}.blocks();

// Up to kMost rows of x or of the weight. They lie in shared memory as they do in global.
template <class T, int kMost>
class Factor {
 public:
  __device__ Factor(MatrixView whole, Span rows, Span features) {
    if constexpr (!std::is_same_v<T, double>) whole.dtype = dtype_of<T>();
    source_ = whole.cut(rows, features);
  }

  [[nodiscard]] __device__ int padded_rows() const {
    return round_up(static_cast<int>(source_.rows), kWarpRows);
  }

  __device__ __forceinline__ void stage(std::byte* memory, int64_t step) const {
    constexpr int kThreads = kWarps<T> * kWarpSize;
    const int64_t first = step * kDepth<T>;
    const MatrixView part = source_.columns_from(
        first, static_cast<int>(min(source_.columns - first, int64_t{kDepth<T>})));
    if (source_.is_transposed()) {
      stage_tile<kThreads, kDepth<T>, false>(Transposed::in(memory), part.transposed(), kDepth<T>,
                                             padded_rows());
    } else {
      stage_tile<kThreads, kMost, false>(Upright::in(memory), part, padded_rows(), kDepth<T>);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Left<T> as_left(std::byte* memory, int first_row) const {
    return source_.is_transposed()
               ? Left<T>::template load<true>(Transposed::in(memory).from(0, first_row))
               : Left<T>::template load<false>(Upright::in(memory).from(first_row, 0));
  }

  // acc += left * the transpose of these rows.
  __device__ __forceinline__ void multiply(Accumulator<Arithmetic<T>, kMost>& acc,
                                           const Left<T>& left, std::byte* memory,
                                           bool tf32) const {
    if (source_.is_transposed()) {
      multiply_add<false, Range::kAny>(acc, left, Transposed::in(memory), padded_rows(), tf32);
    } else {
      multiply_add<true, Range::kAny>(acc, left, Upright::in(memory), padded_rows(), tf32);
    }
  }

  // A vector of one row's features.
  __device__ __forceinline__ void read(std::byte* memory, int row, int first, float* values) const {
    if (source_.is_transposed()) {
#pragma unroll
      for (int i = 0; i < kVector<T>; ++i) values[i] = *Transposed::in(memory).at(first + i, row);
    } else {
      load_aligned<kVector<T>>(Upright::in(memory).at(row, first), values);
    }
  }

 private:
  using Upright = SharedTile<T, kDepth<T>>;
  using Transposed = SharedTile<T, kMost>;

  MatrixView source_;
};

template <class T>
using XFactor = Factor<T, kWarps<T> * kWarpRows>;
template <class T>
using WeightFactor = Factor<T, kPanel<T>>;

// Calls `multiply(x, its memory, weight, its memory)` for each step. The stages are free
// afterwards.
template <class T, class Multiply>
__device__ __forceinline__ void for_each_step(const Logits& logits, const LinearPlan& plan,
                                              const Tile& tile, const Multiply& multiply) {
  const XFactor<T> x(logits.x, tile.rows, tile.features);
  const WeightFactor<T> weight(logits.weight, tile.classes, tile.features);
  const auto steps = ceil_div(tile.features.size(), kDepth<T>);
  const int lead = plan.stages - 1;
  // The first turns only load.
  int stage = 0;
#pragma unroll 1
  for (int64_t ahead = 0; ahead < steps + lead; ++ahead) {
    await_staged(lead - 1);
    __syncthreads();
    std::byte* memory = dynamic_shared_memory() + stage * plan.stage_bytes;
    if (ahead < steps) {
      x.stage(memory, ahead);
      weight.stage(memory + plan.x_bytes, ahead);
    }
    commit_staged();
    stage = stage == lead ? 0 : stage + 1;
    memory = dynamic_shared_memory() + stage * plan.stage_bytes;
    if (ahead >= lead) multiply(x, memory, weight, memory + plan.x_bytes);
  }
  __syncthreads();
}

// The error of three TF32 products evens out over many rows, but a few can miss float32's bound.
// They also leave most warps idle. So each thread takes a class, without the tensor cores.
__device__ __forceinline__ void multiply_few_rows(Accumulator<float, kPanel<float>>& acc,
                                                  const Logits& logits, const LinearPlan& plan,
                                                  const Tile& tile) {
  static_assert(kWarps<float> * kWarpSize == kPanel<float>);
  constexpr int kWidth = kVector<float>;
  const auto own = static_cast<int>(threadIdx.x);
  double totals[kFewRows] = {};
  for_each_step<float>(
      logits, plan, tile,
      [&](const auto& x, std::byte* x_memory, const auto& weight, std::byte* weight_memory) {
        if (own >= tile.width()) return;
        float weights[kDepth<float>];
#pragma unroll
        for (int at = 0; at < kDepth<float>; at += kWidth)
          weight.read(weight_memory, own, at, weights + at);
#pragma unroll
        for (int row = 0; row < kFewRows; ++row) {
          if (row >= tile.height()) break;
          float dots[kWidth] = {};
#pragma unroll
          for (int at = 0; at < kDepth<float>; at += kWidth) {
            float values[kWidth];
            x.read(x_memory, row, at, values);
#pragma unroll
            for (int i = 0; i < kWidth; ++i) dots[i] = fmaf(values[i], weights[at + i], dots[i]);
          }
          totals[row] += pairwise_sum<kWidth>(dots);
        }
      });

  // To where the first warp's tensor cores would have left them.
  const auto results = SharedTile<float, kPanel<float>>::in(dynamic_shared_memory());
#pragma unroll
  for (int row = 0; row < kFewRows; ++row) *results.at(row, own) = static_cast<float>(totals[row]);
  __syncthreads();
#pragma unroll
  for (int slot = 0; slot < kPanel<float> / kQuad; slot += 2)
    load_aligned<2>(results.at(row_in_warp(0), kQuad * slot + 2 * place_in_quad()),
                    &acc.at(0, slot));
  __syncthreads();
}

// Nor does that error hide among the roundings of a sum that has only a few terms.
__device__ __forceinline__ void multiply_few_features(Accumulator<float, kPanel<float>>& acc,
                                                      const Logits& logits, const LinearPlan& plan,
                                                      const Tile& tile) {
  constexpr int kWidth = kVector<float>;
  for_each_step<float>(
      logits, plan, tile,
      [&](const auto& x, std::byte* x_memory, const auto& weight, std::byte* weight_memory) {
        if (tile.warps_height() <= 0) return;
#pragma unroll 1
        for (int at = 0; at < kFewFeatures; at += kWidth) {
          float values[2][kWidth];
          x.read(x_memory, tile.warps_first() + row_in_warp(0), at, values[0]);
          x.read(x_memory, tile.warps_first() + row_in_warp(1), at, values[1]);
#pragma unroll
          for (int slot = 0; slot < kPanel<float> / kQuad; ++slot) {
            if (slot / 2 * 8 >= weight.padded_rows()) break;
            float weights[kWidth];
            weight.read(weight_memory, column_of(slot), at, weights);
#pragma unroll
            for (int i = 0; i < 2 * kWidth; ++i) {
              float& sum = acc.at(i % 2, slot);
              sum = fmaf(values[i % 2][i / 2], weights[i / 2], sum);
            }
          }
        }
      });
}

template <class T>
__device__ __forceinline__ void multiply_tile(Accumulator<Arithmetic<T>, kPanel<T>>& acc,
                                              const Logits& logits, const LinearPlan& plan,
                                              const Tile& tile) {
  if constexpr (std::is_same_v<T, float>) {
    if (logits.height() <= kFewRows && !logits.is_invariant) {
      multiply_few_rows(acc, logits, plan, tile);
      return;
    }
    if (logits.features() <= kFewFeatures) {
      multiply_few_features(acc, logits, plan, tile);
      return;
    }
  }
  for_each_step<T>(
      logits, plan, tile,
      [&](const auto& x, std::byte* x_memory, const auto& weight, std::byte* weight_memory) {
        if (tile.warps_height() > 0)
          weight.multiply(acc, x.as_left(x_memory, tile.warps_first()), weight_memory, logits.tf32);
      });
}

// A block has its chunk to itself, and stores at once.
template <class T>
struct Link {
  std::byte* epilogue_buffer;

  template <class Real>
  __device__ static State<Real> exchange(const State<Real>& own, int /*row*/, bool /*leads*/) {
    return own;
  }
  [[nodiscard]] __device__ std::byte* scratch() const { return epilogue_buffer; }
  template <int kColumns>
  __device__ __forceinline__ void store(const MatrixView& target,
                                        Accumulator<float, kColumns>& acc) const {
    store_rows<T>(target, acc, epilogue_buffer);
  }
};

template <class T, template <class, int> class Epilogue>
__global__ __launch_bounds__(kWarps<T>* kWarpSize, kBlocks<T>) void linear_kernel(
    int64_t first_block, const __grid_constant__ typename Epilogue<T, kPanel<T>>::Problem problem,
    const __grid_constant__ LinearPlan plan) {
  const LinearWorkTile work_tile = problem.logits.work_tile(first_block + blockIdx.x);
  Tile tile{work_tile, dynamic_shared_memory(), warp_index(), kWarps<T>};
  Link<T> link{tile.spare + plan.spare_bytes + tile.warp * plan.epilogue_buffer_bytes};
#pragma unroll 1
  for (int64_t first = work_tile.classes.first; first < work_tile.classes.last;
       first += kPanel<T>) {
    tile.classes = overlap(work_tile.classes, {first, first + kPanel<T>});
    Accumulator<Arithmetic<T>, kPanel<T>> acc;
    multiply_tile<T>(acc, problem.logits, plan, tile);
    if constexpr (Plain<Epilogue<T, kPanel<T>>>) {
      if (tile.warps_height() <= 0) continue;
      float* bias = reinterpret_cast<float*>(tile.spare) + tile.warp * kPanel<T>;
      stage_bias<kPanel<T>>(problem, tile.classes, bias);
      tile.bias = bias;
      if (tile.width() <= kFewClasses) {
        Accumulator<float, kFewClasses> few;
        memcpy(few.values, acc.values, sizeof few);
        Epilogue<T, kFewClasses>(problem, tile).take(few, link);
        continue;
      }
    }
    Epilogue<T, kPanel<T>>(problem, tile).take(acc, link);
  }
}

template <class T, template <class, int> class Epilogue, class Problem>
void launch_as(const Queue& queue, const Problem& problem, const LinearPlan& plan) {
  const Grid grid{.blocks = problem.logits.work_tiles(),
                  .threads = kWarps<T> * kWarpSize,
                  .shared_bytes = plan.shared_bytes};
  launch(linear_kernel<T, Epilogue>, queue, grid, problem, plan);
}

template <template <class, int> class Epilogue, class Problem>
void launch_any(const Queue& queue, const Problem& problem, const LinearPlan& plan) {
  visit_dtype<double>(
      plan.operands, [&]<class T>(T /*element*/) { launch_as<T, Epilogue>(queue, problem, plan); });
}

}  // namespace

void launch_linear(const Queue& queue, const LinearProblem& problem, const LinearPlan& plan) {
  if (plan.epilogue == EpilogueKind::kGeneral) {
    launch_any<GeneralEpilogue>(queue, problem, plan);
    return;
  }
  visit_narrow_dtype(plan.operands, [&]<class T>(T /*element*/) {
    launch_as<T, PlainEpilogue>(queue, problem, plan);
  });
}

void launch_linear(const Queue& queue, const ChoiceProblem& problem, const LinearPlan& plan) {
  launch_any<ChoiceEpilogue>(queue, problem, plan);
}

void launch_linear(const Queue& queue, const ProductProblem& problem, const LinearPlan& plan) {
  launch_any<ProductEpilogue>(queue, problem, plan);
}

}  // namespace softfuse::cuda
