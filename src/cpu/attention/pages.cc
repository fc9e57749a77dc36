#include "cpu/attention/pages.h"

#include <algorithm>
#include <cstring>

namespace softfuse::cpu {

PagedRows::PagedRows(const PagedMatrix& source, Span keys, Span sight)
    : starts_(),
      dtype_(source.first_slot.dtype),
      count_(keys.size()),
      columns_(source.first_slot.columns) {
  const PagePool& pool = source.pool;
  const int64_t last = std::min(keys.last + kLinesAtOnce, sight.last);
  for (int64_t key = keys.first; key < last;) {
    const std::byte* start = source.row(key).data;
    const int64_t run = std::min(pool.size - key % pool.size, last - key);
    for (int64_t i = 0; i < run; ++i, ++key)
      starts_[key - keys.first] = start + i * pool.slot_step * size_of(dtype_);
  }
}

MatrixView gather_pages(const PagedMatrix& source, Span keys, Span sight, std::byte* scratch) {
  const MatrixView& slot = source.first_slot;
  const int64_t bytes = size_of(slot.dtype);
  const int64_t run = slot.column_step == 1 ? slot.columns : 1;
  const Span seen = overlap(keys, sight);
  if (seen.size() < keys.size()) std::memset(scratch, 0, keys.size() * slot.columns * bytes);
  const PagedRows rows(source, seen, sight);
  for (int64_t row = 0; row < seen.size(); ++row) {
    std::byte* target = scratch + (seen.first - keys.first + row) * slot.columns * bytes;
    const std::byte* start = rows.list().starts[row];
    for (int64_t i = 0; i < slot.columns; i += run)
      std::memcpy(target + i * bytes, start + i * slot.column_step * bytes, run * bytes);
  }
  return {scratch, slot.dtype, keys.size(), slot.columns, slot.columns, 1};
}

}  // namespace softfuse::cpu
