#include "cpu/attention/pages.h"

#include <algorithm>
#include <cstring>

namespace softfuse::cpu {
namespace {

template <class Float8>
void widen_row(const std::byte* start, const MatrixView& slot, BFloat16* target) {
  static const auto kWidened = [] {
    std::array<BFloat16, 256> all{};
    for (unsigned bits = 0; bits < all.size(); ++bits) {
      const float value = widen(Float8{static_cast<std::uint8_t>(bits)});
      all[bits].bits = static_cast<std::uint16_t>(with_bits<std::uint32_t>(value) >> 16U);
    }
    return all;
  }();
  for (int64_t i = 0; i < slot.columns; ++i)
    target[i] = kWidened[std::to_integer<std::size_t>(start[i * slot.column_step])];
}

void gather_row(const std::byte* start, const MatrixView& slot, std::byte* target) {
  if (is_float8(slot.dtype)) {
    (slot.dtype == DType::kFloat8E4M3
         ? widen_row<Float8E4M3>
         : widen_row<Float8E5M2>)(start, slot, reinterpret_cast<BFloat16*>(target));
    return;
  }
  const int64_t bytes = size_of(slot.dtype);
  const int64_t run = slot.column_step == 1 ? slot.columns : 1;
  for (int64_t i = 0; i < slot.columns; i += run)
    std::memcpy(target + i * bytes, start + i * slot.column_step * bytes, run * bytes);
}

}  // namespace

void PagedRows::list(const PagedMatrix& source, Span keys, Span sight) {
  dtype_ = source.first_slot.dtype;
  count_ = keys.size();
  columns_ = source.first_slot.columns;
  if (count_ == 0) return;
  const PagePool& pool = source.pool;
  const int64_t slot_bytes = pool.slot_step * size_of(dtype_);
  const int64_t last = std::min(keys.last + kListedAhead, sight.last);
  for (int64_t key = keys.first; key < last;) {
    const std::byte* start = source.row(key).data;
    const int64_t run = std::min(pool.size - key % pool.size, last - key);
    for (int64_t i = 0; i < run; ++i) starts_[key - keys.first + i] = start + i * slot_bytes;
    key += run;
  }
}

bool decodes(const PagedProblem& problem, const MatmulWorkTile& work_tile) {
  // Without a table, there may be a backward pass, which has to agree on the scores.
  return problem.has_table() && problem.k.first.column_step == 1 &&
         problem.v.first.column_step == 1 && !is_float8(problem.k.first.dtype) &&
         overlap(work_tile.rows, {0, problem.height()}).size() <= kFewQueries;
}

int64_t largest_bundle(const PagedProblem& problem) {
  return problem.has_table() ? std::min<int64_t>(problem.heads(), kLargestBundle) : 1;
}

int64_t bundle_for(const PagedProblem& problem, int team) {
  constexpr int kBundlesPerThread = 2;  // Sequences differ in length.
  const int64_t matrices =
      problem.batch.count / (problem.packing.present() ? 1 : problem.sequences());
  int64_t bundle =
      std::clamp<int64_t>(problem.work_tiles() / (team == 1 ? 1 : kBundlesPerThread * team), 1,
                          largest_bundle(problem));
  while (matrices % bundle != 0) --bundle;
  return bundle;
}

MatrixView gather_pages(const PagedMatrix& source, Span keys, Span sight, std::byte* scratch) {
  const MatrixView& slot = source.first_slot;
  const DType dtype = is_float8(slot.dtype) ? DType::kBFloat16 : slot.dtype;
  const int64_t row_bytes = slot.columns * size_of(dtype);
  const Span seen = overlap(keys, sight);
  if (seen.size() < keys.size()) std::memset(scratch, 0, keys.size() * row_bytes);
  PagedRows rows;
  rows.list(source, seen, sight);
  for (int64_t row = 0; row < seen.size(); ++row)
    gather_row(*rows.of({row, row + 1}).starts, slot,
               scratch + (seen.first - keys.first + row) * row_bytes);
  return {scratch, dtype, keys.size(), slot.columns, slot.columns, 1};
}

PagedProblem with_listed_tiles(PagedProblem problem, std::byte* memory) {
  if (!problem.packing.present()) return problem;
  const Offsets& offsets = problem.packing.queries;
  problem.listed_tiles = reinterpret_cast<RowTile*>(memory);
  problem.row_tiles = 0;
  for (int64_t i = 0, first = 0; i <= offsets.count; ++i) {
    const Span tokens{first, i < offsets.count ? offsets[i] : offsets.tokens};
    problem.list_tiles(problem.packing.nearest_sequence(i - 1), tokens,
                       problem.listed_tiles + problem.row_tiles);
    problem.row_tiles += ceil_div(tokens.size(), problem.tiling.rows);
    first = tokens.last;
  }
  return problem;
}

}  // namespace softfuse::cpu
