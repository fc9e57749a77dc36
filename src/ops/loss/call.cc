#include "ops/loss/call.h"

#include <algorithm>
#include <cmath>

#include "ops/common/overlap.h"

namespace softfuse {

Loss Loss::of(const ConstView& target, const TokenOptions& options) {
  return {.target = target,
          .options = {.score = options.score,
                      .ignore_index = options.ignore_index,
                      .reduction = Reduction::kNone,
                      .saved = options.saved,
                      .shard = options.shard},
          .tokens = true};
}

LossTotals* totals_in(const Checks& checks, std::string_view name, const ConstView& checked,
                      Dims shape) {
  static_assert(sizeof(LossTotals) == kTotalsPerRow * sizeof(double));
  shape.push_back(kTotalsPerRow);
  checks.shape(name, checked, shape);
  checks.dtype(name, checked, DType::kFloat64);
  checks.dense(name, checked);
  return reinterpret_cast<LossTotals*>(operand_of(checked).data);
}

LossCall::LossCall(SourceCall& call, Targets& targets, const Loss& loss, Kind of_target)
    : call_(call),
      checks_(call.checks()),
      targets_(targets),
      loss_(loss),
      target_(call.input("target", loss.target, of_target)) {
  while (!call.layout().reduced()[axis_]) ++axis_;
  targets.classes = own_classes();
  if (const CrossEntropyOptions& options = loss.options; options.shard) {
    const Piece& piece = options.score.piece;
    if (!piece.total) checks_.fail("shard is set, but no piece; expected (start, total)");
    targets.first_class = piece.start;
    targets.classes = *piece.total;
  }
  bind_target();
  bind_options();
}

void LossCall::bind_target() {
  RowLayout& layout = call_.layout();
  targets_.ignore_index = loss_.options.ignore_index;
  targets_.are_indices = !is_float(target_.dtype);
  if (targets_.are_indices) {
    checks_.shape("target", target_, layout.row_shape());
    layout.bind(targets_.index, target_);
    return;
  }
  if (target_.shape != layout.shape()) {
    checks_.fail("target is floating-point with shape ", target_.shape,
                 "; expected probabilities of shape ", layout.shape(), ", or integers");
  }
  if (targets_.ignore_index >= 0) {
    checks_.fail("ignore_index is ", targets_.ignore_index,
                 " and target holds probabilities; expected class indices to ignore");
  }
  layout.bind(targets_.probabilities, target_);
}

void LossCall::bind_options() {
  const CrossEntropyOptions& options = loss_.options;
  if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1)) {
    checks_.fail("label_smoothing is ", options.label_smoothing, "; expected 0 to 1");
  }
  if (!(options.z_loss >= 0 && std::isfinite(options.z_loss))) {
    checks_.fail("z_loss is ", options.z_loss, "; expected a finite number, 0 or more");
  }
  if (options.reduction > Reduction::kMean) {
    checks_.fail("reduction is number ", static_cast<int>(options.reduction),
                 "; expected one of Reduction");
  }
  targets_.smoothing = options.label_smoothing;
  targets_.z_loss = options.z_loss;
  if (!options.class_weight) return;
  ConstView weights = call_.input("class_weight", *options.class_weight);
  checks_.shape("class_weight", weights, {own_classes()});
  for (std::size_t axis = axis_ + 1; axis < call_.x().shape.size(); ++axis) {
    weights.shape.push_back(1);
    weights.strides.push_back(0);
  }
  call_.layout().bind(targets_.class_weight, weights);
}

// Gives the denominator.
Operand LossCall::bind_saved(const SavedLoss& saved, bool writes, bool with_denominator) {
  const auto checked = [&](std::string_view name, const View& view, const Dims& shape) {
    checks_.shape(name, view, shape);
    checks_.dtype(name, view, reduced_dtype(call_.x().dtype));
    return writes ? call_.output(name, view) : call_.input(name, view);
  };
  const Dims& row_shape = call_.layout().row_shape();
  Dims shape = row_shape;
  shape.push_back(kSavedPerRow);
  const ConstView all = checked("saved.rows", saved.rows, shape);
  ConstView column = all;
  column.shape = row_shape;
  column.strides = Dims(std::span(all.strides.begin(), row_shape.size()));
  for (Operand* operand :
       {&targets_.state.max, &targets_.state.sum, &targets_.extra, &targets_.visible}) {
    call_.layout().bind(*operand, column);
    if (column.data == nullptr) continue;
    column.data = static_cast<const std::byte*>(column.data) +
                  all.strides[row_shape.size()] * size_of(all.dtype);
  }
  constexpr int64_t kSavedRowBytes = kSavedPerRow * sizeof(float);
  targets_.saved_in_vectors =
      all.dtype == DType::kFloat32 && all.strides[row_shape.size()] == 1 &&
      reinterpret_cast<std::uintptr_t>(all.data) % kSavedRowBytes == 0 &&
      std::ranges::all_of(column.strides, [](int64_t step) { return step % kSavedPerRow == 0; });
  if (!with_denominator) return {};
  return operand_of(checked("saved.denominator", saved.denominator, {}));
}

void LossCall::bind_results(LossProblem& problem, const TokenResults& out) {
  const CrossEntropyOptions& options = loss_.options;
  const Dims& row_shape = call_.layout().row_shape();
  problem.tokens = loss_.tokens;
  if (options.shard) {
    const bool measures = options.shard->step == Shard::Step::kMeasure;
    const View& totals = options.shard->totals;
    const ConstView& checked =
        measures ? call_.output("shard.totals", totals) : call_.input("shard.totals", totals);
    call_.keep_narrow();
    problem.progress = {.totals = totals_in(checks_, "shard.totals", checked, row_shape),
                        .continues = !measures,
                        .measures = measures,
                        .finishes = !measures};
  }
  const Operand denominator =
      options.saved ? bind_saved(*options.saved, true, loss_.is_mean()) : Operand{};
  if (!loss_.is_reduced()) {
    call_.bind_reduction(problem.out, loss_.tokens ? "out.logprobs" : "out", out.logprobs);
    if (out.entropy) call_.bind_reduction(problem.entropy, "out.entropy", *out.entropy);
    return;
  }
  checks_.shape("out", out.logprobs, {});
  checks_.dtype("out", out.logprobs, reduced_dtype(call_.x().dtype));
  const ConstView& total = call_.output("out", out.logprobs);
  if (!problem.progress.finishes) return;
  sum_.emplace(checks_, row_shape, total);
  if (loss_.is_mean()) sum_->make_mean(denominator);
}

void LossCall::bind_upstream(GradientProblem& problem, const LossUpstream& upstream) {
  const std::optional<SavedLoss>& saved = loss_.options.saved;
  if (!saved) checks_.fail("options.saved is not set; expected what the forward pass wrote there");
  problem.denominator = bind_saved(*saved, false, upstream.out && loss_.is_mean());
  if (upstream.out) {
    if (loss_.is_reduced()) checks_.shape("grad_out", *upstream.out, {});
    call_.bind_per_row(problem.row_upstream, loss_.tokens ? "grad_out.logprobs" : "grad_out",
                       *upstream.out);
  }
  if (upstream.entropy) {
    call_.bind_per_row(problem.entropy_upstream, "grad_out.entropy", *upstream.entropy);
  }
}

Backend& LossCall::start(const Context& context) {
  Backend& backend = call_.start(context);
  if (!targets_.are_indices || !call_.reads_host_arrays()) return backend;
  for_each_element(target_, [&](const Operand& array, int64_t offset) {
    const int64_t index = array.integer_at(offset);
    if (index != targets_.ignore_index && (index < 0 || index >= targets_.classes)) {
      checks_.fail<std::out_of_range>("target holds ", index, "; expected one of the ",
                                      targets_.classes, " classes from 0, or the ignore_index ",
                                      targets_.ignore_index);
    }
  });
  return backend;
}

void direct_terms(LossProblem& problem, const Summation* sum, int64_t first_row) {
  if (sum == nullptr) return;
  problem.terms = sum->terms() + first_row;
  if (sum->weights() != nullptr) problem.weights = sum->weights() + first_row;
}

void place_chunks(const Backend& backend, Arena& arena, LossProblem& problem) {
  auto& chunks = problem.chunks;
  chunks.length = backend.chunk_length(problem);
  chunks.per_row = std::max<int64_t>(ceil_div(problem.length(), chunks.length), 1);
  chunks.totals = arena.take<LossTotals>(problem.rows.count * chunks.per_row);
}

}  // namespace softfuse
