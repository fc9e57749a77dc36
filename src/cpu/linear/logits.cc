#include "cpu/linear/logits.h"

#include "cpu/isa.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear/logits.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/few_rows-inl.h"
#include "cpu/simd/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

// A copy pays only for a left operand that meets many strips.
template <class Real>
Left<Real> left_from(const MatrixView& x, int64_t classes, const Tile<Real>& copy) {
  if (x.dtype == dtype_of<Real>() && x.column_step == 1 && classes <= 4 * kStripColumns<Real>) {
    return {reinterpret_cast<const Real*>(x.data), x.row_step, 1};
  }
  copy.load(x.is_transposed() ? x.transposed() : x);
  return x.is_transposed() ? Left<Real>::transposed(copy) : Left<Real>::of(copy);
}

// `chain` products are added up at a time.
template <class Real>
HWY_INLINE void multiply_rows(Tile<Real> result, Left<Real> left, const Tile<Real>& strip,
                              int64_t rows, const MatrixView& source, int64_t chain) {
  for (int64_t done = 0; done < source.rows; done += chain, left.data += chain * left.depth_step) {
    const int64_t depth = std::min(source.rows - done, chain);
    if (rows >= kBlockRows && source.columns > kStripColumns<Real> - kLanes<Real>) {
      multiply_block<true, kBlockRows, kBlockVectors>(result.data, result.pitch, left, strip[done],
                                                      strip.pitch, depth);
    } else {
      multiply_add(result, left, strip.from(done, 0), std::min<int64_t>(rows, kBlockRows),
                   source.columns, depth);
    }
  }
}

template <class Real>
void multiply_in_strips(const Tile<Real>& result, const MatrixView& x, const MatrixView& weight,
                        int64_t chain, std::byte* scratch) {
  const int64_t depth = std::min<int64_t>(x.columns, kProductKeys);
  const Tile<Real> copy(scratch, x.is_transposed() ? depth : x.rows,
                        x.is_transposed() ? x.rows : depth);
  const Strip<Real> strip(scratch, depth);
  const auto strip_at = [&](int64_t feature, int64_t column) {
    return weight.transposed().cut({feature, feature + depth},
                                   {column, column + kStripColumns<Real>});
  };
  for (int64_t feature = 0; feature < x.columns; feature += depth) {
    const Left<Real> left =
        left_from(x.cut({0, x.rows}, {feature, feature + depth}), weight.rows, copy);
    for (int64_t column = 0; column < weight.rows; column += kStripColumns<Real>) {
      const MatrixView source = strip_at(feature, column);
      strip.load(source);
      const int64_t next = column + kStripColumns<Real>;
      StripFetcher fetcher(
          next < weight.rows ? strip_at(feature, next) : strip_at(feature + depth, 0),
          ceil_div(x.rows, kBlockRows));
      for (int64_t row = 0; row < x.rows; row += kBlockRows) {
        fetcher.take_turn();
        multiply_rows(result.from(row, column),
                      {left.data + row * left.row_step, left.row_step, left.depth_step},
                      strip.tile(), x.rows - row, source, chain);
      }
    }
  }
}

template <class Real>
void stream_weight(const Tile<Real>& result, const MatrixView& x, const MatrixView& weight,
                   std::byte* scratch) {
  const int64_t depth = std::min<int64_t>(x.columns, kStreamedFeatures);
  const Tile<Real> factors(scratch, x.rows, depth);
  for (int64_t feature = 0; feature < x.columns; feature += depth) {
    const Span features{feature, feature + depth};
    factors.load(x.cut({0, x.rows}, features));
    multiply_few_rows(result, factors, x.rows, weight.cut({0, weight.rows}, features));
  }
}

// Adds to each row its line of an array, which is `offset_of_row(i)` into that.
template <class Real, class OffsetOfRow>
HWY_INLINE void add_to_rows(const Tile<Real>& result, int64_t rows, const Matrix& array,
                            Span classes, const OffsetOfRow& offset_of_row) {
  const auto count = static_cast<int>(classes.size());
  const int64_t step = array.entries.step[0];
  alignas(kCacheLine) Real terms[kTileClasses];
  std::fill(terms + count, terms + round_up(count, kLanes<Real>), Real{0});
  for (int64_t row = 0, loaded = 0; row < rows; ++row) {
    if (const int64_t offset = offset_of_row(row); row == 0 || offset != loaded) {
      gather(Line::of(array, offset + classes.first * step, step), terms, count);
      loaded = offset;
    }
    Real* own = result[row];
    for (int i = 0; i < count; i += kLanes<Real>) {
      store<Real>(hn::Add(load<Real>(own + i), load<Real>(terms + i)), own + i);
    }
  }
}

template <class Real>
void fill_tile(const LogitTile& tile, const LinearWorkTile& work_tile, Span classes,
               std::byte* scratch) {
  // The error of many rows evens out. That of a few must be small in each.
  constexpr int kManyRows = 64;
  constexpr int kShortChain = 64;
  const Logits& logits = tile.logits();
  const MatrixView x = logits.x.cut(work_tile.rows, work_tile.features);
  const MatrixView weight = logits.weight.cut(classes, work_tile.features);
  const Tile<Real> result(scratch, tile.rows(), tile.classes());
  result.clear(x.rows);
  if (tile.streams_weight()) {
    stream_weight(result, x, weight, scratch);
  } else {
    const int64_t chain = logits.height() < kManyRows && !logits.is_invariant
                              ? kShortChain
                              : longest_chain(logits.features());
    multiply_in_strips(result, x, weight, chain, scratch);
  }
  if (work_tile.part > 0) return;
  if (logits.bias.present())
    add_to_rows(result, x.rows, logits.bias, classes, [](int64_t) { return 0; });
  if (logits.residual.present()) {
    add_to_rows(result, x.rows, logits.residual, classes, [&](int64_t row) {
      return logits.residual.offset(tile.all_rows(), work_tile.rows.first + row);
    });
  }
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

constexpr int kWidestStripBytes = 256;

// The size of nearly equal pieces, which are at most about `most`.
int piece_of(int64_t whole, int64_t most, int multiple) {
  return static_cast<int>(round_up(ceil_div(whole, ceil_div(whole, most)), multiple));
}

}  // namespace

Tiling tiling_of(const Logits& logits) {
  constexpr int kFewestClasses = 128;
  constexpr int kFewestRows = 48;
  constexpr int kSlots = 2 * kFewestLinearWorkTiles;
  const int64_t row_tiles = std::min<int64_t>(ceil_div(logits.height(), kProductRows), kSlots);
  const int classes =
      piece_of(logits.classes(),
               std::clamp<int64_t>(logits.classes() * row_tiles / kFewestLinearWorkTiles,
                                   kFewestClasses, kTileClasses),
               kCacheLine);
  const auto row_pieces =
      ceil_div<int64_t>(kFewestLinearWorkTiles, ceil_div(logits.classes(), classes));
  const int64_t rows =
      std::clamp<int64_t>(ceil_div(logits.height(), row_pieces), kFewestRows, kProductRows);
  return {.rows = piece_of(logits.height(), rows, 6),
          .keys = kProductKeys,
          .columns = classes,
          .slots = kSlots};
}

LogitTile::LogitTile(const Logits& logits, const Extent& all_rows, bool wide)
    : logits_(logits),
      all_rows_(all_rows),
      size_(wide ? sizeof(double) : sizeof(float)),
      rows_(std::min<int64_t>(logits.height(), logits.tiling.rows)),
      classes_(std::min<int64_t>({logits.classes(), logits.tiling.columns, kTileClasses})) {}

int64_t LogitTile::bytes() const {
  const auto tile = [&](int64_t rows, int64_t columns) {
    return rows * tile_row_bytes(columns, size_);
  };
  if (streams_weight()) {
    return tile(rows_, classes_) +
           tile(rows_, std::min<int64_t>(logits_.features(), kStreamedFeatures));
  }
  const int64_t depth = std::min<int64_t>(logits_.features(), kProductKeys);
  return tile(rows_, classes_) + std::max(tile(rows_, depth), tile(depth, rows_)) +
         tile(depth, kWidestStripBytes / size_) + tile(kCacheLine / size_, depth);
}

int LogitTile::team(int threads) const {
  constexpr double kFeaturesPerEntry = 16;  // That take as long as a score's softmax.
  constexpr double kRowsPerFetch = 16;      // That take as long as reading the weight.
  const double work = (static_cast<double>(logits_.height()) + kRowsPerFetch) *
                      (logits_.classes() + 16) * (1 + logits_.features() / kFeaturesPerEntry);
  return team_of(threads, logits_.work_tiles(), work);
}

bool LogitTile::streams_weight() const {
  constexpr int kMostDottedRows = 8;  // Dot products are also the most exact, as few rows need.
  constexpr int kMostRows = 4;
  const MatrixView& weight = logits_.weight;
  if (logits_.is_invariant) return false;
  if (weight.column_step == 1) return logits_.height() <= kMostDottedRows;
  return weight.row_step == 1 && logits_.height() <= kMostRows;
}

void LogitTile::fill(const LinearWorkTile& work_tile, Span classes, std::byte* scratch) const {
  (size_ == sizeof(double)
       ? SOFTFUSE_DISPATCH(fill_tile<double>)
       : SOFTFUSE_DISPATCH(fill_tile<float>))(*this, work_tile, classes, scratch);
}

}  // namespace softfuse::cpu
#endif
