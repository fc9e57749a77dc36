// What a block of the decoding kernel has to do, and the same block of the kernel that merges
// parts. A part can be as short as a few microseconds, so its addresses take few instructions.
#pragma once

#include "cuda/attention/decode_plan.h"

namespace softfuse::cuda {

struct RowSight {
  Span keys;
  bool has_bad_length;
};

__device__ __forceinline__ RowSight sight_of(const PagedProblem& problem, const DecodePlan& plan,
                                             RowPlace place) {
  if (problem.visible_keys.present()) return {problem.visible_keys.of(plan.index.at(place)), false};
  const Masking& masking = problem.masking;
  const int64_t length = masking.lengths.present()
                             ? masking.lengths.integer_at(plan.lengths.at(place))
                             : masking.total;
  return {masking.visible_to(place.query, clamped(length, 0, masking.total), problem.length()),
          problem.is_bad_length(length)};
}

class DecodeWork {
 public:
  // Neighbouring blocks take the same keys' heads, which often lie side by side.
  __device__ __forceinline__ DecodeWork(const PagedProblem& problem, const DecodePlan& plan,
                                        unsigned index)
      : problem_(problem),
        plan_(plan),
        index_(index),
        key_head_(take_digit(index, plan.key_heads)) {
    if (plan.is_listed) {
      tile_ = plan.list[index];
      return;
    }
    tile_.queries = static_cast<int>(problem.queries);
    tile_.first_row = kWarpRows * take_digit(index, plan.row_tiles(tile_.queries));
    tile_.parts = plan.most_parts;
    tile_.part = take_digit(index, tile_.parts);
    tile_.sequence = static_cast<int>(index);
    tile_.first_slot = tile_.sequence * plan.index.sequence * tile_.parts;
  }

  [[nodiscard]] __device__ bool is_end() const { return tile_.queries == 0; }
  [[nodiscard]] __device__ unsigned index() const { return index_; }
  [[nodiscard]] __device__ int part() const { return tile_.part; }
  [[nodiscard]] __device__ int parts() const { return tile_.parts; }
  [[nodiscard]] __device__ int sequence() const { return tile_.sequence; }
  [[nodiscard]] __device__ int key_head() const { return key_head_; }
  [[nodiscard]] __device__ int rows() const {
    return min(unit_rows() - tile_.first_row, kWarpRows);
  }

  // Of one of the block's rows. A row past the end is the last.
  [[nodiscard]] __device__ __forceinline__ RowPlace place_of(int row) const {
    unsigned head = tile_.first_row + min(row, rows() - 1);
    const int query = tile_.first_query + take_digit(head, tile_.queries);
    return {tile_.sequence, key_head_ * plan_.group + static_cast<int>(head), query};
  }

  [[nodiscard]] __device__ RowParts parts_of(int row) const {
    return {tile_.first_slot + (key_head_ * unit_rows() + tile_.first_row + row),
            int64_t{plan_.key_heads} * unit_rows(), tile_.parts};
  }
  [[nodiscard]] __device__ int64_t slot_of(int row) const {
    return tile_.parts > 1 ? parts_of(row).slot(tile_.part) : RowParts::kUnsplit;
  }

  [[nodiscard]] __device__ __forceinline__ MatrixView result(RowPlace place) const {
    return problem_.out.first.moved(plan_.out.at(place));
  }
  // Where this part of a row goes.
  [[nodiscard]] __device__ __forceinline__ MatrixView target(int row, Span columns) const {
    const MatrixView whole =
        tile_.parts == 1
            ? result(place_of(row))
            : MatrixView::dense(problem_.partial_out<float>(slot_of(row)), 1, problem_.width(), 0);
    return whole.columns_from(columns.first, static_cast<int>(columns.size()));
  }

 private:
  __device__ __forceinline__ static int take_digit(unsigned& number, unsigned base) {
    if (base == 1) return 0;
    const unsigned whole = number;
    number /= base;
    return static_cast<int>(whole - number * base);
  }

  [[nodiscard]] __device__ int unit_rows() const { return tile_.queries * plan_.group; }

  const PagedProblem& problem_;
  const DecodePlan& plan_;
  unsigned index_;
  int key_head_;
  DecodeTile tile_{};
};

// In most calls the grid has a block for each piece of work.
template <class Visit>
__device__ __forceinline__ void for_own_work(const PagedProblem& problem, const DecodePlan& plan,
                                             const Visit& visit) {
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < plan.tiles * plan.key_heads; index += gridDim.x) {
    const DecodeWork work(problem, plan, index);
    if (work.is_end()) return;
    visit(work);
  }
}

}  // namespace softfuse::cuda
