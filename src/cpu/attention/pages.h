// Finds a tile's keys or values in their pages, which have been checked.
#pragma once

#include <array>

#include "core/attention/pages.h"
#include "cpu/matmul/work_tiles.h"
#include "cpu/simd/row_list.h"

namespace softfuse::cpu {

// The rows of a tile of `keys`, which are all in `sight`.
class PagedRows {
 public:
  PagedRows(const PagedMatrix& source, Span keys, Span sight);

  [[nodiscard]] RowList list() const { return {starts_.data(), dtype_, count_, columns_}; }

 private:
  std::array<const std::byte*, kProductKeys + kListedAhead> starts_;
  DType dtype_;
  int64_t count_;
  int64_t columns_;
};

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
