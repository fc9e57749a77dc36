// The forms of Hopper's linear kernel for float32.
#include "cuda/linear/mainloop_sm90.cuh"

#include "cuda/linear/choice_epilogue.cuh"
#include "cuda/linear/softmax_epilogues.cuh"

namespace softfuse::cuda::sm90 {
namespace {

// The same product for each of a batch of matrices.
struct BatchedProduct {
  Logits logits;
  EvenBatchedView out;
  int64_t matrices;
};

struct BatchedSchedule {
  const Logits& logits;
  int64_t matrices;

  [[nodiscard]] __device__ int64_t classes() const { return logits.classes(); }
  [[nodiscard]] __device__ int64_t work_tiles() const { return matrices * logits.work_tiles(); }
  [[nodiscard]] __device__ LinearWorkTile work_tile(int64_t index) const {
    LinearWorkTile tile = logits.work_tile(take_digit(index, logits.work_tiles()));
    tile.part = index;
    return tile;
  }
};

template <class T, int kColumns>
class BatchedEpilogue {
 public:
  using Problem = BatchedProduct;
  using IsBatched = std::true_type;

  __device__ static BatchedSchedule schedule(const Problem& problem) {
    return {problem.logits, problem.matrices};
  }

  __device__ BatchedEpilogue(const Problem& problem, const Tile& tile)
      : problem_(problem), tile_(tile) {}

  template <class Link>
  __device__ __forceinline__ void take(Accumulator<float, kColumns>& acc, Link& link) const {
    if (tile_.warps_height() > 0)
      link.store(tile_.warps_part(problem_.out.first.moved(tile_.part * problem_.out.step)), acc);
  }

 private:
  const Problem& problem_;
  const Tile& tile_;
};

}  // namespace

void launch_floats(const Queue& queue, const LinearProblem& problem, const LinearPlan& plan) {
  if (plan.epilogue == EpilogueKind::kGeneral) {
    launch_float_form<kWidestFloats, GeneralEpilogue>(queue, problem, plan);
  } else if (plan.columns == kWidestFloats) {
    launch_float_form<kWidestFloats, PlainEpilogue>(queue, problem, plan);
  } else {
    launch_float_form<kBox, PlainEpilogue>(queue, problem, plan);
  }
}

void launch_floats(const Queue& queue, const ChoiceProblem& problem, const LinearPlan& plan) {
  launch_float_form<kWidestFloats, ChoiceEpilogue>(queue, problem, plan);
}

void launch_floats(const Queue& queue, const ProductProblem& problem, const LinearPlan& plan) {
  launch_float_form<kWidestFloats, ProductEpilogue>(queue, problem, plan);
}

void multiply_floats(const Queue& queue, const EvenBatchedView& left, const EvenBatchedView& right,
                     const EvenBatchedView& result, int count, bool tf32) {
  BatchedProduct problem{
      {.x = left.first, .weight = right.first.transposed(), .tf32 = tf32}, result, count};
  const LinearPlan plan = plan_batched_product(problem.logits, count, queue.limits());
  problem.logits.set_tiling(plan.tiling);
  launch_kernel<float, kWidestFloats>(
      linear_kernel<float, kWidestFloats, gmma::Major::K, gmma::Major::K, BatchedEpilogue>, queue,
      problem, plan, {problem.logits.x, {{left.step}}}, {problem.logits.weight, {{right.step}}},
      count);
}

}  // namespace softfuse::cuda::sm90
