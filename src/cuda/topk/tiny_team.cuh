// The team of a row so short that one thread holds it in registers: see core/topk/ranked.h.
#pragma once

#include "core/topk/lone_team.h"
#include "cuda/topk/part.cuh"

namespace softfuse::cuda {

class TinyTeam : public LoneTeam {
 public:
  static constexpr int kLongestRow = 32;
  using Real = float;
  using One = OneValue;
  using Part = cuda::Part<float, GlobalFragment<kLongestRow, 1, RowKind::kOneAxis>>;

  __device__ __forceinline__ TinyTeam(const RankedProblem& problem, int64_t row)
      : row_(row), part_{{problem.entries, 0, static_cast<int>(problem.length())}, {}, 0} {
    const RowPlace place(problem, row);
    const auto seen = part_.fragment.within(place.visible);
    part_.visible = seen.held();
    if (problem.allowed.present()) part_.visible &= problem.allowed_from(place.allowed_offset, 0);
    seen.load(problem.x, place.x_offset, part_.ranked);
    hide_others<Part::kSize>(part_.visible, part_.ranked);
  }

  [[nodiscard]] __device__ int64_t row() const { return row_; }
  __device__ static One one() { return {}; }
  [[nodiscard]] __device__ const Part& read(int /*chunk*/) const { return part_; }

  template <class Wanted, class Visit>
  __device__ __forceinline__ void for_each_part(const Wanted& wanted, const Visit& visit) const {
    if (wanted(0)) visit(part_);
  }

  __device__ __forceinline__ static void sort(Entry<float>* items, int count) {
#pragma unroll 1
    for (int end = 1; end < count; ++end) {
      const Entry<float> item = items[end];
      int place = end;
      for (; place > 0 && items[place - 1] < item; --place) items[place] = items[place - 1];
      items[place] = item;
    }
  }

 private:
  int64_t row_;
  Part part_;
};

}  // namespace softfuse::cuda
