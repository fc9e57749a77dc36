// 16-bit attention by mma.sync. A tile of v loads while the scores are made, and the next tile of k
// while they are exponentiated and meet v. Two or three blocks share a multiprocessor, so that one
// has the tensor cores while another has its softmax.
#include "cuda/attention/epilogue.cuh"
#include "cuda/attention/pages.cuh"

namespace softfuse::cuda {
namespace {

// What the epilogue needs. It is found while the first tiles load, and waits in shared memory.
struct Ending {
  MatmulWorkTile work_tile;
  StripTargets targets;
};
static_assert(sizeof(Ending) <= ForwardShape::kEndingBytes);

template <class Problem, class T, int kSize, int kStrips>
class PipelinedForward {
 public:
  static constexpr ForwardShape kShape{kSize, kStrips};
  static constexpr int kThreads = ForwardShape::kWarps * kWarpSize;

  __device__ __forceinline__ PipelinedForward(const Problem& problem,
                                              const MatmulWorkTile& work_tile)
      : PipelinedForward(problem, work_tile, std::make_integer_sequence<int, kStrips>()) {}

  __device__ __forceinline__ void run() {
    stage_rows<kThreads, kShape.rows()>(queries(),
                                        operand<T>(problem_.q, problem_.batch, work_tile_.matrix),
                                        static_cast<int>(work_tile_.rows.first));
    const Span sight = keys_in_warp(problem_, work_tile_.matrix, work_tile_.rows);
    const Span own = problem_.keys_for(work_tile_, sight, kKeys);
    const auto operands = keys_and_values<T>(problem_, work_tile_, own, sight);
    const int last = same_in_warp(static_cast<int>(own.last));
    int first = shown_from(same_in_warp(static_cast<int>(own.first)), last);
    if (first < last) stage_rows<kThreads, kKeys>(keys(), operands.k, first);
    commit_staged();
    const Sight own_sight = look_at_rows();
    if constexpr (kShape.holds_queries()) hold_queries();

    // An inner tile needs no test, and nor does the load of the next. So their loop leaves more
    // registers for the products' operands.
    const bool has_all_columns = problem_.depth() == kSize && problem_.width() == kSize;
    const int last_inner = min(own_sight.common.y, last - kKeys) - kKeys;
#pragma unroll 1
    while (first < last) {
      if (!kHasOptions && has_all_columns && first >= own_sight.common.x) {
#pragma unroll 1
        for (; first <= last_inner; first += kKeys) add_tile<true>(operands, first, last, true);
      }
      first = add_tile<false>(operands, first, last,
                              first < own_sight.hull.y && first + kKeys > own_sight.hull.x);
    }
    show();
  }

  __device__ __forceinline__ void finish(const UsualRows& usual) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      rows_[strip].close();
      finish_strip<T, false>(problem_, usual, ending().work_tile, ending().targets,
                             warp_ * kStrips + strip, rows_[strip], acc_[strip],
                             dynamic_shared_memory() + warp_ * kSpareBytes);
    }
  }

 private:
  static constexpr int kKeys = ForwardShape::kKeys;
  static constexpr bool kHasOptions = kStrips == 1;
  using Tile = SwizzledTile<T, kSize>;
  using Rows =
      SoftmaxRows<T, kKeys, kHasOptions ? CompiledOptions::kAllButDropout : CompiledOptions::kNone>;

  template <int... kEach>
  __device__ __forceinline__ PipelinedForward(const Problem& problem,
                                              const MatmulWorkTile& work_tile,
                                              std::integer_sequence<int, kEach...> /*strips*/)
      : problem_(problem),
        work_tile_(work_tile),
        rows_{
            Rows(problem, work_tile.matrix, work_tile.rows.first + first_row(kEach), nullptr)...} {}

  // The keys that any of a warp's rows sees, and those that all do.
  struct Sight {
    int2 hull;
    int2 common;
  };

  // Warps may come here from different loops.
  __device__ static void show() {
    await_staged();
    sync_first_warps(ForwardShape::kWarps);
  }

  __device__ static Tile keys() { return Tile::in(dynamic_shared_memory()); }
  __device__ static Tile values() { return keys().from(kKeys, 0); }
  __device__ static Tile queries() { return values().from(kShape.lends_values() ? 0 : kKeys, 0); }

  __device__ static Ending& ending() {
    return *reinterpret_cast<Ending*>(dynamic_shared_memory() + kShape.tile_bytes());
  }

  [[nodiscard]] __device__ int first_row(int strip) const {
    return (warp_ * kStrips + strip) * kWarpRows;
  }

  // A row past the end stands for the last.
  __device__ __forceinline__ Sight look_at_rows() {
    const int64_t first = work_tile_.rows.first + first_row(0);
    const int64_t last = min(work_tile_.rows.last, problem_.height());
    const int64_t index = work_tile_.matrix * problem_.height() +
                          min(first + lane_index() % (kStrips * kWarpRows), last - 1);
    const Span span = problem_.visible(index);
    const int2 own = seen_ = {static_cast<int>(span.first), static_cast<int>(span.last)};
    if (kStrips == 1) share_seen(0);
    if constexpr (kIsPaged<Problem>) {
      const auto scale = problem_.template k_scale_of<float>(work_tile_, index);
      for (int half = 0; half < 2; ++half)
        k_scales_[half] = __shfl_sync(~0U, scale, row_in_warp(half));
    }
    if (warp_ == 0) ending().targets.find(problem_, work_tile_);
    const bool has_spoiled_row =
        __syncthreads_or(static_cast<int>(problem_.is_spoiled(index))) != 0;
    if (threadIdx.x == 0) {
      ending().targets.has_spoiled_row = has_spoiled_row;
      ending().work_tile = work_tile_;
    }
    const bool sees = first < last && own.x < own.y;
    return {
        {__reduce_min_sync(~0U, sees ? own.x : INT_MAX), __reduce_max_sync(~0U, sees ? own.y : 0)},
        {__reduce_max_sync(~0U, own.x), __reduce_min_sync(~0U, sees ? own.y : 0)}};
  }

  // Two strips do this anew for each tile that needs it, which saves the others ten registers.
  __device__ __forceinline__ void share_seen(int strip) {
    rows_[strip].see([&](int row) {
      const int lane = strip * kWarpRows + row;
      return int2{__shfl_sync(~0U, seen_.x, lane), __shfl_sync(~0U, seen_.y, lane)};
    });
  }

  [[nodiscard]] __device__ __forceinline__ int shown_from(int key, int last) const {
    if constexpr (!kHasOptions) return key;
    return static_cast<int>(first_shown(problem_, {key, last}, kKeys, [&](int64_t first) {
      return ScoreTile{work_tile_.matrix, work_tile_.rows, {first, first + kKeys}};
    }));
  }

  // Whether a mask does, in the tile from this key.
  [[nodiscard]] __device__ __forceinline__ bool changes_scores(int key) const {
    if (!kHasOptions || !problem_.masking.mask.present()) return false;
    const unsigned flags =
        problem_.block_mask.at(work_tile_.matrix).of(work_tile_.rows, {key, key + kKeys});
    return (flags & BlockMask::kChanges) != 0;
  }

  __device__ __forceinline__ void hold_queries() {
    show();
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      held_[strip] = Weights<T, kSize>::load(queries().from(first_row(strip), 0));
  }

  // Returns the next tile's first key.
  template <bool kIsInner, class Operands>
  __device__ __forceinline__ int add_tile(const Operands& operands, int first, int last,
                                          bool is_seen) {
    show();
    stage_rows<kThreads, kKeys>(values(), operands.v, first, kIsInner);
    commit_staged();
    const bool reads_mask = is_seen && changes_scores(first);
    if (reads_mask) rows_[0].fetch_mask(first);
    const int next = shown_from(first + kKeys, last);
    Accumulator<float, kKeys> scores[kStrips];
    if (is_seen) add_dots(scores);

    show();
    if (kIsInner || next < last) stage_rows<kThreads, kKeys>(keys(), operands.k, next, kIsInner);
    commit_staged();
    if (is_seen) add_values(scores, first, reads_mask, kIsInner);
    return next;
  }

  __device__ __forceinline__ void add_dots(Accumulator<float, kKeys> (&scores)[kStrips]) const {
    if constexpr (kShape.holds_queries()) {
      multiply_strips<true>(scores, held_, keys());
    } else {
      multiply_strips<kSize, true>(scores, strips_in(queries().from(first_row(0), 0)), keys());
    }
  }

  __device__ __forceinline__ void add_values(Accumulator<float, kKeys> (&scores)[kStrips],
                                             int first, bool reads_mask, bool sees_all) {
    Weights<T, kKeys> weights[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if constexpr (kIsPaged<Problem>) {
        scores[strip].map([&](int half, int /*slot*/, float raw) { return raw * k_scales_[half]; });
      }
      if (kStrips > 1 && !sees_all) share_seen(strip);
      rows_[strip].prepare(first, reads_mask, {}, sees_all);
      if (float rescales[2]; rows_[strip].exponentiate(scores[strip], rescales, [] {})) {
        acc_[strip].scale_row(0, rescales[0]);
        acc_[strip].scale_row(1, rescales[1]);
      }
      weights[strip] = Weights<T, kKeys>(scores[strip]);
    }
    multiply_strips<false>(acc_, weights, values());
  }

  const Problem& problem_;
  MatmulWorkTile work_tile_;
  int warp_ = warp_index();
  Rows rows_[kStrips];
  int2 seen_{};  // By the lane's row.
  float k_scales_[2] = {};
  Weights<T, kSize> held_[kStrips];
  Accumulator<float, kSize> acc_[kStrips];
};

template <class Problem, class T, int kSize, int kStrips>
__global__ __launch_bounds__(
    ForwardShape::kWarps* kWarpSize,
    ForwardShape{kSize, kStrips}
        .blocks()) void pipelined_forward_kernel(int64_t first_block,
                                                 const __grid_constant__ Problem problem,
                                                 const __grid_constant__ UsualRows usual) {
  const MatmulWorkTile work_tile = problem.work_tile(first_block + blockIdx.x);
  if (work_tile.rows.size() == 0) return;  // Past the end of a list.
  PipelinedForward<Problem, T, kSize, kStrips> mainloop(problem, work_tile);
  mainloop.run();
  mainloop.finish(usual);
}

template <class Problem>
void launch_forward(const Queue& queue, const Problem& problem, const MatmulPlan& plan) {
  visit_type_and_size(plan, [&]<class T, class Size>(T, Size) {
    auto* kernel = pipelined_forward_kernel<Problem, T, Size::value, 1>;
    if constexpr (!kIsPaged<Problem> && Size::value <= ForwardShape::kWidestForTwo) {
      if (plan.tiling.rows == ForwardShape{Size::value, 2}.rows())
        kernel = pipelined_forward_kernel<Problem, T, Size::value, 2>;
    }
    launch_work_tiles(kernel, queue, problem, plan, UsualRows(problem));
  });
}

}  // namespace

void launch_pipelined(const Queue& queue, const AttentionProblem& problem, const MatmulPlan& plan) {
  launch_forward(queue, problem, plan);
}

void launch_pipelined(const Queue& queue, const PagedProblem& problem, const MatmulPlan& plan) {
  launch_forward(queue, problem, plan);
}

}  // namespace softfuse::cuda
