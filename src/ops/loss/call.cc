#include "ops/loss/call.h"

#include <algorithm>
#include <cmath>

#include "ops/common/overlap.h"

namespace softfuse {
namespace {

Loss of_model(Loss loss, int64_t model) {
  loss.models = 1;
  loss.options.shard.reset();
  View& rows = loss.options.saved.value().rows;
  if (rows.strides.empty()) rows.strides = dense_strides(rows.shape);
  const std::size_t last = rows.shape.size() - 1;
  rows.data =
      operand_of(rows).data + model * kSavedPerRow * rows.strides[last] * size_of(rows.dtype);
  rows.shape[last] = kSavedPerRow;
  return loss;
}

}  // namespace

Loss Loss::of(const ConstView& target, const TokenOptions& options) {
  return {.target = target,
          .options = {.score = options.score,
                      .ignore_index = options.ignore_index,
                      .reduction = Reduction::kNone,
                      .saved = options.saved,
                      .shard = options.shard},
          .tokens = true};
}

Loss Loss::of(const DivergenceOptions& options) {
  return {.target = std::nullopt,
          .options = {.score = options.score,
                      .reduction = options.reduction,
                      .saved = options.saved,
                      .shard = options.shard},
          .counted = options.counted,
          .beta = options.beta,
          .models = 2};
}

Loss Loss::of_student() const { return of_model(*this, 0); }
Loss Loss::of_teacher() const { return of_model(*this, 1); }

RowTotals* totals_in(const Checks& checks, std::string_view name, const ConstView& checked,
                     Dims shape) {
  static_assert(sizeof(RowTotals) == kTotalsPerRow * sizeof(double));
  shape.push_back(kTotalsPerRow);
  checks.shape(name, checked, shape);
  checks.dtype(name, checked, DType::kFloat64);
  checks.dense(name, checked);
  return reinterpret_cast<RowTotals*>(operand_of(checked).data);
}

LossCall::LossCall(SourceCall& call, Targets& targets, const Loss& loss, Kind of_target)
    : call_(call), checks_(call.checks()), targets_(targets), loss_(loss) {
  while (!call.layout().reduced()[axis_]) ++axis_;
  targets.classes = own_classes();
  if (const CrossEntropyOptions& options = loss.options; options.shard) {
    const Piece& piece = options.score.piece;
    if (!piece.total) checks_.fail("shard is set, but no piece; expected (start, total)");
    targets.first_class = piece.start;
    targets.classes = *piece.total;
  }
  if (loss.target) {
    target_ = &call.input("target", *loss.target, of_target);
    bind_target(*target_);
  } else {
    bind_divergence();
  }
  bind_options();
}

// Of an array that has the rows' axes and one more. Gives the step along that.
int64_t LossCall::bind_first_column(Operand& operand, ConstView checked) {
  const std::size_t last = checked.shape.size() - 1;
  const int64_t step = checked.strides[last];
  checked.shape = call_.layout().row_shape();
  checked.strides = Dims(std::span(checked.strides.begin(), last));
  call_.layout().bind(operand, checked);
  return step;
}

void LossCall::bind_divergence() {
  if (!(loss_.beta >= 0 && loss_.beta <= 1)) {
    checks_.fail("beta is ", loss_.beta, "; expected 0 to 1");
  }
  if (loss_.options.shard && !loss_.options.saved) {
    checks_.fail("shard is set, but not saved; expected it to keep the states between the steps");
  }
  if (!loss_.counted) return;
  checks_.dtype("counted", *loss_.counted, DType::kBool);
  call_.bind_per_row(targets_.counted, "counted", *loss_.counted, Kind::kMask);
}

void LossCall::bind_target(const ConstView& target) {
  RowLayout& layout = call_.layout();
  targets_.ignore_index = loss_.options.ignore_index;
  targets_.are_indices = !is_float(target.dtype);
  if (has_several_targets()) {
    Dims shape = layout.row_shape();
    targets_.per_row = std::max<int64_t>(target.shape[shape.size()], 1);
    shape.push_back(targets_.per_row);
    if (target.shape != shape) {
      checks_.fail("target has shape ", target.shape, "; expected ", layout.row_shape(),
                   ", or that and a last axis of several targets");
    }
    targets_.step = bind_first_column(targets_.index, target);
    return;
  }
  if (targets_.are_indices) {
    checks_.shape("target", target, layout.row_shape());
    layout.bind(targets_.index, target);
    return;
  }
  if (target.shape != layout.shape()) {
    checks_.fail("target is floating-point with shape ", target.shape,
                 "; expected probabilities of shape ", layout.shape(), ", or integers");
  }
  if (targets_.ignore_index >= 0) {
    checks_.fail("ignore_index is ", targets_.ignore_index,
                 " and target holds probabilities; expected class indices to ignore");
  }
  layout.bind(targets_.probabilities, target);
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
  Dims shape = call_.layout().row_shape();
  const std::size_t last = shape.size();
  shape.push_back(loss_.models * kSavedPerRow);
  const ConstView all = checked("saved.rows", saved.rows, shape);
  SavedRows& rows = targets_.saved;
  for (ConstView rest = all;
       Operand* column : {&rows.max, &rows.rest, &rows.extra, &rows.count_or_factor}) {
    const int64_t step = bind_first_column(*column, rest);
    rest.data = static_cast<const std::byte*>(rest.data) + step * size_of(all.dtype);
  }
  constexpr int64_t kSavedRowBytes = kSavedPerRow * sizeof(float);
  rows.in_vectors = all.dtype == DType::kFloat32 && all.strides[last] == 1 &&
                    reinterpret_cast<std::uintptr_t>(all.data) % kSavedRowBytes == 0 &&
                    std::ranges::all_of(std::span(all.strides.begin(), last),
                                        [](int64_t step) { return step % kSavedPerRow == 0; });
  if (!with_denominator) return {};
  return operand_of(checked("saved.denominator", saved.denominator, {}));
}

void LossCall::bind_saved() { bind_saved(loss_.options.saved.value(), true, false); }

Progress LossCall::bind_shard(const Shard& shard) {
  if (shard.step > (loss_.target ? Shard::Step::kFinish : Shard::Step::kCompare)) {
    checks_.fail("shard.step is number ", static_cast<int>(shard.step),
                 "; expected kMeasure, kFinish or, for a divergence, kCompare");
  }
  const bool measures = shard.step != Shard::Step::kFinish;
  const ConstView& checked = measures ? call_.output("shard.totals", shard.totals)
                                      : call_.input("shard.totals", shard.totals);
  call_.keep_narrow();
  Dims shape = loss_.target ? Dims{} : Dims{loss_.models};
  for (const int64_t size : call_.layout().row_shape()) shape.push_back(size);
  if (has_several_targets()) shape.push_back(targets_.per_row);
  return {.totals = totals_in(checks_, "shard.totals", checked, shape),
          .continues = !measures,
          .measures = measures,
          .finishes = !measures,
          .is_callers = true};
}

void LossCall::bind_out(LossOutput& problem, const View& out) {
  const CrossEntropyOptions& options = loss_.options;
  if (options.shard) problem.progress = bind_shard(*options.shard);
  const Operand denominator =
      options.saved ? bind_saved(*options.saved, true, loss_.is_mean()) : Operand{};
  const char* name = loss_.tokens ? "out.logprobs" : "out";
  if (!loss_.is_reduced() && !has_several_targets()) {
    call_.bind_reduction(problem.out, name, out);
    return;
  }
  checks_.shape(name, out, loss_.is_reduced() ? Dims{} : target_->shape);
  checks_.dtype(name, out, reduced_dtype(call_.x().dtype));
  const ConstView& checked = call_.output(name, out);
  if (!loss_.is_reduced()) {
    problem.out_step = bind_first_column(problem.out, checked);
  } else if (problem.progress.finishes) {
    sum_.emplace(checks_, call_.layout().row_shape(), checked);
    if (loss_.is_mean()) sum_->make_mean(denominator);
  }
}

void LossCall::bind_results(LossProblem& problem, const TokenResults& out) {
  problem.tokens = loss_.tokens;
  bind_out(problem, out.logprobs);
  if (out.entropy) call_.bind_reduction(problem.entropy, "out.entropy", *out.entropy);
  if (!out.predictions) return;
  constexpr std::string_view kName = "out.predictions";
  checks_.shape(kName, *out.predictions, call_.layout().row_shape());
  checks_.dtype(kName, *out.predictions, DType::kInt64);
  call_.layout().bind(problem.predictions, call_.output(kName, *out.predictions, Kind::kInteger));
}

Operand LossCall::bind_upstream(Operand& operand, const std::optional<ConstView>& upstream) {
  const std::optional<SavedLoss>& saved = loss_.options.saved;
  if (!saved) checks_.fail("options.saved is not set; expected what the forward pass wrote there");
  const Operand denominator = bind_saved(*saved, false, upstream && loss_.is_mean());
  if (upstream) {
    if (loss_.is_reduced()) checks_.shape("grad_out", *upstream, {});
    call_.bind_per_row(operand, loss_.tokens ? "grad_out.logprobs" : "grad_out", *upstream);
  }
  return denominator;
}

void LossCall::bind_upstream(GradientProblem& problem, const LossUpstream& upstream) {
  const bool has_several = upstream.out && has_several_targets();
  problem.denominator =
      bind_upstream(problem.row_upstream, has_several ? std::nullopt : upstream.out);
  if (has_several) {
    constexpr std::string_view kName = "grad_out.logprobs";
    checks_.shape(kName, *upstream.out, target_->shape);
    problem.upstream_step =
        bind_first_column(problem.row_upstream, call_.input(kName, *upstream.out));
  }
  if (upstream.entropy) {
    call_.bind_per_row(problem.entropy_upstream, "grad_out.entropy", *upstream.entropy);
  }
}

Backend& LossCall::start(const Context& context) {
  Backend& backend = call_.start(context);
  if (!targets_.index.present() || !call_.reads_host_arrays()) return backend;
  for_each_element(*target_, [&](const Operand& array, int64_t offset) {
    const int64_t index = array.integer_at(offset);
    if (index != targets_.ignore_index && (index < 0 || index >= targets_.classes)) {
      checks_.fail<std::out_of_range>("target holds ", index, "; expected one of the ",
                                      targets_.classes, " classes from 0, or the ignore_index ",
                                      targets_.ignore_index);
    }
  });
  return backend;
}

}  // namespace softfuse
