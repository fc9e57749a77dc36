#include "ops/linear/loss_loops.h"

#include <utility>

#include "ops/common/copies.h"
#include "ops/linear/products.h"

namespace softfuse {
namespace {

constexpr double kMiB = 1 << 20;

constexpr double kMostForGpuLogits = 1024 * kMiB;

// What measuring a model takes for each logit.
double logit_bytes(const LinearLoss& call, bool keeps_logs) {
  constexpr double kChunkBytes = double{sizeof(LossChunk)} / LossChunk::kLength;
  if (!call.is_fusable) return size_of(reduced_dtype(call.dtype()));
  return kChunkBytes + (keeps_logs ? size_of(call.dtype()) : 0);
}

double copied_row_bytes(const LinearLoss& call) {
  const bool is_copied = call.order.present() || call.inputs.x.dtype != call.dtype();
  return is_copied ? static_cast<double>(call.inputs.weight.shape[1]) * size_of(call.dtype()) : 0;
}

// Those of measuring alone.
TileCosts costs_of(const LinearLoss& call) {
  constexpr double kRowBytes = 256;  // Totals, coefficients and terms.
  const Box all = Box::whole(call.shape);
  TileCosts costs{
      .whole = {all.rows(), all.classes().size()},
      .per_logit = logit_bytes(call, call.teacher != nullptr),
      .per_row = kRowBytes * static_cast<double>(call.targets.per_row) + copied_row_bytes(call),
      .most_for_logits = (call.is_on_cuda() && !call.is_fusable ? 512 : 32) * kMiB};
  if (call.teacher == nullptr) return costs;
  costs.per_logit += logit_bytes(*call.teacher, true);
  costs.per_row += kRowBytes + copied_row_bytes(*call.teacher);
  costs.most_for_logits = kMostForGpuLogits;
  return costs;
}

// A row's totals are merged from stripes of its classes, so their width follows from nothing else.
TileSize invariant_tile(const LinearLoss& call, TileCosts costs, double room) {
  constexpr int64_t kStoredClasses = 8192;
  if (!call.is_fusable) costs.whole.classes = std::min(costs.whole.classes, kStoredClasses);
  return whole_rows_within(costs, room);
}

// Whether products cannot add to it where it lies. Hopper's for live rows add only aligned floats.
bool needs_sums(const LinearLoss& call, const std::optional<View>& gradient) {
  if (!gradient) return false;
  if (!call.order.present() || !call.is_on_cuda() || gradient->shape.size() != 2) {
    return size_of(gradient->dtype) < int{sizeof(float)};
  }
  constexpr int64_t kVector = Arena::kAlignment / sizeof(float);
  return gradient->dtype != DType::kFloat32 || gradient->strides[1] != 1 ||
         gradient->strides[0] < gradient->shape[1] || gradient->strides[0] % kVector != 0 ||
         reinterpret_cast<std::uintptr_t>(gradient->data) % Arena::kAlignment != 0;
}

// A DivergenceTile or a LossTile.
template <class Visit>
void with_tile(const Backend& backend, Arena& arena, const LinearLoss& call, const Box& box,
               const MatrixView& x, const TileGradients* gradients, const Visit& visit) {
  if (call.teacher != nullptr) {
    visit(DivergenceTile(backend, arena, call, box, x, gradients));
  } else {
    visit(LossTile(backend, arena, call, box, x, gradients));
  }
}

// A gradient that tiles add to. Their sum is kept in float32 at least, and rounded once.
class RunningSum {
 public:
  RunningSum(Arena& arena, const std::optional<View>& out, bool is_apart)
      : out_(out), is_apart_(is_apart), sums_(out) {
    if (out && is_apart_) sums_ = take_array(arena, out->shape, DType::kFloat32, out->device);
  }

  [[nodiscard]] const std::optional<View>& sums() const { return sums_; }

  void finish(const Backend& backend, Arena& arena) const {
    if (is_apart_ && sums_ && out_) copy(backend, arena, *sums_, *out_);
  }

 private:
  std::optional<View> out_;
  bool is_apart_;
  std::optional<View> sums_;
};

class GradientLoop {
 public:
  GradientLoop(const Backend& backend, Arena& arena, const LinearLoss& call,
               const GradientSource& source, const Gradients& gradients, const Attempt& attempt)
      : backend_(backend),
        arena_(arena),
        call_(call),
        source_(source),
        wanted_(gradients),
        plan_(plan(attempt.room)),
        tiles_(call.tiled_shape(), plan_.tile, attempt.corners_only),
        kept_(source.kept),
        has_factors_(call.order.present() && call.loss.options.label_smoothing == 0 &&
                     (source.measures != nullptr || source.of_kept != nullptr)) {
    if (!kept_ || !call.order.present()) return;
    kept_->strides = {kept_->strides[kept_->shape.size() - 2], 1};
    kept_->shape = call.tiled_shape();
  }

  void run() {
    Gradients by_rows = wanted_;
    if (plan_.weight_apart) by_rows.weight.reset();
    if (by_rows.x || by_rows.weight || by_rows.bias || by_rows.mask || by_rows.temperature ||
        (source_.kept && source_.of_kept == nullptr)) {
      loop_by_rows(by_rows);
    }
    if (plan_.weight_apart) loop_by_classes();
  }

 private:
  // Sums that a tile adds to, and whether others have before it.
  struct Addend {
    std::optional<View> sums{};
    bool adds = false;
  };
  struct Addends {
    Addend x{};
    Addend weight{};
    Addend bias{};
    Addend mask{};
    Addend temperature{};
  };

  // Some rows of x. An ignored row's gradient is 0, which would not silence a NaN in it. Where a
  // row counts, its gradient has the NaN already.
  struct RowsOfX {
    MatrixView as_given{};
    MatrixView finite{};
  };

  // Logits that are made again may come from the finite copy: a row that it changes has a saved
  // state of NaN, unless an option has tamed that.
  [[nodiscard]] bool has_one_copy_of_x() const {
    return call_.order.present() && source_.measures == nullptr && source_.of_kept == nullptr &&
           call_.frozen_features == 0 && !call_.source.masking.given &&
           !call_.loss.options.score.softcap;
  }

  [[nodiscard]] LoopPlan plan(double room) const {
    const int size = size_of(call_.dtype());
    const auto features = static_cast<double>(call_.inputs.weight.shape[1]);
    const double trained = features - static_cast<double>(call_.frozen_features);
    TileCosts costs = costs_of(call_);
    // What is measured may lie where its gradient will.
    const bool is_shared = call_.is_fusable
                               ? call_.teacher != nullptr
                               : size > 2 && !wanted_.mask && call_.targets.per_row == 1;
    costs.per_logit += size * (int{!source_.kept} - int{is_shared});
    if (source_.of_kept != nullptr) {
      costs.per_logit = 0;
      costs.per_row = 1;
    }
    if (wanted_.weight && !has_one_copy_of_x()) costs.per_row += size * trained;
    if (call_.order.present() && wanted_.x) {
      costs.per_row += size_of(reduced_dtype(call_.dtype())) * features;
    } else if (needs_sums(call_, wanted_.x)) {
      costs.row_sums = sizeof(float) * features;
    }
    if (needs_sums(call_, wanted_.weight)) costs.class_sums = sizeof(float) * trained;
    if (call_.is_on_cuda()) costs.most_for_logits = kMostForGpuLogits;
    if (source_.measures == nullptr) return plan_loop(costs, room);
    costs.most_for_logits = std::max(costs.most_for_logits, wanted_.weight ? room : 0);
    return {whole_rows_within(costs, room)};
  }

  [[nodiscard]] RunningSum sum_over_tiles(const std::optional<View>& out, Along along) const {
    return {arena_, out,
            needs_sums(call_, out) &&
                tiles_.first().shares(out.value().shape, along, call_.tiled_shape())};
  }

  static Addend part_of(const RunningSum& whole, Along along, const Box& box) {
    const std::optional<View>& sums = whole.sums();
    return {box.cut(sums, along), sums && !box.is_first_at(sums->shape, along)};
  }

  [[nodiscard]] MatrixView finite_x(const Box& rows) const {
    return rows_of_x(backend_, arena_, call_, rows, {plan_.tile.classes, true, has_factors_});
  }

  // The rows' factors are not known before they are measured.
  [[nodiscard]] RowsOfX take_x(const Box& rows, bool for_weight) const {
    RowsOfX x;
    if (for_weight && has_one_copy_of_x()) {
      x.as_given = x.finite = finite_x(rows);
      return x;
    }
    if (source_.of_kept == nullptr) {
      x.as_given = rows_of_x(backend_, arena_, call_, rows, {plan_.tile.classes});
    }
    if (for_weight && source_.measures == nullptr) x.finite = finite_x(rows);
    return x;
  }

  // Where a stripe's products add up the gradient of x.
  [[nodiscard]] RunningSum sum_of_x(const Box& rows, const std::optional<View>& out) const {
    if (!out || !call_.order.present()) {
      return {arena_, rows.cut(out, Along::kRows),
              plan_.tile.classes < rows.classes().size() && needs_sums(call_, out)};
    }
    const Dims shape{rows.rows(), call_.inputs.weight.shape[1]};
    return {arena_, take_array(arena_, shape, reduced_dtype(call_.dtype()), call_.device()), false};
  }

  void loop_by_rows(const Gradients& out) const {
    const Arena::Loan loan(arena_);
    const RunningSum weight = sum_over_tiles(out.weight, Along::kClasses);
    const RunningSum bias = sum_over_tiles(out.bias, Along::kClasses);
    const RunningSum mask = sum_over_tiles(out.mask, Along::kLogits);
    const RunningSum temperature = sum_over_tiles(out.temperature, Along::kRows);
    tiles_.for_each_row_stripe([&](const Box& rows) {
      const Arena::Loan for_stripe(arena_);
      const RunningSum of_x = sum_of_x(rows, out.x);
      const RowsOfX x = take_x(rows, out.weight.has_value());
      tiles_.for_each_class_stripe([&](Span classes) {
        const Box box = rows.with_classes(classes);
        add_tile(box, x,
                 {.x = {of_x.sums(), classes.first > 0},
                  .weight = part_of(weight, Along::kClasses, box),
                  .bias = part_of(bias, Along::kClasses, box),
                  .mask = part_of(mask, Along::kLogits, box),
                  .temperature = part_of(temperature, Along::kRows, box)});
      });
      of_x.finish(backend_, arena_);
      if (out.x && call_.order.present()) {
        scatter_rows(backend_, call_, rows, of_x.sums().value(), *out.x, has_factors_);
      }
    });
    for (const RunningSum* sum : {&weight, &bias, &mask, &temperature})
      sum->finish(backend_, arena_);
  }

  void loop_by_classes() const {
    tiles_.for_each_class_stripe([&](Span classes) {
      const Arena::Loan loan(arena_);
      const Box all = Box::whole(call_.tiled_shape()).with_classes(classes);
      const RunningSum weight(arena_, all.cut(wanted_.weight, Along::kClasses),
                              needs_sums(call_, wanted_.weight));
      tiles_.for_each_row_stripe([&](const Box& rows) {
        const Arena::Loan for_x(arena_);
        add_tile(rows.with_classes(classes), take_x(rows, true),
                 {.weight = {weight.sums(), rows.first_row > 0}});
      });
      weight.finish(backend_, arena_);
    });
  }

  void add_tile(const Box& box, const RowsOfX& x, const Addends& to) const {
    const Arena::Loan loan(arena_);
    const auto term_of = [&](const Addend& addend) -> std::optional<View> {
      if (!addend.sums) return std::nullopt;
      return take_array(arena_, addend.sums->shape, reduced_dtype(call_.dtype()), call_.device());
    };
    const TileGradients own{
        .logits = kept_ ? box.cut(*kept_, Along::kLogits)
                        : take_array(arena_, box.shape, call_.dtype(), call_.device()),
        .mask = term_of(to.mask),
        .temperature = term_of(to.temperature)};
    const Factor* factor =
        source_.of_kept != nullptr ? source_.of_kept : differentiate(box, x, own);

    const LiveRows live = call_.live_rows(box);
    const auto add = [&](const std::optional<View>& terms, const Addend& addend) {
      if (!terms || !addend.sums) return;
      copy(backend_, arena_, *terms, *addend.sums, {factor, addend.adds}, false, live);
    };
    add(own.logits, to.bias);
    add(own.mask, to.mask);
    add(own.temperature, to.temperature);

    const auto add_product = [&](const MatrixView& left, const MatrixView& right,
                                 const Addend& addend, bool sums_rows) {
      ProductProblem product = product_of(left, right, call_.tf32, {factor, addend.adds});
      product.logits.live = live;
      product.logits.sums_live_rows = sums_rows;
      multiply_into(backend_, arena_, product, addend.sums.value());
    };
    const MatrixView of_logits = as_factor(backend_, arena_, own.logits, 0);
    if (to.weight.sums) {
      const Arena::Loan for_x(arena_);
      add_product(of_logits.transposed(), source_.measures != nullptr ? finite_x(box) : x.finite,
                  to.weight, true);
    }
    if (to.x.sums) {
      // Likewise, a hidden class may hold anything.
      add_product(of_logits,
                  classes_of_weight(backend_, arena_, call_, box, call_.source.masking.given), to.x,
                  false);
    }
  }

  // Gives what the gradients are yet to be multiplied by, if anything.
  [[nodiscard]] const Factor* differentiate(const Box& box, const RowsOfX& x,
                                            const TileGradients& own) const {
    Factor* shrink = call_.dtype() == DType::kFloat16 ? arena_.take<Factor>(1) : nullptr;
    with_tile(backend_, arena_, call_, box, x.as_given, &own, [&](auto&& tile) {
      if (const Measurement* results = source_.measures)
        tile.measure(results->out, {}, results->sum);
      tile.differentiate(source_.upstream, shrink);
    });
    return shrink;
  }

  const Backend& backend_;
  Arena& arena_;
  const LinearLoss& call_;
  const GradientSource& source_;
  const Gradients& wanted_;
  LoopPlan plan_;
  Tiles tiles_;
  std::optional<View> kept_;  // In the tiled shape.
  bool has_factors_;          // The logits' gradient may lack one for each row: see LossChunks.
};

void measure_in(TileSize size, const Backend& backend, Arena& arena, const LinearLoss& call,
                const Measurement& results, const Attempt& attempt) {
  const Progress& whole = results.progress;
  if (!whole.measures) {
    const Box all = Box::whole(call.tiled_shape());
    with_tile(backend, arena, call, all, {}, nullptr,
              [&](auto&& tile) { tile.measure(results.out, whole, results.sum); });
    return;
  }
  const Tiles tiles(call.tiled_shape(), size, attempt.corners_only);
  tiles.for_each_row_stripe([&](const Box& rows) {
    const Arena::Loan loan(arena);
    const MatrixView x = rows_of_x(backend, arena, call, rows, {size.classes});
    Progress progress = whole;
    if (!whole.is_callers) {
      progress.totals = arena.take<RowTotals>(rows.rows() * call.targets.per_row);
    } else if (!call.order.present()) {
      progress.totals += rows.first_row * call.targets.per_row;
    }
    tiles.for_each_class_stripe([&](Span classes) {
      progress.continues = classes.first > 0;
      progress.finishes = whole.finishes && classes.last == rows.classes().last;
      with_tile(backend, arena, call, rows.with_classes(classes), x, nullptr,
                [&](auto&& tile) { tile.measure(results.out, progress, results.sum); });
    });
  });
}

}  // namespace

void measure_tiles(const Backend& backend, Arena& arena, const LinearLoss& call, const Loss& whole,
                   const Measurement& results, const Attempt& attempt) {
  const TileCosts costs = costs_of(call);
  if (call.teacher == nullptr) {
    const TileSize size = call.is_invariant ? invariant_tile(call, costs, attempt.room)
                                            : plan_loop(costs, attempt.room).tile;
    measure_in(size, backend, arena, call, results, attempt);
    return;
  }
  // Whole rows spare making each model's logits twice: for its states, and to compare them.
  const TileSize stripe = whole_rows_within(costs, attempt.room);
  const double bytes =
      static_cast<double>(stripe.rows) * static_cast<double>(stripe.classes) * costs.per_logit;
  const TileSize size = bytes <= attempt.room ? stripe : plan_loop(costs, attempt.room).tile;
  if (whole.options.shard || size.classes < call.source.length()) {
    LinearLoss student = call;
    student.teacher = nullptr;
    for (int64_t first_total = 0;
         const LinearLoss* model : {&std::as_const(student), call.teacher}) {
      if (const auto progress = progress_of_states(whole, results.progress, first_total)) {
        measure_in(size, backend, arena, *model, {results.out, *progress, nullptr}, attempt);
      }
      first_total += call.source.rows.count;
    }
  }
  if (!whole.is_at(Shard::Step::kMeasure)) measure_in(size, backend, arena, call, results, attempt);
}

void differentiate_tiles(const Backend& backend, Arena& arena, const LinearLoss& call,
                         const GradientSource& source, const Gradients& gradients,
                         const Attempt& attempt) {
  GradientLoop(backend, arena, call, source, gradients, attempt).run();
}

}  // namespace softfuse
