// Transposed rows that fit the shared memory of a cluster: read once, written once.
#include "cuda/sm90/cluster.cuh"
#include "cuda/softmax/kernels.h"
#include "cuda/softmax/transposed_tile.cuh"

namespace softfuse::cuda::sm90 {
namespace {

template <class T, bool kScales>
__global__ __maxnreg__(40) void transposed_cluster_kernel(
    int64_t first_block, const __grid_constant__ TransposedPlan plan, bool log) {
  using Tile = TransposedTile<T, kScales>;
  const auto slices = static_cast<int>(plan.slices);
  const auto slice = static_cast<int>(__clusterRelativeBlockRank());
  const Tile tile(plan, (first_block == 0 ? 0 : first_block / slices) + __clusterIdx().x, slice);
  const auto chunks_of = [&](int i) { return tile.spare() + tile.own_row(i) * slices; };
  await_previous_kernel();
  tile.fetch();
  tile.prefetch();
  const int chunks = plan.lines * Tile::kRows * slices;
  const Inbox inbox(reinterpret_cast<std::uint64_t*>(tile.spare() + chunks));
  inbox.open(chunks * int{sizeof(State<float>)});
  Tile::await();

  // A line has a lane for each slice.
  const bool has_slice = tile.lane() < slices;
  typename Tile::States states;
  tile.reduce(states);
#pragma unroll
  for (int i = 0; i < Tile::kRows; ++i)
    inbox.send(states[i], chunks_of(i) + slice, tile.lane(), has_slice);
  // Polling takes the instruction slots of other blocks, so one warp does it.
  if (warp_index() == 0) inbox.await_full();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Tile::kRows; ++i) {
    states[i] = merge<float>(tile.scope(), has_slice ? 1 : 0,
                             [&](int /*only*/) { return chunks_of(i)[tile.lane()]; });
  }
  tile.normalise(states, log);
}

}  // namespace

void launch_transposed(const RowLaunch& call, const TransposedPlan& plan) {
  const auto kernel = visit_narrow_dtype(call.problem.x.dtype, [&]<class T>(T /*element*/) {
    return plan.scorer.changes() ? transposed_cluster_kernel<T, true>
                                 : transposed_cluster_kernel<T, false>;
  });
  launch(kernel, call.queue, grid_of(plan), plan, call.problem.logs());
}

}  // namespace softfuse::cuda::sm90
