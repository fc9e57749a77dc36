// Dropout in Hopper's attention. Philox takes as many instructions as the softmax, so a warpgroup
// of its own runs it ahead of the consumers. It leaves a bit for each entry that is kept, in the
// order of their registers.
#pragma once

#include "cuda/attention/tiles_sm90.cuh"

namespace softfuse::cuda::sm90 {

// With a seed that the compiler can keep in the warp's own registers. Attention's rows are in
// logical order, so dropout counts them as they are.
__device__ inline RowDropout warps_dropout(const ScoreSource& problem) {
  RowDropout dropout = problem.dropout_of(0);
  dropout.seed = __shfl_sync(~0U, dropout.seed, 0);
  return dropout;
}

// For the forward pass, in which a consumer's slots are keys.
struct KeptByRow {
  uint4 rows[kWarpgroup];  // A word for each thread of a quad.

  // A block of draws has a pair for each of those threads.
  template <int kKeys>
  __device__ __forceinline__ static uint4 draw(const RowDropout& dropout, int first) {
    unsigned words[kQuad] = {};
#pragma unroll 2
    for (int key = kKeys - kDrawsPerBlock; key >= 0; key -= kDrawsPerBlock) {
      const Draws draws = dropout.block_at(first + key);
#pragma unroll
      for (int i = kDrawsPerBlock - 1; i >= 0; --i) {
        words[i / 2] = words[i / 2] << 1U | (draws.is_below(i, dropout.threshold) ? 0 : 1);
      }
    }
    return {words[0], words[1], words[2], words[3]};
  }

  [[nodiscard]] __device__ __forceinline__ SlotBits own(int warps_first) const {
    const unsigned* first = &rows[warps_first].x + lane_index();
    return {first[0], first[kWarpSize]};
  }
};
static_assert(sizeof(KeptByRow) == kKeptBytes);

// For the backward pass, in which they are queries. A lane draws for one, and a vote transposes.
template <int kRows, int kKeys>
class alignas(kVectorBytes) KeptByKey {
 public:
  // For the `warp`th of a warpgroup. `dropout` is that of the tile's first row.
  __device__ __forceinline__ void draw(RowDropout dropout, int first, int warp) {
    constexpr int kShare = kKeys * kWords / kWarpsInGroup;
    const int word = warp % kWords;
    const int bit = word * kWarpSize + lane_index();
    dropout.row += bit % kBits / 2 * 8 + bit / kBits * 2 + bit % 2;
    const int begin = warp / kWords * kShare;
#pragma unroll 2
    for (int done = 0; done < kShare; done += kDrawsPerBlock) {
      const Draws draws = dropout.block_at(first + begin + done);
      const auto vote = [&](int i) {
        return __ballot_sync(~0U, static_cast<int>(!draws.is_below(i, dropout.threshold)));
      };
#pragma unroll
      for (int i = 0; i < kDrawsPerBlock; i += 4) {
        const uint4 votes{vote(i), vote(i + 1), vote(i + 2), vote(i + 3)};
        if (lane_index() == 0) *reinterpret_cast<uint4*>(&words_[word][begin + done + i]) = votes;
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ SlotBits own(int warps_first, unsigned lane) const {
    const unsigned bit = lane % kQuad * kBits;
    const unsigned* first = &words_[bit / kWarpSize][warps_first + lane / kQuad];
    return {first[0] >> bit % kWarpSize, first[8] >> bit % kWarpSize};
  }

 private:
  static constexpr int kBits = std::bit_ceil<unsigned>(kRows / kQuad);  // For each thread and key.
  static constexpr int kWords = kQuad * kBits / kWarpSize;

  unsigned words_[kWords][kKeys + 8];  // The padding spreads a quad over the banks.
};

}  // namespace softfuse::cuda::sm90
