// Finds a tile's keys or values in their pages, which have been checked.
#pragma once

#include <array>

#include "core/attention/pages.h"
#include "cpu/matmul/work_tiles.h"
#include "cpu/simd/row_list.h"

namespace softfuse::cpu {

// Where the rows of a tile lie.
class PagedRows {
 public:
  // All of the `keys` are in `sight`.
  void list(const PagedMatrix& source, Span keys, Span sight);

  // What there is of these rows of the tile.
  [[nodiscard]] RowList of(Span rows) const {
    return {starts_.data() + rows.first, dtype_, overlap(rows, {0, count_}).size(), columns_};
  }

 private:
  std::array<const std::byte*, kProductKeys + kListedAhead> starts_{};
  DType dtype_{};
  int64_t count_ = 0;
  int64_t columns_ = 0;
};

// Whether a work tile reads its pages where they lie.
bool decodes(const PagedProblem& problem, const MatmulWorkTile& work_tile);

inline TileSizes decoding_sizes(const MatmulSource& problem) {
  TileSizes sizes(problem);
  sizes.engine = Engine::kFma;
  sizes.rows = std::min<int64_t>(sizes.rows, kFewQueries);
  return sizes;
}

// A *bundle* is neighbouring matrices of one sequence, which a thread decodes together.
inline constexpr int kLargestBundle = 16;
int64_t largest_bundle(const PagedProblem& problem);
int64_t bundle_for(const PagedProblem& problem, int team);

// The scratch memory of gather_pages() for a tile of so many columns.
inline int64_t gathered_bytes(const AttentionProblem& /*dense*/, int64_t /*columns*/) { return 0; }
inline int64_t gathered_bytes(const PagedProblem& problem, int64_t columns) {
  const TileSizes sizes(problem);
  return sizes.bytes(sizes.keys, columns);
}

// Returns those `keys` as a dense matrix in `scratch`, in their own type, or bfloat16 for float8.
// The ones that are out of `sight` are zeros, and their pages are not looked up.
MatrixView gather_pages(const PagedMatrix& source, Span keys, Span sight, std::byte* scratch);

// Lists the tiles of packed queries in `memory`, which has list_bytes().
inline int64_t list_bytes(const PagedProblem& problem) {
  return problem.packing.present() ? problem.row_tiles * int64_t{sizeof(RowTile)} : 0;
}
PagedProblem with_listed_tiles(PagedProblem problem, std::byte* memory);

}  // namespace softfuse::cpu
