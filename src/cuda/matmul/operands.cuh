// What a work tile of softmax_matmul's portable forward kernels reads.
#pragma once

#include "cuda/matmul/score_tile.cuh"

namespace softfuse::cuda {

template <class T>
struct WorkTileOperands {
  Span keys;
  MatrixView a;
  MatrixView v;

  __device__ __forceinline__ WorkTileOperands(const MatmulProblem& problem,
                                              const MatmulWorkTile& work_tile)
      : keys(problem.keys_for(work_tile, keys_in_warp(problem, work_tile.matrix, work_tile.rows),
                              kDepth<T>)),
        a(operand<T>(problem.a, problem.batch, work_tile.matrix)
              .cut(work_tile.rows, {0, keys.last})),
        v(operand<T>(problem.v, problem.batch, work_tile.matrix)
              .cut({0, keys.last}, work_tile.columns)) {}
};

}  // namespace softfuse::cuda
