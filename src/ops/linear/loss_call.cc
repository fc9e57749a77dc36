#include "ops/linear/loss_call.h"

#include <limits>
#include <string>
#include <variant>

#include "ops/common/gradient_call.h"

namespace softfuse {
namespace {

std::optional<View> with_strides(std::optional<View> view) {
  if (view && view->strides.empty()) view->strides = dense_strides(view->shape);
  return view;
}

}  // namespace

LinearLossCall::LinearLossCall(std::string_view name, const LinearInputs& inputs, const Loss& loss,
                               const LossSettings& settings, ScoreSource& problem, Targets& targets)
    : name_(name),
      inputs_(inputs),
      loss_(loss),
      settings_(settings),
      problem_(problem),
      targets_(targets),
      source_(name, "x", absent_logits(name, widened(inputs)), -1, loss.options.score, problem),
      layer_(source_, inputs, settings.tf32, logits_),
      loss_call_(source_, targets, loss, Kind::kInteger) {
  if (inputs.residual) source_.checks().fail("residual is set; expected none for a loss");
  if (loss.options.dim) source_.checks().fail("dim is set; expected none, as the classes are last");
  if (const int64_t features = inputs.weight.shape[1];
      settings.frozen_features < 0 || settings.frozen_features > features) {
    source_.checks().fail("frozen_features is ", settings.frozen_features, "; expected 0 to ",
                          features);
  }
  if (settings.teacher != nullptr) bind_teacher(*settings.teacher);
}

void LinearLossCall::bind_teacher(const Teacher& teacher) {
  const LinearInputs& inputs = teacher.inputs;
  const Checks& checks = source_.checks();
  const std::string name = std::string(name_) + ", for the teacher";
  const Dims shape = logit_shape(name, widened(inputs));
  make_scorers(Checks(name), teacher.score, {}, false);
  if (shape != source_.x().shape) {
    checks.fail("the teacher's logits have shape ", shape, "; expected the student's, ",
                source_.x().shape);
  }
  if (reduced_dtype(inputs.weight.dtype) != reduced_dtype(inputs_.weight.dtype)) {
    checks.fail<TypeError>("teacher_weight has type ", inputs.weight.dtype, " and weight ",
                           inputs_.weight.dtype, "; expected float64 for both or neither");
  }
  if (inputs.residual) checks.fail("the teacher's residual is set; expected none for a loss");
  source_.input("teacher_x", inputs.x);
  source_.input("teacher_weight", inputs.weight);
  if (inputs.bias) {
    checks.shape("teacher_bias", source_.input("teacher_bias", *inputs.bias),
                 {inputs.weight.shape[0]});
  }
}

KeptGradients LinearLossCall::bind_kept(bool writes) {
  const Checks& checks = source_.checks();
  const KeptGradients& kept = settings_.kept;
  if (!kept.logits && !kept.x && !kept.weight && !kept.bias) return {};
  if (!loss_.is_reduced() || !loss_.options.saved || loss_.options.shard) {
    checks.fail("kept is set; expected it only for a mean or a sum, with saved and no shard");
  }
  if (kept.bias && !inputs_.bias) checks.fail("kept.bias is set; expected it only with a bias");
  const auto bind = [&](const char* name, const std::optional<View>& view, const Dims& shape) {
    if (view) {
      checks.shape(name, writes ? source_.output(name, *view) : source_.input(name, *view), shape);
    }
    return with_strides(view);
  };
  const auto logits = bind("kept.logits", kept.logits, kept.logits ? kept.logits->shape : Dims{});
  return {.logits = logits ? std::optional(unpadded(*logits)) : std::nullopt,
          .x = bind("kept.x", kept.x, inputs_.x.shape),
          .weight = bind("kept.weight", kept.weight, inputs_.weight.shape),
          .bias = bind("kept.bias", kept.bias, {inputs_.weight.shape[0]})};
}

View LinearLossCall::unpadded(View kept) const {
  constexpr std::string_view kName = "kept.logits";
  const Checks& checks = source_.checks();
  checks.dtype(kName, kept, inputs_.weight.dtype);
  if (kept.dtype == DType::kFloat16) {
    checks.fail<TypeError>(kName, " has type float16, which would underflow; expected kept.x and ",
                           "kept.weight in its place");
  }
  Dims padded = source_.x().shape;
  int64_t& length = padded[padded.size() - 1];
  if (kept.shape.size() == padded.size()) length = std::max(length, kept.shape[padded.size() - 1]);
  length = round_up(length, int64_t{Arena::kAlignment} / size_of(kept.dtype));
  checks.shape(kName, kept, padded);
  checks.dense(kName, kept);
  if (reinterpret_cast<std::uintptr_t>(kept.data) % Arena::kAlignment != 0) {
    checks.fail(kName, " is at address ", kept.data, "; expected a multiple of ",
                Arena::kAlignment);
  }
  kept.strides = dense_strides(padded);
  kept.shape = source_.x().shape;
  return kept;
}

Gradients LinearLossCall::bind_gradients(const Gradients& wanted) {
  const ScoreOptions& score = source_.score();
  if (settings_.teacher != nullptr) refuse_score_gradients(source_, wanted);
  const auto bind = [&](const char* name, const std::optional<View>& view, const ConstView* of) {
    gradient_of(source_, name, view, of);
    return with_strides(view);
  };
  return {.x = bind("gradients.x", wanted.x, &inputs_.x),
          .mask = bind("gradients.mask", wanted.mask, score.mask ? &*score.mask : nullptr),
          .temperature = bind("gradients.temperature", wanted.temperature,
                              std::get_if<ConstView>(&score.temperature)),
          .state_sum = bind("gradients.state_sum", wanted.state_sum, nullptr),
          .target = bind("gradients.target", wanted.target, nullptr),
          .v = bind("gradients.v", wanted.v, nullptr),
          .weight = bind("gradients.weight", wanted.weight, &inputs_.weight),
          .bias = bind("gradients.bias", wanted.bias, inputs_.bias ? &*inputs_.bias : nullptr),
          .residual = bind("gradients.residual", wanted.residual, nullptr)};
}

Backend& LinearLossCall::start(const Context& context) {
  source_.finish(Order::kLogical);
  return loss_call_.start(context);
}

LinearLoss LinearLossCall::of_model(const Backend& backend, const LinearInputs& inputs,
                                    const ScoreSource& source) const {
  const DType dtype = inputs.weight.dtype;
  const bool is_wide = (!settings_.is_invariant && has_few_float_rows(widened(inputs).x)) ||
                       dtype == DType::kFloat64 ||
                       (inputs.bias && inputs.bias->dtype == DType::kFloat64);
  // Tiles of any other operand are usually copied.
  const MatrixView aligned{nowhere(), dtype, 1, 1, Arena::kAlignment, 1};
  return {
      .name = name_,
      .inputs = inputs,
      .loss = loss_,
      .source = problem_,
      .targets = targets_,
      .shape = source_.x().shape,
      .tf32 = settings_.tf32,
      .is_invariant = settings_.is_invariant,
      .frozen_features = settings_.frozen_features,
      .is_wide = is_wide,
      .is_fusable = !is_wide && inputs.weight.shape[1] > 0 &&
                    backend.fuses_loss(source, targets_, Logits{.x = aligned, .weight = aligned})};
}

LinearLoss LinearLossCall::checked(const Backend& backend) {
  LinearLoss call = of_model(backend, inputs_, problem_);
  bool are_fusable = call.is_fusable;
  if (const Teacher* teacher = settings_.teacher) {
    ScoreSource source = problem_;
    source.wide_scores = make_scorers(source_.checks(), teacher->score, {}, false).needs_wide;
    call.teacher = &teacher_.emplace(of_model(backend, teacher->inputs, source));
    teacher_->loss.options.score = teacher->score;
    // What a fused kernel leaves of a model tells neither a hidden entry nor a slope.
    teacher_->is_fusable &= !problem_.masking.given;
    call.is_fusable &= !problem_.masking.given && !problem_.narrow_scorer.caps();
    are_fusable = call.is_fusable && teacher_->is_fusable;
  }
  // With fewer, ordering the rows would cost what it saves. cuBLAS takes its sizes from the host.
  const TileSize fewest = call.is_on_cuda() ? TileSize{257, 2048} : TileSize{65, 256};
  const int64_t rows = problem_.rows.count;
  call.skips_rows = (are_fusable || !call.is_on_cuda()) && rows >= fewest.rows &&
                    rows <= std::numeric_limits<int>::max() && problem_.length() >= fewest.classes;
  return call;
}

Budget LinearLossCall::budget(Backend& backend) const {
  std::size_t held = loss_.options.shard ? loss_.options.shard->reserved : 0;
  const auto hold = [&](const std::optional<View>& view) {
    if (view) held += element_count(view->shape) * size_of(view->dtype);
  };
  if (const auto& saved = loss_.options.saved) {
    hold(saved->rows);
    if (loss_.is_mean()) hold(saved->denominator);
  }
  const KeptGradients& kept = settings_.kept;
  for (const auto* view : {&kept.logits, &kept.x, &kept.weight, &kept.bias}) hold(*view);
  return {backend, settings_.max_workspace, held};
}

}  // namespace softfuse
