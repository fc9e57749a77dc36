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
  const BackwardPlan& plan;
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
    for (int i = 0; i < kBackwardStages; ++i) announce(Visit::kEmpty | Visit::kDone, {});
  }

 private:
  // A tile that sees some of the keys, unless `index` is negative.
  struct Found {
    int index = -1;
    unsigned flags = 0;
    int turn = 0;
  };

  // From the last tile down, because under a causal band that is where all blocks can start.
  __device__ __forceinline__ void visit_rows(const KeyWorkTile& work_tile) const {
    const SeeingTiles seeing = plan.seeing[work_tile.head * plan.blocks + work_tile.block];
    const int top = (work_tile.head * plan.row_tiles + seeing.last) * plan.members - 1;
    const int count = max(seeing.last + seeing.first_from_end - plan.row_tiles, 0) * plan.members;
    const int share = ceil_div(count, plan.parts);
    const int last = min(count, (work_tile.part + 1) * share);
    if (count > 0 && cute::elect_one_sync() != 0) prefetch_keys(work_tile);
    __syncwarp();

    // A tile waits for the next to be found, to know whether it is the last.
    Found waiting;
    Found own;
    unsigned lanes = 0;
    bool has_keys = false;
#pragma unroll 1
    for (int first = work_tile.part * share;;) {
#pragma unroll 1
      for (; lanes == 0 && first < last; first += kWarpSize) {
        const int visit = first + lane_index();
        own = visit < last ? look_at(top - visit, work_tile.block) : Found{};
        lanes = __ballot_sync(~0U, static_cast<int>(own.index >= 0));
      }
      if (waiting.index >= 0) {
        if (lanes == 0) waiting.flags |= Visit::kLast;
        load_rows(waiting, work_tile, seeing.last_key);
        if (!has_keys) load_keys(work_tile);
        has_keys = true;
      }
      if (lanes == 0) break;
      const auto from = [&](auto value) { return __shfl_sync(~0U, value, __ffs(lanes) - 1); };
      waiting = {from(own.index), from(own.flags), from(own.turn)};
      lanes &= lanes - 1;
    }
    if (!has_keys) announce(Visit::kEmpty | Visit::kLast, work_tile);
  }

  [[nodiscard]] __device__ __forceinline__ Found look_at(int index, int block) const {
    const RowTile::Reach tile = plan.tiles[index].reach;
    if (block < tile.first_block || block >= tile.last_block) return {};
    bool hides = block * kKeys < tile.first_common || (block + 1) * kKeys > tile.last_common;
    bool masks = false;
    int before = block - plan.copies;
    if (!kPlain && problem.masking.mask.present()) {
      const BlockMask::OfMatrix blocks{tile.mask_flags, problem.block_mask.rows,
                                       problem.block_mask.columns};
      const Span rows = tile_span(plan.tiles[index].place.tile, kRows);
      const unsigned flags = blocks.of(rows, tile_span(block, kKeys));
      if ((flags & BlockMask::kShows) == 0) return {};
      masks = (flags & BlockMask::kChanges) != 0;
      hides |= masks && has_boolean_mask(problem);
#pragma unroll 1
      while (before >= tile.first_block && blocks.hides(rows, tile_span(before, kKeys))) {
        before -= plan.copies;
      }
    }
    const bool is_careful = tile.is_unusual || (tile.has_lone && (hides || masks));
    return {.index = index,
            .flags = (hides || is_careful ? Visit::kHides : 0) | (masks ? Visit::kMasks : 0) |
                     (is_careful ? Visit::kCareful : 0) | (tile.is_unsafe ? Visit::kUnsafe : 0),
            .turn = before >= tile.first_block ? before + 1 : 0};
  }

  // For one thread, once the stage's copies have started.
  __device__ __forceinline__ void record(Visit visit, const KeyWorkTile& work_tile,
                                         int bytes) const {
    if ((visit.flags & Visit::kLast) != 0) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        visit.offsets[i] = plan.heads[work_tile.head].offsets[i] + work_tile.part;
    }
    storage.visits[row_pipeline.stage()] = visit;
    row_pipeline.expect(bytes);
  }

  __device__ __forceinline__ void announce(unsigned flags, const KeyWorkTile& work_tile) const {
    row_pipeline.await_empty();
    if (cute::elect_one_sync() != 0) record({flags, work_tile.block}, work_tile, 0);
    __syncwarp();
    row_pipeline.advance();
  }

  __device__ __forceinline__ void load_rows(Found found, const KeyWorkTile& work_tile,
                                            int last_key) const {
    const RowTile::Place place = plan.tiles[found.index].place;
    const int stage = row_pipeline.stage();
    const int row = place.tile * kRows;
    const int count = min(kRows, static_cast<int>(problem.height()) - row);
    const std::byte* mask = nullptr;
    if (!kPlain && (found.flags & Visit::kMasks) != 0) {
      mask = prefetch_mask(plan.tiles[found.index].mask, work_tile.block * kKeys, count);
    }
    const bool is_careful = (found.flags & Visit::kCareful) != 0;
    const void* notes = &RowNotes<kRows>::of(plan, place.matrix, place.tile);
    if (is_careful) notes = &problem.terms<float>(place.matrix * problem.height() + row);
    const int bytes = (is_careful ? count : kRows) * kRowNoteBytes;
    row_pipeline.await_empty();
    if (cute::elect_one_sync() != 0) {
      std::uint64_t* barrier = &storage.of_rows.full[stage];
      Rows{storage.q[stage]}.copy({maps.q, place.q}, row, barrier);
      Rows{storage.upstream[stage]}.copy({maps.upstream, place.upstream}, row, barrier);
      cute::SM90_BULK_COPY_G2S::copy(notes, barrier, &storage.rows[stage], bytes);
      const int keys = problem.has_padding() ? last_key - work_tile.block * kKeys : kKeys;
      record({found.flags, work_tile.block, place.matrix, place.tile, found.turn, keys, mask},
             work_tile, bytes + 2 * Rows::kBytes);
      // The first block to visit a tile would otherwise hold up all those that follow it.
      if ((found.flags & Visit::kLast) == 0 && row > 0) {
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
