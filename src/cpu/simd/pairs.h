// Products on the bfloat16 instructions of x86, which only code for AVX-512 may call.
//
// A *pair* is two bfloat16 of neighbouring depth in the place of one float. A left operand has a
// row of pairs for each of its rows, and a right one has a column of them for each of its columns.
// Zeros fill up the depth to whole steps. With kSplit, each step has three planes, largest first.
#pragma once

#include "core/product.h"
#include "cpu/simd/engine.h"
#include "cpu/simd/fetcher.h"

namespace softfuse::cpu {

struct Pairs {
  float* data;
  std::ptrdiff_t pitch;
  // Some number is one that the instructions get wrong: a subnormal, which they take as 0, or with
  // kSplit any whose planes would be subnormal or infinite.
  bool is_irregular = false;
};

// From bfloat16 or float32, of which `lines` has one row for each row or column of the operand.
// Without kSplit, float32 is rounded.
void pack_left(Engine engine, const MatrixView& lines, Pairs& target);
void pack_right(Engine engine, const MatrixView& lines, Pairs& target);

// The product is added to the result, or replaces it, as far as a whole vector past `columns`.
struct PairProduct {
  float* result;
  std::ptrdiff_t pitch;
  Pairs left;
  Pairs right;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool adds;
};

// An entry's bits depend on its own row and column alone. kSplit needs regular operands.
void multiply_pairs(Engine engine, const PairProduct& product, Fetcher fetcher);

// result = rows * the transpose of `columns`, on AVX-512 BF16. Both are bfloat16 with contiguous
// rows. It adds in another order than the above.
void multiply_unpacked(float* result, std::ptrdiff_t pitch, const MatrixView& rows,
                       const MatrixView& columns);

}  // namespace softfuse::cpu
