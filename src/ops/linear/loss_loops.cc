#include "ops/linear/loss_loops.h"

#include "ops/common/copies.h"
#include "ops/linear/products.h"

namespace softfuse {
namespace {

constexpr double kMiB = 1 << 20;

bool is_narrow(const std::optional<View>& gradient) {
  return gradient && size_of(gradient->dtype) < int{sizeof(float)};
}

// Those of measuring alone.
TileCosts costs_of(const LinearLoss& call) {
  constexpr double kRowBytes = 256;                          // Totals, coefficients and terms.
  constexpr double kChunkBytes = sizeof(LossChunk) / 256.0;  // For each logit.
  const bool is_cuda = call.device().kind == Device::Kind::kCuda;
  const Box all = Box::whole(call.shape);
  return {.whole = {all.rows(), all.classes().size()},
          .per_logit = call.is_fusable ? kChunkBytes : size_of(reduced_dtype(call.dtype())),
          .per_row = kRowBytes,
          .most_for_logits = (is_cuda && !call.is_fusable ? 512 : 32) * kMiB};
}

MatrixView x_of(const Backend& backend, Arena& arena, const LinearLoss& call, const Box& rows,
                int64_t uses) {
  return as_inputs(backend, arena, rows.cut(call.inputs.x, Along::kRows), uses);
}

// A gradient that tiles add to. Their sum is kept in float32 at least, and rounded once.
class RunningSum {
 public:
  RunningSum(Arena& arena, const std::optional<View>& out, bool has_many_terms)
      : out_(out), is_apart_(has_many_terms && is_narrow(out)), sums_(out) {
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
        tiles_(call.shape, plan_.tile, attempt.corners_only) {}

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
    MatrixView as_given;
    MatrixView finite;
  };

  [[nodiscard]] LoopPlan plan(double room) const {
    constexpr double kMostForLogits = 1024 * kMiB;
    const int size = size_of(call_.dtype());
    const auto features = static_cast<double>(call_.inputs.weight.shape[1]);
    const double trained = features - static_cast<double>(call_.frozen_features);
    TileCosts costs = costs_of(call_);
    if (size > 2 && !wanted_.mask) costs.per_logit = 0;
    if (!source_.kept) costs.per_logit += size;
    if (source_.of_kept != nullptr) costs.per_logit = 0;
    if (wanted_.weight) costs.per_row += size * trained;
    if (is_narrow(wanted_.x)) costs.row_sums = sizeof(float) * features;
    if (is_narrow(wanted_.weight)) costs.class_sums = sizeof(float) * trained;
    if (call_.device().kind == Device::Kind::kCuda) costs.most_for_logits = kMostForLogits;
    if (source_.measures == nullptr) return plan_loop(costs, room);
    costs.most_for_logits = std::max(costs.most_for_logits, wanted_.weight ? room : 0);
    return {whole_rows_within(costs, room)};
  }

  [[nodiscard]] RunningSum sum_over_tiles(const std::optional<View>& out, Along along) const {
    return {arena_, out, out && tiles_.first().shares(out->shape, along, call_.shape)};
  }

  static Addend part_of(const RunningSum& whole, Along along, const Box& box) {
    const std::optional<View>& sums = whole.sums();
    return {box.cut(sums, along), sums && !box.is_first_at(sums->shape, along)};
  }

  [[nodiscard]] RowsOfX take_x(const Box& rows, bool for_weight) const {
    const int64_t uses = plan_.tile.classes;
    const ConstView trained = call_.trained(rows.cut(call_.inputs.x, Along::kRows));
    return {source_.of_kept == nullptr ? x_of(backend_, arena_, call_, rows, uses) : MatrixView{},
            for_weight ? as_factor(backend_, arena_, trained, uses, true) : MatrixView{}};
  }

  void loop_by_rows(const Gradients& out) const {
    const Arena::Loan loan(arena_);
    const RunningSum weight = sum_over_tiles(out.weight, Along::kClasses);
    const RunningSum bias = sum_over_tiles(out.bias, Along::kClasses);
    const RunningSum mask = sum_over_tiles(out.mask, Along::kLogits);
    const RunningSum temperature = sum_over_tiles(out.temperature, Along::kRows);
    tiles_.for_each_row_stripe([&](const Box& rows) {
      const Arena::Loan for_stripe(arena_);
      const RunningSum of_x(arena_, rows.cut(out.x, Along::kRows),
                            plan_.tile.classes < rows.classes().size());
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
    });
    for (const RunningSum* sum : {&weight, &bias, &mask, &temperature})
      sum->finish(backend_, arena_);
  }

  void loop_by_classes() const {
    tiles_.for_each_class_stripe([&](Span classes) {
      const Arena::Loan loan(arena_);
      const Box all = Box::whole(call_.shape).with_classes(classes);
      const RunningSum weight(arena_, all.cut(wanted_.weight, Along::kClasses), true);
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
        .logits = source_.kept ? box.cut(*source_.kept, Along::kLogits)
                               : take_array(arena_, box.shape, call_.dtype(), call_.device()),
        .mask = term_of(to.mask),
        .temperature = term_of(to.temperature)};
    const Factor* factor =
        source_.of_kept != nullptr ? source_.of_kept : differentiate(box, x, own);

    const auto add = [&](const std::optional<View>& terms, const Addend& addend) {
      if (terms && addend.sums) copy(backend_, arena_, *terms, *addend.sums, {factor, addend.adds});
    };
    add(own.logits, to.bias);
    add(own.mask, to.mask);
    add(own.temperature, to.temperature);

    const MatrixView of_logits = as_factor(backend_, arena_, own.logits, 0);
    if (to.weight.sums) {
      multiply_into(
          backend_, arena_,
          product_of(of_logits.transposed(), x.finite, call_.tf32, {factor, to.weight.adds}),
          *to.weight.sums);
    }
    if (to.x.sums) {
      // Likewise, a hidden class may hold anything.
      const MatrixView weight =
          as_factor(backend_, arena_, box.cut(call_.inputs.weight, Along::kClasses), of_logits.rows,
                    call_.is_masked);
      multiply_into(backend_, arena_,
                    product_of(of_logits, weight, call_.tf32, {factor, to.x.adds}), *to.x.sums);
    }
  }

  // Gives what the gradients are yet to be multiplied by, if anything.
  [[nodiscard]] const Factor* differentiate(const Box& box, const RowsOfX& x,
                                            const TileGradients& own) const {
    Factor* shrink = call_.dtype() == DType::kFloat16 ? arena_.take<Factor>(1) : nullptr;
    LossTile tile(backend_, arena_, call_, box, x.as_given, &own);
    if (const Measurement* results = source_.measures) tile.measure(results->out, {}, results->sum);
    tile.differentiate(source_.upstream, shrink);
    return shrink;
  }

  const Backend& backend_;
  Arena& arena_;
  const LinearLoss& call_;
  const GradientSource& source_;
  const Gradients& wanted_;
  LoopPlan plan_;
  Tiles tiles_;
};

}  // namespace

void measure_tiles(const Backend& backend, Arena& arena, const LinearLoss& call,
                   const Measurement& results, const Attempt& attempt) {
  const TileSize size = plan_loop(costs_of(call), attempt.room).tile;
  const Tiles tiles(call.shape, size, attempt.corners_only);
  tiles.for_each_row_stripe([&](const Box& rows) {
    const Arena::Loan loan(arena);
    const MatrixView x = x_of(backend, arena, call, rows, size.classes);
    LossTotals* totals = results.progress.totals != nullptr
                             ? results.progress.totals + rows.first_row
                             : arena.take<LossTotals>(rows.rows());
    tiles.for_each_class_stripe([&](Span classes) {
      const Box box = rows.with_classes(classes);
      const Progress progress{
          .totals = totals,
          .continues = classes.first > 0,
          .finishes = results.progress.finishes && classes.last == rows.classes().last};
      LossTile(backend, arena, call, box, x, nullptr).measure(results.out, progress, results.sum);
    });
  });
}

void differentiate_tiles(const Backend& backend, Arena& arena, const LinearLoss& call,
                         const GradientSource& source, const Gradients& gradients,
                         const Attempt& attempt) {
  GradientLoop(backend, arena, call, source, gradients, attempt).run();
}

}  // namespace softfuse
