#include "cpu/linear/logits.h"

#include "cpu/isa.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear/logits.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/simd/few_rows-inl.h"
#include "cpu/simd/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

int64_t chain_of(const Logits& logits) {
  constexpr int kShortChain = 64;
  return logits.height() < kManyRows && !logits.is_invariant ? kShortChain
                                                             : longest_chain(logits.features());
}

// A tile of x is loaded once for each stretch of features, and the weight passes by in strips. With
// that on the left, the result is transposed. Returns false if it meets what cannot be split.
template <class Real>
bool multiply_in_strips(const LogitTile& tile, Engine engine, const Tile<Real>& result,
                        const MatrixView& x, const MatrixView& weight, std::byte* scratch) {
  const bool swaps = tile.has_weight_on_left();
  const int64_t depth = std::min(x.columns, tile.strip_depth());
  const int64_t width =
      engine == Engine::kFma && !swaps ? kStripColumns<Real> : tile.strip_classes();
  const EngineScope scope(engine);
  LeftTile<Real> left(scratch, engine, swaps ? width : x.rows, depth);
  RightTile<Real> right(scratch, engine, depth, swaps ? x.rows : width);
  const auto load = [&](const MatrixView& lines, bool on_left) HWY_ATTR {
    if (!on_left) {
      right.load(lines.transposed());
      return;
    }
    // A copy pays only for a left operand that meets many strips.
    const bool borrows = lines.dtype == dtype_of<Real>() && lines.column_step == 1 &&
                         (swaps || weight.rows <= 4 * width);
    borrows ? left.borrow(lines) : left.load_in_order(lines);
  };
  const auto strip_at = [&](int64_t feature, int64_t first) {
    return weight.cut({first, first + width}, {feature, feature + depth});
  };
  for (int64_t feature = 0; feature < x.columns; feature += depth) {
    load(x.cut({0, x.rows}, {feature, feature + depth}), !swaps);
    for (int64_t first = 0; first < weight.rows; first += width) {
      const MatrixView strip = strip_at(feature, first);
      load(strip, swaps);
      if (engine == Engine::kSplit && (left.is_irregular() || right.is_irregular())) return false;
      const GemmOptions options{
          .adds = feature > 0,
          .chain = chain_of(tile.logits()),
          .fetcher = Fetcher(first + width < weight.rows ? strip_at(feature, first + width)
                                                         : strip_at(feature + depth, 0))};
      if (swaps) {
        multiply(result.from(first, 0), left, right, strip.rows, x.rows, strip.columns, options);
      } else {
        multiply(result.from(0, first), left, right, x.rows, strip.rows, strip.columns, options);
      }
    }
  }
  return true;
}

template <class Real>
void multiply_many_rows(const LogitTile& tile, const Tile<Real>& result, const MatrixView& x,
                        const MatrixView& weight, std::byte* scratch) {
  const bool swaps = tile.has_weight_on_left();
  const Tile<Real> sums = swaps ? Tile<Real>(scratch, weight.rows, x.rows) : result;
  if (!multiply_in_strips(tile, tile.engine(), sums, x, weight, scratch)) {
    multiply_in_strips(tile, Engine::kFma, sums, x, weight, scratch);
  }
  if (swaps)
    load_transposed(result, sums.view(weight.rows, x.rows), {scratch, kLanes<Real>, x.rows});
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
  const Logits& logits = tile.logits();
  const MatrixView x = logits.x.cut(work_tile.rows, work_tile.features);
  const MatrixView weight = logits.weight.cut(classes, work_tile.features);
  const Tile<Real> result(scratch, tile.rows(), tile.classes());
  if (tile.streams_weight() || x.columns == 0) {
    result.clear(x.rows);
    stream_weight(result, x, weight, scratch);
  } else {
    multiply_many_rows(tile, result, x, weight, scratch);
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
// With no more rows or classes, copying the other operand takes a good share of the time.
constexpr int kFewLines = 128;

// The size of nearly equal pieces, which are at most about `most`.
int piece_of(int64_t whole, int64_t most, int multiple) {
  return static_cast<int>(round_up(ceil_div(whole, ceil_div(whole, most)), multiple));
}

}  // namespace

Engine engine_of(const Logits& logits, bool wide, bool in_order) {
  const bool is_large = in_order ? logits.height() >= kManyRows
                                 : std::min(logits.height(), logits.classes()) > kFewLines;
  const bool may_split = is_large && !logits.is_invariant && logits.features() >= 2 * kPairStep;
  return logits.x.dtype == logits.weight.dtype ? engine_for(logits.x.dtype, wide, may_split)
                                               : Engine::kFma;
}

Tiling tiling_of(const Logits& logits, Engine engine, bool has_parts) {
  constexpr int kFeaturesPerPart = 4096;
  constexpr int kMostParts = 4;
  const int64_t fewest =
      kFewestLinearWorkTiles /
      (has_parts ? std::clamp<int64_t>(logits.features() / kFeaturesPerPart, 1, kMostParts) : 1);
  const bool on_amx = engine >= Engine::kAmx;
  const int most_rows = on_amx ? 8 * kAmxBlock : kProductRows;
  constexpr int kFewestClasses = 128;
  constexpr int kFewestRows = 48;
  constexpr int kSlots = 2 * kFewestLinearWorkTiles;
  const int64_t row_tiles = std::min<int64_t>(ceil_div(logits.height(), most_rows), kSlots);
  const int classes = piece_of(
      logits.classes(),
      std::clamp<int64_t>(logits.classes() * row_tiles / fewest, kFewestClasses, kTileClasses),
      kCacheLine);
  const auto row_pieces = ceil_div(fewest, ceil_div(logits.classes(), classes));
  const int64_t rows =
      std::clamp<int64_t>(ceil_div(logits.height(), row_pieces), kFewestRows, most_rows);
  // Whole blocks, or whole vectors where the weight may be on the left.
  const int block = logits.height() <= kFewLines ? 16 : 6;
  return {.rows = piece_of(logits.height(), rows, on_amx ? kAmxBlock : block),
          .keys = kProductKeys,
          .columns = classes,
          .slots = kSlots};
}

LogitTile::LogitTile(const Logits& logits, const Extent& all_rows, bool wide, bool in_order)
    : logits_(logits),
      all_rows_(all_rows),
      in_order_(in_order),
      engine_(engine_of(logits, wide, in_order)),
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
  const int64_t depth = std::min(logits_.features(), strip_depth());
  if (has_weight_on_left()) {
    return tile(rows_, classes_) + tile(classes_, rows_) +
           left_bytes(engine_, strip_classes(), depth, size_) +
           right_bytes(engine_, depth, rows_, size_);
  }
  return tile(rows_, classes_) + left_bytes(engine_, rows_, depth, size_) +
         right_bytes(engine_, depth, strip_classes(), size_);
}

// On the left, a strip is long runs of a few rows, which memory serves best.
int64_t LogitTile::strip_depth() const {
  if (has_weight_on_left())
    return logits_.height() <= kFewLines / 2 ? 4 * kProductKeys : 2 * kProductKeys;
  return engine_ >= Engine::kAmx ? 2 * kProductKeys : kProductKeys;
}

int64_t LogitTile::strip_classes() const {
  return has_weight_on_left() ? band_rows_for(engine_) : kWidestStripBytes / size_;
}

int LogitTile::team(int threads) const {
  constexpr double kFeaturesPerEntry = 16;  // That take as long as a score's softmax.
  constexpr double kRowsPerFetch = 16;      // That take as long as reading the weight.
  const double work = (static_cast<double>(logits_.height()) + kRowsPerFetch) *
                      (logits_.classes() + 16) * (1 + logits_.features() / kFeaturesPerEntry);
  return team_of(threads, logits_.work_tiles(), work);
}

bool LogitTile::streams_weight() const {
  // Dot products are also the most exact, as few rows need. Pairs catch up with them sooner.
  const int beside_pairs = engine_ == Engine::kAmx ? 3 : 5;
  const int most_dotted = engine_ == Engine::kFma ? 8 : beside_pairs;
  constexpr int kMostRows = 4;
  const MatrixView& weight = logits_.weight;
  if (logits_.is_invariant) return false;
  if (weight.column_step == 1) return logits_.height() <= most_dotted;
  return weight.row_step == 1 && logits_.height() <= kMostRows;
}

// A left operand needs no transpose, and a small result costs less to transpose than the weight.
bool LogitTile::has_weight_on_left() const {
  // Live rows are not known when the scratch memory is sized.
  return !logits_.is_invariant && !in_order_ && !logits_.live.present() &&
         logits_.weight.column_step == 1 && logits_.height() <= kFewLines &&
         4 * logits_.height() <= std::min(logits_.features(), logits_.classes());
}

void LogitTile::fill(const LinearWorkTile& work_tile, Span classes, std::byte* scratch) const {
  (size_ == sizeof(double)
       ? SOFTFUSE_DISPATCH(fill_tile<double>)
       : SOFTFUSE_DISPATCH(fill_tile<float>))(*this, work_tile, classes, scratch);
}

}  // namespace softfuse::cpu
#endif
