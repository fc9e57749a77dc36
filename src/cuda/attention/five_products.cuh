// Attention's backward pass in five products, for any type, strides and options. A block keeps some
// keys of k and v with their gradients, and visits the tiles of q and upstream that see them:
//
//   S = q k^T,  dP = upstream v^T,  dq += dS k,  dv += P^T upstream,  dk += dS^T q
#pragma once

#include "cuda/attention/gradient_tile.cuh"
#include "cuda/attention/query_terms.cuh"

namespace softfuse::cuda {

template <bool kPlain, class Panel, class Head>
class FiveProducts {
 public:
  using Tile = GradientTile<kPlain, Panel>;
  using Shape = typename Tile::Shape;
  using T = typename Tile::T;
  using Real = typename Tile::Real;
  static constexpr int kRows = Tile::kRows;
  static constexpr int kKeys = Tile::kKeys;

  __device__ __forceinline__ FiveProducts(const AttentionGradientProblem& problem,
                                          const BackwardPlan& plan, const KeyWorkTile& work_tile,
                                          Head head)
      : problem_(problem), plan_(plan), work_tile_(work_tile), head_(head) {
    // Leaves out the code for other gradients.
    __builtin_assume(problem.side == Side::kAll && problem.of == GradientOf::kA);
  }

  __device__ __forceinline__ void run() {
    VisitFinder<kRows, kKeys, !kPlain> visits(problem_, plan_, work_tile_);
    const auto find = [&] { return visits.find([](int /*index*/, bool /*masks*/) { return 0U; }); };
    if (visits.has_candidates()) stage_keys(visits.keys());
#pragma unroll 1
    while (find()) add(visits.take());
    pass_last_turn();
    Shape::show();
    store(problem_.fold, of_keys_, 1);
    store(problem_.value_fold, of_values_, static_cast<Real>(problem_.dropout.scale));
  }

 private:
  using Gradient = typename Tile::Gradient;

  [[nodiscard]] __device__ Span keys() const { return tile_span(work_tile_.block, kKeys); }
  [[nodiscard]] __device__ int depth() const {
    return padded_columns<T>(problem_.depth(), Head::panel());
  }
  [[nodiscard]] __device__ int width() const {
    return padded_columns<T>(problem_.width(), Head::panel());
  }
  [[nodiscard]] __device__ auto accumulator(int matrix, int tile) const {
    return QueryAccumulator<Real>::of(plan_, matrix, tile, work_tile_.block, Head::panel());
  }

  // A NaN in the padding after so many keys would send q's gradient to be repaired.
  __device__ __forceinline__ void stage_keys(int count) const {
    const int64_t matrix = problem_.fold.matrix(work_tile_.head, 0);
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      MatrixView own = operand<T>(i == 0 ? problem_.k : problem_.v, problem_.batch, matrix);
      own.rows = min(own.rows, keys().first + count);
      fill_panel<Tile::kThreads, kKeys, true>(Tile::keys().from(i * kKeys, 0), own, keys().first,
                                              Head::panel());
    }
  }

  __device__ __forceinline__ static auto fetch_rows(Panel panel, MatrixView matrix, std::byte* data,
                                                    const ScoreTile& tile) {
    matrix.data = data;
    if constexpr (!std::is_same_v<T, double>) matrix.dtype = dtype_of<T>();
    return Shape::template fetch<Tile::kThreads, kRows, false>(panel, matrix, tile.rows.first,
                                                               Head::panel());
  }

  // It takes a fence, and so waits until there are loads to overlap with.
  __device__ __forceinline__ void pass_last_turn() const {
    if (last_.tile >= 0) accumulator(last_.matrix, last_.tile).pass_turn(work_tile_.block);
  }

  __device__ __forceinline__ void add(const FoundTile& found) {
    const RowTile rows = plan_.tiles[found.index];
    const TileRows places = plan_.tile_rows[found.index];
    const ScoreTile tile{rows.matrix, tile_span(rows.tile, kRows), keys()};
    const auto target = accumulator(rows.matrix, rows.tile);
    const bool is_common =
        kPlain && tile.keys.first >= places.first_common && tile.keys.last <= places.last_common;
    RowTerms<Real> terms[2] = {};
    if (is_common) {
      const int64_t first = tile.matrix * problem_.height() + tile.rows.first + warps_first_row();
      terms[0] = problem_.terms<Real>(first + row_in_warp(0));
      terms[1] = problem_.terms<Real>(first + row_in_warp(1));
    }
    const auto queries = fetch_rows(Tile::queries(), problem_.q.first, places.q, tile);
    const auto upstream =
        fetch_rows(Tile::upstream(), problem_.upstream.first, places.upstream, tile);
    pass_last_turn();
    // Another warp than the one that passes turns on. Its turn has usually come by now.
    bool waits = problem_.wants_queries() && threadIdx.x == kWarpSize && found.turn != 0;
    if (waits) waits = !target.has_turn(found.turn);
    queries.land(Tile::queries());
    upstream.land(Tile::upstream());
    Shape::show();

    typename Tile::Values scores;
    typename Tile::Values dots;
    add_dots(scores, Tile::queries(), Tile::keys(), depth(), problem_.tf32);
    add_dots(dots, Tile::upstream(), Tile::values(), width(), problem_.tf32);
    head_.add_up(scores, dots);
    Left<T> gradients;
    const auto take_gradients = [&](int half, const Real* row) {
      gradients.set_row(half, row);
      Tile::write(Tile::square(0), half, row);
    };
    const auto take_probabilities = [&](int half, const Real* row) {
      Tile::write(Tile::square(1), half, row);
    };
    if (!is_common || !Tile::try_to_differentiate(problem_.narrow_scorer.scale, terms, scores, dots,
                                                  take_gradients, take_probabilities)) {
      Tile::differentiate(problem_, tile, scores, dots, take_gradients, take_probabilities);
    }

    if (waits) target.acquire_turn(found.turn);
    Shape::show();
    // First, so that the terms have arrived by the time that the turn is passed on.
    if (problem_.wants_queries()) add_to_queries(gradients, target.terms, found.turn == 0);
    add_transposed(problem_.fold, of_keys_, Tile::square(0), Tile::queries(), depth());
    add_transposed(problem_.value_fold, of_values_, Tile::square(1), Tile::upstream(), width());
    __syncthreads();
    if (problem_.wants_queries() && threadIdx.x == 0) last_ = {rows.matrix, rows.tile};
  }

  __device__ __forceinline__ void add_to_queries(const Left<T>& gradients, Real* terms,
                                                 bool overwrites) const {
    constexpr int kColumns = Shape::kProductColumns;
#pragma unroll 1
    for (int first = 0; first < depth(); first += kColumns) {
      Accumulator<Real, kColumns> acc;
      multiply_add<false, Range::kAny>(acc, gradients, Tile::keys().from(0, first), depth() - first,
                                       problem_.tf32);
      QueryTerms<Real, Shape::kAddedAtOnce>{
          terms, static_cast<int>(threadIdx.x), Tile::kThreads,
          static_cast<int>(problem_.depth()) - Head::panel() * Shape::kColumns}
          .add(acc, first, overwrites);
    }
  }

  __device__ __forceinline__ void add_transposed(const Fold& fold, Gradient& acc,
                                                 typename Tile::Square square, Panel right,
                                                 int columns) const {
    if (fold.is_wanted) add_to_keys(acc, square, right, columns, problem_.tf32);
  }

  __device__ __forceinline__ void store(const Fold& fold, Gradient& acc, Real factor) const {
    if (!fold.is_wanted) return;
    const MatrixView whole = fold.out.at(fold.kept, work_tile_.head).moved(work_tile_.part);
    Tile::store_of_keys(whole.cut(keys(), tile_span(Head::panel(), Shape::kColumns)), acc, factor);
  }

  const AttentionGradientProblem& problem_;
  const BackwardPlan& plan_;
  KeyWorkTile work_tile_;
  Head head_;
  struct {
    int matrix = 0;
    int tile = -1;
  } last_;  // Whose turn this thread has yet to pass on.
  Gradient of_keys_;
  Gradient of_values_;
};

// A block claims its work tile once it runs, so that none waits for one that has yet to start.
template <bool kPlain, class Panel, class Head = WholeHead>
__global__ __launch_bounds__(GradientTile<kPlain, Panel>::kThreads) void five_products_kernel(
    int64_t /*first_block*/, const __grid_constant__ AttentionGradientProblem problem,
    const __grid_constant__ BackwardPlan plan) {
  __shared__ unsigned claim;
  if (threadIdx.x == 0 && Head::panel() == 0) claim = atomicAdd(plan.claimed, 1);
  const KeyWorkTile work_tile = plan.work_tile(Head::from_first(claim));
  const Head head;
  if (work_tile.block < plan.blocks)
    FiveProducts<kPlain, Panel, Head>(problem, plan, work_tile, head).run();
}

inline constexpr auto kFiveProductsKernel = []<class Plain, class Panel>(Plain /*is_plain*/,
                                                                         Panel /*panel*/) {
  return five_products_kernel<Plain::value, Panel>;
};
inline constexpr auto kQueryGradientKernel = []<class Plain, class Panel>(Plain /*is_plain*/,
                                                                          Panel /*panel*/) {
  return query_gradient_kernel<Panel>;
};

template <class Kernel>
void launch_five_products(Kernel mainloop, Kernel of_queries, const Queue& queue,
                          const AttentionGradientProblem& problem, const MatmulPlan& shape,
                          std::byte* workspace) {
  const BackwardPlan plan(problem, shape, workspace);
  launch_row_tiles(queue, problem, plan);
  const int inbox_bytes = shape.cluster > 1 ? 2 * sm90::kHalfHeadBytes : 0;
  launch(mainloop, queue,
         {.blocks = int64_t{plan.work_tiles} * shape.cluster,
          .threads = shape.threads,
          .shared_bytes = shape.shared_bytes,
          .static_shared_bytes = inbox_bytes + kVectorBytes,
          .cluster = shape.cluster},
         problem, plan);
  // The panel of q is at most a third.
  launch_query_gradient(of_queries, queue, problem, plan, shape.shared_bytes / 3);
}

}  // namespace softfuse::cuda
