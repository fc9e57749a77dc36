// The producer warp of Hopper's backward kernel. It claims blocks of keys, finds the tiles of rows
// that see them, and loads both.
#pragma once

#include "cuda/attention/backward_storage_sm90.cuh"

namespace softfuse::cuda::sm90 {

template <class Storage, bool kPlain>
struct BackwardProducer {
  static constexpr int kRows = Storage::kRows;
  static constexpr int kKeys = Storage::kKeys;
  using Rows = typename Storage::Rows;
  using Keys = typename Storage::Keys;

  const AttentionGradientProblem& problem;
  const HopperBackwardPlan& plan;
  const BackwardMaps& maps;
  Storage& storage;
  Pipeline& row_pipeline;
  Pipeline& key_pipeline;

  // Even the first work tile is claimed, so that no block waits for one that has yet to start.
  __device__ __forceinline__ void run() const {
#pragma unroll 1
    for (;;) {
      const unsigned index =
          __shfl_sync(~0U, lane_index() == 0 ? atomicAdd(plan.claimed, 1) : 0, 0);
      if (index >= plan.work_tiles) break;
      const KeyWorkTile work_tile = plan.work_tile(index);
      if (work_tile.block < plan.blocks) visit_rows(work_tile);
    }
#pragma unroll 1
    for (int i = 0; i < kBackwardStages; ++i)
      announce(StagedVisit::kEmpty | StagedVisit::kDone, {});
  }

 private:
  __device__ __forceinline__ void visit_rows(const KeyWorkTile& work_tile) const {
    VisitFinder<kRows, kKeys, !kPlain> visits(problem, plan, work_tile);
    if (visits.has_candidates() && cute::elect_one_sync() != 0) prefetch_keys(work_tile);
    __syncwarp();

    // A tile waits for the next to be found, to know whether it is the last.
    FoundTile waiting;
    bool has_keys = false;
#pragma unroll 1
    for (;; waiting = visits.take()) {
      const bool goes_on = visits.find([&](int index, bool masks) {
        const int first = work_tile.block * kKeys;
        return Visit::flags_of(problem, plan, index, {first, first + kKeys}, masks);
      });
      if (waiting.index >= 0) {
        if (!goes_on) waiting.flags |= StagedVisit::kLast;
        load_rows(waiting, work_tile, visits.keys());
        if (!has_keys) load_keys(work_tile);
        has_keys = true;
      }
      if (!goes_on) break;
    }
    if (!has_keys) announce(StagedVisit::kEmpty | StagedVisit::kLast, work_tile);
  }

  // For one thread, once the stage's copies have started.
  __device__ __forceinline__ void record(StagedVisit visit, const KeyWorkTile& work_tile,
                                         int bytes) const {
    if ((visit.flags & StagedVisit::kLast) != 0) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        visit.offsets[i] = plan.heads[work_tile.head].offsets[i] + work_tile.part;
    }
    storage.visits[row_pipeline.stage()] = visit;
    row_pipeline.expect(bytes);
  }

  __device__ __forceinline__ void announce(unsigned flags, const KeyWorkTile& work_tile) const {
    row_pipeline.await_empty();
    if (cute::elect_one_sync() != 0) record({{flags, work_tile.block}}, work_tile, 0);
    __syncwarp();
    row_pipeline.advance();
  }

  __device__ __forceinline__ void load_rows(FoundTile found, const KeyWorkTile& work_tile,
                                            int keys) const {
    const RowTile tile = plan.tiles[found.index];
    const TilePlace place = plan.places[found.index];
    const int stage = row_pipeline.stage();
    const int row = tile.tile * kRows;
    const int count = min(kRows, static_cast<int>(problem.height()) - row);
    const std::byte* mask = nullptr;
    if (!kPlain && (found.flags & Visit::kMasks) != 0) {
      mask = prefetch_mask(place.mask, work_tile.block * kKeys, count);
    }
    const auto notes =
        VisitedRows<kRows>::source(problem, plan, found.flags, tile.matrix, tile.tile);
    const int bytes = notes.count * kRowNoteBytes;
    row_pipeline.await_empty();
    if (cute::elect_one_sync() != 0) {
      std::uint64_t* barrier = &storage.of_rows.full[stage];
      Rows{storage.q[stage]}.copy({maps.q, place.q}, row, barrier);
      Rows{storage.upstream[stage]}.copy({maps.upstream, place.upstream}, row, barrier);
      cute::SM90_BULK_COPY_G2S::copy(notes.first, barrier, &storage.rows[stage], bytes);
      record({{found.flags, work_tile.block, tile.matrix, tile.tile, found.turn, mask}, {}, keys},
             work_tile, bytes + 2 * Rows::kBytes);
      // The first block to visit a tile would otherwise hold up all those that follow it.
      if ((found.flags & StagedVisit::kLast) == 0 && row > 0) {
        Rows::prefetch({maps.q, place.q}, row - kRows);
        Rows::prefetch({maps.upstream, place.upstream}, row - kRows);
      }
    }
    __syncwarp();
    row_pipeline.advance();
  }

  // Returns the address of the tile's first entry.
  __device__ __forceinline__ const std::byte* prefetch_mask(const std::byte* rows, int key,
                                                            int count) const {
    constexpr int kLine = 128;
    const int each = size_of(problem.masking.mask.dtype);
    const int bytes = min(kKeys, static_cast<int>(problem.length()) - key) * each;
    const std::byte* first = rows + int64_t{key} * each;
#pragma unroll 1
    for (int row = lane_index(); row < count; row += kWarpSize) {
#pragma unroll 1
      for (int at = 0; at < bytes; at += kLine)
        prefetch_to_l2(first + row * plan.mask_row_bytes + at);
    }
    return first;
  }

  // They cannot be loaded until the work tile before has ended.
  __device__ __forceinline__ void prefetch_keys(const KeyWorkTile& work_tile) const {
    const KeyHead& head = plan.heads[work_tile.head];
    Keys::prefetch({maps.k, head.k}, work_tile.block * kKeys);
    Keys::prefetch({maps.v, head.v}, work_tile.block * kKeys);
  }

  __device__ __forceinline__ void load_keys(const KeyWorkTile& work_tile) const {
    const KeyHead& head = plan.heads[work_tile.head];
    const BoxSource k(maps.k, head.k);
    const BoxSource v(maps.v, head.v);
    key_pipeline.await_empty();
    if (cute::elect_one_sync() != 0) {
      std::uint64_t* barrier = key_pipeline.expect(2 * Keys::kBytes);
      Keys{storage.k}.copy(k, work_tile.block * kKeys, barrier);
      Keys{storage.v}.copy(v, work_tile.block * kKeys, barrier);
    }
    __syncwarp();
    key_pipeline.advance();
  }
};

}  // namespace softfuse::cuda::sm90
