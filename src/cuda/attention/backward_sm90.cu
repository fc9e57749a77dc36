// 16-bit attention's backward pass on Hopper, in five products. A block keeps some keys of k and v
// with their gradients, and the tiles of q and upstream that see them stream past:
//
//   S = k q^T,  dP = v upstream^T,  dv += P upstream,  dq^T = k^T dS,  dk += dS q
//
// Each of two consumer warpgroups has kBox keys. Wide heads leave no registers for that, so there
// both have the same keys and half of the columns. dq sums over all the keys, so dS passes through
// shared memory, and the warpgroups split the result.
#include "cuda/attention/backward_producer_sm90.cuh"
#include "cuda/attention/backward_writer_sm90.cuh"
#include "cuda/attention/transposed_scores.cuh"
#include "cuda/common/lines.cuh"

namespace softfuse::cuda::sm90 {
namespace {

template <class T, class Storage, CompiledOptions kOptions>
class BackwardConsumer {
 public:
  __device__ BackwardConsumer(const AttentionGradientProblem& problem,
                              const HopperBackwardPlan& plan, Storage& storage,
                              Pipeline& row_pipeline, Pipeline& key_pipeline, int warp)
      : problem_(problem),
        plan_(plan),
        storage_(storage),
        row_pipeline_(row_pipeline),
        key_pipeline_(key_pipeline),
        warp_(warp) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (Stage stage = take(); !stage.has(StagedVisit::kDone); stage = take()) {
      Gradient of_keys;
      Gradient of_values;
      if (!stage.has(StagedVisit::kEmpty)) {
        key_pipeline_.take();
        zero_padding(storage_.visits[stage.index].keys);
#pragma unroll 1
        while (add(stage, of_keys, of_values)) {
        }
      }
      const StagedVisit last = storage_.visits[stage.index];
      row_pipeline_.release_own_reads(stage.index);
      store(problem_.fold, last.offsets[0], last.block, of_keys, problem_.narrow_scorer.scale);
      store(problem_.value_fold, last.offsets[1], last.block, of_values, plan_.dropout_scale);
      sync_first_warps(kConsumerWarps);  // They have borrowed a buffer.
    }
  }

 private:
  static constexpr int kSize = Storage::kSize;
  static constexpr int kRows = Storage::kRows;
  static constexpr int kKeys = Storage::kKeys;
  static constexpr bool kSplitsColumns = kKeys == kBox;
  static constexpr int kColumns = kSplitsColumns ? kSize / 2 : kSize;
  // A warpgroup's share of dq is some pieces of kBox columns each.
  static constexpr int kPieceRows = piece_rows(kRows, kSize);
  static constexpr int kPieces = kRows / kPieceRows * (kSize / kBox) / 2;

  using Keys = typename Storage::Keys;
  using Rows = typename Storage::Rows;
  using Gradient = Accumulator<float, kColumns>;
  using Piece = Accumulator<float, kPieceRows>;
  using Scores = TransposedScores<T, Storage, kOptions>;
  static constexpr int kSlab = Scores::kSlab;

  struct Stage {
    int index;
    unsigned flags;
    // The first two products keep shared memory so busy that a load would wait for their end, so
    // this is loaded beside the last one of the visit before.
    typename Scores::Preloaded preloaded;

    [[nodiscard]] __device__ bool has(unsigned flag) const { return (flags & flag) != 0; }
  };

  [[nodiscard]] __device__ int warpgroup() const { return warp_ / kWarpsInGroup; }
  [[nodiscard]] __device__ int key_box() const { return kSplitsColumns ? 0 : warpgroup(); }
  [[nodiscard]] __device__ int first_column() const {
    return kSplitsColumns ? warpgroup() * kColumns : 0;
  }
  [[nodiscard]] __device__ BoxTile<kRows, kColumns> own_columns(Rows rows) const {
    return {rows.box(first_column() / kBox)};
  }

  __device__ __forceinline__ Stage take() const {
    if (kOptions == CompiledOptions::kAll)
      Barrier::wait(&storage_.drawn[row_pipeline_.stage()], row_pipeline_.lap());
    const int index = row_pipeline_.take();
    const auto flags = static_cast<int>(storage_.visits[index].flags);
    const unsigned lane = thread_ % kWarpSize;
    Stage stage{index, static_cast<unsigned>(same_in_warp(flags)),
                Scores::preload(storage_.rows[index], lane)};
    if (kOptions == CompiledOptions::kAll)
      stage.preloaded.kept = storage_.kept[index].own(warp_ * kWarpRows % kKeys, lane);
    return stage;
  }

  // All consumers take part. A weight of 0 would not silence a NaN in these rows.
  template <class Tile, class IsZeroed>
  __device__ __forceinline__ void zero_rows(std::initializer_list<Tile> tiles,
                                            const IsZeroed& is_zeroed) const {
    for (const Tile tile : tiles)
      tile.zero_rows(warpgroup() * kWarpgroup + static_cast<int>(thread_), kConsumers, is_zeroed);
    cutlass::arch::fence_view_async_shared();
    sync_first_warps(kConsumerWarps);
  }

  // A NaN there would send q's gradient to be repaired.
  __device__ __forceinline__ void zero_padding(int keys) const {
    if (all_in_warp(keys >= kKeys)) [[likely]]
      return;
    zero_rows({Keys{storage_.k}}, [&](int key) { return key >= keys; });
  }

  __device__ __forceinline__ void zero_unsafe_rows(int stage) const {
    const Visit& visit = storage_.visits[stage];
    zero_rows({Rows{storage_.q[stage]}, Rows{storage_.upstream[stage]}},
              [&](int row) { return visit.is_unsafe<kRows>(problem_, plan_, row); });
  }

  // Each step on the scores has a product to hide behind. Moves on to the work tile's next
  // stage, and returns whether there is one.
  __device__ __forceinline__ bool add(Stage& stage, Gradient& of_keys, Gradient& of_values) {
    const Rows q{storage_.q[stage.index]};
    const Rows upstream{storage_.upstream[stage.index]};
    if (stage.has(Visit::kUnsafe)) [[unlikely]]
      zero_unsafe_rows(stage.index);
    // By the barrier of the visit before, every warp has done with this buffer.
    const typename Storage::ScoreGradients shared{storage_.score_gradients[lap_]};
    const KeyColumns columns(shared.box(key_box()), warp_, thread_ % kWarpSize);
    Scores steps(problem_, plan_, storage_.visits[stage.index], storage_.rows[stage.index],
                 stage.flags, stage.preloaded, warp_, columns);

    Accumulator<float, kRows> scores;
    Accumulator<float, kRows> dots;
    start_dots<T>(scores, Keys{storage_.k}.from_row(key_box() * kBox), q);
    start_dots<T>(dots, Keys{storage_.v}.from_row(key_box() * kBox), upstream);
    await_product<1>(scores);
    steps.score(scores);

    typename Scores::Rounded gradients;
#pragma unroll
    for (int first = 0; first < kRows; first += kSlab) {
      if (first > 0) start_adding(of_keys, gradients, own_columns(q).from_row(first - kSlab));
      auto probabilities = steps.exponentiate(first, scores);
      start_adding(of_values, probabilities, own_columns(upstream).from_row(first));
      if (first == 0) await_product<1>(dots);
      gradients = steps.differentiate(first, scores, dots);
      if (kSplitsColumns && warpgroup() != 0) continue;
#pragma unroll
      for (int step = 0; step < kSlab / 16; ++step)
        columns.store(first / 16 + step, gradients.words + 4 * step);
    }
    cutlass::arch::fence_view_async_shared();
    sync_first_warps(kConsumerWarps);

    Piece of_queries[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int piece = warpgroup() * kPieces + i;
      start_transposed_dots<T, kKeys>(of_queries[i], Keys{storage_.k}.box(piece % (kSize / kBox)),
                                      shared.from_row(piece / (kSize / kBox) * kPieceRows));
    }
    start_adding(of_keys, gradients, own_columns(q).from_row(kRows - kSlab));
    await_sent();
    cute::warpgroup_wait<1>();
    key_pipeline_.release_own_reads(stage.has(StagedVisit::kLast) ? 0 : -1);
    stage_for_writer(stage.index, of_queries);
    lap_ ^= 1U;
    const int index = stage.index;
    const bool goes_on = !stage.has(StagedVisit::kLast);
    stage.preloaded = {};  // Or the old one would keep its registers throughout.
    if (goes_on) stage = take();
    await_product<0>(of_keys);
    pin(of_values);
    row_pipeline_.release_own_reads(goes_on ? index : -1);
    return goes_on;
  }

  __device__ void await_sent() const { Barrier::wait(&storage_.sent, lap_ ^ 1U); }

  __device__ __forceinline__ void stage_for_writer(int writer, Piece (&pieces)[kPieces]) const {
#pragma unroll
    for (Piece& piece : pieces) pin(piece);
    constexpr int kVectors = kPieceRows / 8;  // For each thread.
    auto* own = reinterpret_cast<float4*>(storage_.query_gradients) +
                warpgroup() * kPieces * kVectors * kWarpgroup + thread_;
#pragma unroll
    for (int i = 0; i < kPieces * kVectors; ++i) {
      const float* values = pieces[i / kVectors].values + i % kVectors * 4;
      own[i * kWarpgroup] = {values[0], values[1], values[2], values[3]};
    }
    Barrier::arrive(&storage_.staged[writer]);
  }

  __device__ __forceinline__ void store(const Fold& fold, int64_t offset, int block, Gradient& acc,
                                        float factor) const {
    if (!fold.is_wanted) return;
    const int key = block * kKeys + warp_ * kWarpRows % kKeys;
    const MatrixView target = fold.out.first.moved(offset).cut(
        {key, key + kWarpRows}, {first_column(), first_column() + kColumns});
    acc.scale_row(0, factor);
    acc.scale_row(1, factor);
    constexpr bool kHasRoom = Storage::ScoreGradients::kBytes >= kConsumerWarps * kLineBytes;
    if (kHasRoom && stores_vectors<T>(target)) {
      store_lines<T>(target, acc, storage_.score_gradients[lap_] + warp_ * kLineBytes);
      return;
    }
    await_sent();
    store_accumulator<T, false>(
        target, acc, reinterpret_cast<std::byte*>(storage_.query_gradients) + warp_ * kSpareBytes);
  }

  const AttentionGradientProblem& problem_;
  const HopperBackwardPlan& plan_;
  Storage& storage_;
  Pipeline& row_pipeline_;
  Pipeline& key_pipeline_;
  int warp_;
  // The shuffle keeps it in a register. Reading the special one would queue behind the products.
  unsigned thread_ = __shfl_sync(~0U, threadIdx.x % kWarpgroup, lane_index());
  unsigned lap_ = 0;  // Whether the visits so far are an odd number.
};

// The consumers wait for this warpgroup at each stage, so it has none to release.
template <class Storage>
__device__ __forceinline__ void draw_dropout(const AttentionGradientProblem& problem,
                                             Storage& storage, Pipeline& row_pipeline, int warp) {
  RowDropout dropout = warps_dropout(problem);
#pragma unroll 1
  for (unsigned flags = 0; (flags & StagedVisit::kDone) == 0;) {
    const int stage = row_pipeline.take();
    const Visit& visit = storage.visits[stage];
    flags = __shfl_sync(~0U, visit.flags, 0);
    if ((flags & StagedVisit::kEmpty) == 0) {
      dropout.row = visit.matrix * problem.height() + visit.tile * Storage::kRows;
      storage.kept[stage].draw(dropout, same_in_warp(visit.block) * Storage::kKeys, warp);
    }
    Barrier::arrive(&storage.drawn[stage]);
  }
}

template <class T, class Storage, CompiledOptions kOptions>
__global__ __launch_bounds__(block_threads(kOptions, 2), 1) void hopper_backward_kernel(
    int64_t /*first_block*/, const __grid_constant__ BackwardMaps maps,
    const __grid_constant__ AttentionGradientProblem problem,
    const __grid_constant__ HopperBackwardPlan plan) {
  // With no static shared memory before it, the dynamic is aligned for the swizzle.
  Storage& storage = *reinterpret_cast<Storage*>(held_in_register(dynamic_shared_memory()));
  if (threadIdx.x == 0) {
    for (std::uint64_t& staged : storage.staged) Barrier::init(&staged, kConsumers);
    for (std::uint64_t& drawn : storage.drawn) Barrier::init(&drawn, kWarpgroup);
    Barrier::init(&storage.sent, 1);
  }
  Pipeline row_pipeline(storage.of_rows, kBackwardStages, 0, kConsumers + 1, 1);
  Pipeline key_pipeline(storage.of_keys, 1, 0, kConsumers, 1);
  await_previous_kernel();

  // Options need all the registers that the consumers can get, and the producer then spills.
  constexpr bool kPlain = kOptions == CompiledOptions::kNone;
  constexpr bool kDrops = kOptions == CompiledOptions::kAll;
  constexpr int kProducerRegisters = !kDrops && (kPlain || Storage::kSize > 2 * kBox) ? 40 : 24;
  constexpr int kConsumerRegisters = kDrops || kProducerRegisters == 40 ? 232 : 240;
  if (const int warp = warp_index(); kDrops && warp >= kConsumerWarps + kWarpsInGroup) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    draw_dropout(problem, storage, row_pipeline, warp % kWarpsInGroup);
  } else if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (const int stage = warp - kConsumerWarps; stage == kBackwardStages) {
      BackwardProducer<Storage, kPlain>{problem, plan, maps, storage, row_pipeline, key_pipeline}
          .run();
    } else if (stage < kBackwardStages && lane_index() == 0) {
      write_query_gradients(problem, plan, storage, stage);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    BackwardConsumer<T, Storage, kOptions>(problem, plan, storage, row_pipeline, key_pipeline, warp)
        .run();
  }
}

template <class T, int kSize, CompiledOptions kOptions>
void launch_mainloop(const Queue& queue, const AttentionGradientProblem& problem,
                     const HopperBackwardPlan& plan) {
  constexpr int kRows = backward_rows(kSize);
  using Storage = BackwardStorage<kSize, kRows>;
  static_assert(sizeof(Storage) <= 227 * kKiB);
  const BackwardMaps maps{.q = tensor_map_of(problem.q, problem.batch, kRows),
                          .upstream = tensor_map_of(problem.upstream, problem.batch, kRows),
                          .k = tensor_map_of(problem.k, problem.batch, Storage::kKeys),
                          .v = tensor_map_of(problem.v, problem.batch, Storage::kKeys)};
  const Grid grid{.blocks = std::min<int64_t>(plan.work_tiles, problem.tiling.slots),
                  .threads = block_threads(kOptions, 2),
                  .shared_bytes = sizeof(Storage),
                  .dependent = true};
  launch(hopper_backward_kernel<T, Storage, kOptions>, queue, grid, maps, problem, plan);
}

}  // namespace

void launch_five_products(const Queue& queue, const AttentionGradientProblem& problem,
                          const MatmulPlan& shape, std::byte* workspace) {
  const HopperBackwardPlan plan(problem, shape, workspace);
  clear_tables(queue, plan);
  launch_row_notes(queue, problem, plan);
  visit_type_and_size(shape, [&]<class T, class Size>(T, Size) {
    auto* launch_own = launch_mainloop<T, Size::value, CompiledOptions::kAllButDropout>;
    if (shape.plain) launch_own = launch_mainloop<T, Size::value, CompiledOptions::kNone>;
    if (problem.dropout.active) launch_own = launch_mainloop<T, Size::value, CompiledOptions::kAll>;
    launch_own(queue, problem, plan);
  });
  if (problem.wants_queries()) launch_query_gradient(queue, problem, shape, plan);
}

}  // namespace softfuse::cuda::sm90
