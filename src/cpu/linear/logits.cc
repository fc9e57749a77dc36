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

// A tile of x is loaded once for each stretch of features, unless it is held, and the weight passes
// by in strips. With that on the left, the result is transposed.
template <class Real>
class Strips {
 public:
  Strips(const LogitTile& tile, Engine engine, const MatrixView& x, const MatrixView& weight,
         std::byte* scratch)
      : tile_(tile),
        x_(x),
        weight_(weight),
        swaps_(tile.has_weight_on_left()),
        depth_(std::min(x.columns, tile.strip_depth())),
        width_(engine == Engine::kFma && !swaps_ ? kStripColumns<Real> : tile.strip_classes()),
        left_(scratch, engine, swaps_ ? width_ : x.rows, tile.holds_x() ? x.columns : depth_),
        right_(scratch, engine, depth_, swaps_ ? x.rows : width_) {}

  void hold_x(HeldTile& held) {
    if (held.data == x_.data && held.rows == x_.rows && held.features == x_.columns) {
      swaps_ ? right_.resume(held.is_irregular) : left_.resume(x_.columns, held.is_irregular);
      return;
    }
    load(x_, !swaps_);
    held = {x_.data, x_.rows, x_.columns, swaps_ ? right_.is_irregular() : left_.is_irregular()};
  }

  // Meanwhile, `out` is fetched. Returns false if it meets what cannot be split.
  bool multiply_into(const Tile<Real>& result, Span classes, const MatrixView& out) {
    const int64_t strips = ceil_div(classes.size(), width_);
    for (int64_t feature = 0; feature < x_.columns; feature += depth_) {
      if (!tile_.holds_x()) load(x_.cut({0, x_.rows}, {feature, feature + depth_}), !swaps_);
      const bool is_last = feature + depth_ >= x_.columns;
      const MatrixView after =
          is_last ? strip_at(0, classes.last) : strip_at(feature + depth_, classes.first);
      for (int64_t i = 0; i < strips; ++i) {
        const int64_t first = i * width_;
        const MatrixView strip = strip_at(feature, classes.first + first);
        load(strip, swaps_);
        if (left_.engine() == Engine::kSplit && (left_.is_irregular() || right_.is_irregular()))
          return false;
        GemmOptions options{.adds = feature > 0, .chain = chain_of(tile_.logits())};
        options.fetcher.operand = MatrixFetcher(
            i + 1 < strips ? strip_at(feature, classes.first + first + width_) : after);
        if (is_last && out.rows > 0)
          options.fetcher.target =
              MatrixFetcher(out.cut(share_of({0, out.rows}, i, strips), {0, out.columns}));
        if (swaps_) {
          multiply(result.from(first, 0), left_, right_, strip.rows, x_.rows, strip.columns,
                   options);
        } else {
          multiply(result.from(0, first), left_.from(0, tile_.holds_x() ? feature : 0), right_,
                   x_.rows, strip.rows, strip.columns, options);
        }
      }
    }
    return true;
  }

 private:
  [[nodiscard]] MatrixView strip_at(int64_t feature, int64_t first) const {
    const int64_t end = (first / tile_.classes() + 1) * tile_.classes();
    return weight_.cut({first, std::min(first + width_, end)}, {feature, feature + depth_});
  }

  void load(const MatrixView& lines, bool on_left) {
    if (!on_left) {
      right_.load(lines.transposed());
      return;
    }
    // A copy pays only for a left operand that meets many strips.
    const bool borrows = lines.dtype == dtype_of<Real>() && lines.column_step == 1 &&
                         (swaps_ || weight_.rows <= 4 * width_);
    borrows ? left_.borrow(lines) : left_.load_in_order(lines);
  }

  const LogitTile& tile_;
  MatrixView x_;
  MatrixView weight_;
  bool swaps_;
  int64_t depth_;
  int64_t width_;
  LeftTile<Real> left_;
  RightTile<Real> right_;
};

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
void finish(const LogitTile& tile, const Tile<Real>& result, const LinearWorkTile& part,
            const TileEpilogue& epilogue) {
  const Logits& logits = tile.logits();
  if (part.part == 0 && logits.bias.present())
    add_to_rows(result, part.rows.size(), logits.bias, part.classes, [](int64_t) { return 0; });
  if (part.part == 0 && logits.residual.present()) {
    add_to_rows(result, part.rows.size(), logits.residual, part.classes, [&](int64_t row) {
      return logits.residual.offset(tile.all_rows(), part.rows.first + row);
    });
  }
  epilogue.call(epilogue.visit, part);
}

template <class Real>
void pour_tiles(const LogitTile& tile, const LinearWorkTile& work_tile, std::byte* scratch,
                HeldTile& held, const TileEpilogue& epilogue) {
  const MatrixView x = tile.logits().x.cut(work_tile.rows, work_tile.features);
  const MatrixView weight = tile.logits().weight.cut(work_tile.classes, work_tile.features);
  const Tile<Real> result(scratch, tile.rows(), tile.classes());
  const auto for_each_part = [&](const auto& fill) HWY_ATTR {
    LinearWorkTile part = work_tile;
    for (int64_t first = 0; first < weight.rows; first += tile.classes()) {
      const Span own = overlap({0, weight.rows}, {first, first + tile.classes()});
      part.classes = {work_tile.classes.first + own.first, work_tile.classes.first + own.last};
      fill(own,
           epilogue.out.data != nullptr ? epilogue.out.cut(part.rows, part.classes) : MatrixView{});
      finish(tile, result, part, epilogue);
    }
  };
  if (const bool is_unpacked = tile.is_unpacked();
      is_unpacked || tile.streams_weight() || x.columns == 0) {
    for_each_part([&](Span own, const MatrixView& /*out*/) HWY_ATTR {
      const MatrixView lines = weight.cut(own, {0, x.columns});
      result.clear(x.rows);
      if (!is_unpacked) {
        stream_weight(result, x, lines, scratch);
      } else if constexpr (kHasPairs<Real>) {
        multiply_unpacked(result.data, result.pitch, x, lines);
      }
    });
    return;
  }
  const EngineScope scope(tile.engine());
  const bool swaps = tile.has_weight_on_left();
  const Tile<Real> sums = swaps ? Tile<Real>(scratch, tile.classes(), x.rows) : result;
  const Tile<Real> spare(scratch, swaps ? kLanes<Real> : 0, x.rows);
  Strips<Real> strips(tile, tile.engine(), x, weight, scratch);
  if (tile.holds_x()) strips.hold_x(held);
  for_each_part([&](Span own, const MatrixView& out) HWY_ATTR {
    if (!strips.multiply_into(sums, own, out)) {
      Strips<Real>(tile, Engine::kFma, x, weight, scratch).multiply_into(sums, own, out);
    }
    if (swaps) load_transposed(result, sums.view(own.size(), x.rows), spare);
  });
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
constexpr int64_t kMostHeld = 512 << 10;  // Entries, in half of a Xeon's second-level cache.

int most_rows_for(Engine engine) { return engine == Engine::kFma ? kProductRows : 8 * kAmxBlock; }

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

int tile_rows_for(const Logits& logits, Engine engine, int classes, int64_t fewest) {
  constexpr int kFewestRows = 48;
  const auto pieces = ceil_div(fewest, ceil_div(logits.classes(), classes));
  const int64_t rows =
      std::clamp<int64_t>(ceil_div(logits.height(), pieces), kFewestRows, most_rows_for(engine));
  // Whole blocks, or whole vectors where the weight may be on the left.
  const int block = logits.height() <= kFewLines ? 16 : 6;
  return piece_of(logits.height(), rows, engine >= Engine::kAmx ? kAmxBlock : block);
}

Tiling tiling_of(const Logits& logits, Engine engine, int64_t fewest, int unit) {
  const int most_rows = most_rows_for(engine);
  constexpr int kFewestClasses = 128;
  constexpr int kSlots = 2 * kFewestLinearWorkTiles;
  const int64_t row_tiles = std::min<int64_t>(ceil_div(logits.height(), most_rows), kSlots);
  // Where every tile has the same x, which stays packed, small ones share the work out more evenly.
  const bool shares_x =
      logits.height() <= (has_pairs_of_bfloat16(engine) ? most_rows : kFewLines / 2) &&
      logits.features() <= 4 * kProductKeys;
  const int most_classes = shares_x ? kTileClasses / 2 : kTileClasses;
  const int classes = piece_of(
      logits.classes(),
      std::clamp<int64_t>(logits.classes() * row_tiles / fewest, kFewestClasses, most_classes),
      unit);
  return {.rows = tile_rows_for(logits, engine, classes, fewest),
          .keys = kProductKeys,
          .columns = classes,
          .slots = has_pairs_of_bfloat16(engine) ? kSlots / 2 : kSlots};
}

LogitTile::LogitTile(const Logits& logits, const Extent& all_rows, bool wide, bool in_order,
                     bool may_hold, bool may_narrow)
    : logits_(logits),
      all_rows_(all_rows),
      in_order_(in_order),
      engine_(engine_of(logits, wide, in_order)),
      size_(wide ? sizeof(double) : sizeof(float)),
      rows_(std::min<int64_t>(logits.height(), logits.tiling.rows)),
      classes_(std::min<int64_t>({logits.classes(), logits.tiling.columns, kTileClasses})),
      may_narrow_(may_narrow),
      holds_x_(may_hold && can_hold_x()) {
  // A tile is then still near the core when its epilogue reads it.
  if (holds_x_ && may_narrow && !has_weight_on_left())
    classes_ = std::min<int64_t>(classes_, LossChunk::kLength);
}

bool LogitTile::can_hold_x() const {
  if (is_unpacked() || streams_weight() || engine_ == Engine::kSplit) return false;
  if (has_weight_on_left()) return logits_.features() <= strip_depth();
  return engine_ != Engine::kFma && rows_ * logits_.features() <= kMostHeld;
}

LogitTile LogitTile::for_part(const Logits& live) const {
  return {live, all_rows_, size_ == sizeof(double), in_order_, holds_x_, may_narrow_};
}

int64_t LogitTile::bytes() const {
  const auto tile = [&](int64_t rows, int64_t columns) {
    return rows * tile_row_bytes(columns, size_);
  };
  if (is_unpacked()) return tile(rows_, classes_);
  if (streams_weight()) {
    return tile(rows_, classes_) +
           tile(rows_, std::min<int64_t>(logits_.features(), kStreamedFeatures));
  }
  const int64_t depth = std::min(logits_.features(), strip_depth());
  if (has_weight_on_left()) {
    return tile(rows_, classes_) + tile(classes_ + kCacheLine / size_, rows_) +
           left_bytes(engine_, strip_classes(), depth, size_) +
           right_bytes(engine_, depth, rows_, size_);
  }
  return tile(rows_, classes_) +
         left_bytes(engine_, rows_, holds_x_ ? logits_.features() : depth, size_) +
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

// Each logit then ends in a sum across a vector, which pays only after many features.
bool LogitTile::is_unpacked() const {
  const int64_t few = std::min(logits_.height(), logits_.classes());
  const int64_t features = logits_.features();
  return engine_ == Engine::kDot && may_choose_order() && logits_.x.column_step == 1 &&
         logits_.weight.column_step == 1 && few <= kFewLines && features >= 8 * few &&
         few * features <= kMostHeld;
}

// Live rows are not known when the scratch memory is sized.
bool LogitTile::may_choose_order() const {
  return !logits_.is_invariant && !in_order_ && !logits_.live.present();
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
  return may_choose_order() && logits_.weight.column_step == 1 && logits_.height() <= kFewLines &&
         4 * logits_.height() <= std::min(logits_.features(), logits_.classes());
}

void LogitTile::pour_erased(const LinearWorkTile& work_tile, std::byte* scratch, HeldTile& held,
                            const TileEpilogue& epilogue) const {
  (size_ == sizeof(double)
       ? SOFTFUSE_DISPATCH(pour_tiles<double>)
       : SOFTFUSE_DISPATCH(pour_tiles<float>))(*this, work_tile, scratch, held, epilogue);
}

}  // namespace softfuse::cpu
#endif
