#include "ops/common/gradient_call.h"

#include <algorithm>
#include <variant>

#include "ops/common/overlap.h"

namespace softfuse {

const ConstView* gradient_of(SourceCall& call, std::string_view name,
                             const std::optional<View>& wanted, const ConstView* argument) {
  if (!wanted) return nullptr;
  if (argument == nullptr || !is_float(argument->dtype)) {
    call.checks().fail(name, " is set; expected it only for a floating-point array argument");
  }
  call.checks().shape(name, *wanted, argument->shape);
  return &call.output(name, *wanted);
}

void refuse_layer_gradients(SourceCall& call, const Gradients& gradients) {
  gradient_of(call, "gradients.weight", gradients.weight, nullptr);
  gradient_of(call, "gradients.bias", gradients.bias, nullptr);
  gradient_of(call, "gradients.residual", gradients.residual, nullptr);
}

void refuse_score_gradients(SourceCall& call, const Gradients& gradients) {
  if (gradients.mask || gradients.temperature || gradients.state_sum || gradients.target ||
      gradients.v) {
    call.checks().fail("gradients has one that is not the student's; expected only those");
  }
}

GradientCall::GradientCall(std::string_view operation, Forward forward, std::string_view x_name,
                           const ConstView& x, const Axes& dim, const ScoreOptions& score,
                           const std::optional<TileOrigin>& tile)
    : source_(operation, x_name, x, dim, score, problem_, tile) {
  problem_.forward = forward;
}

void GradientCall::bind_gradients(const Gradients& gradients, const ConstView* state_sum,
                                  const ConstView* target) {
  const ScoreOptions& score = source_.score();
  gradient_of(source_, "gradients.v", gradients.v, nullptr);
  refuse_layer_gradients(source_, gradients);
  if (const ConstView* view = gradient_of(source_, "gradients.x", gradients.x, &source_.x())) {
    source_.layout().bind(problem_.x_gradient, *view);
  }
  if (const ConstView* view = gradient_of(source_, "gradients.target", gradients.target, target)) {
    source_.layout().bind(problem_.target_gradient, *view);
  }
  mask_gradient_ =
      gradient_of(source_, "gradients.mask", gradients.mask, score.mask ? &*score.mask : nullptr);
  temperature_gradient_ = gradient_of(source_, "gradients.temperature", gradients.temperature,
                                      std::get_if<ConstView>(&score.temperature));
  state_gradient_ = gradient_of(source_, "gradients.state_sum", gradients.state_sum, state_sum);
  source_.finish(Order::kLogical);
  // The temperature's gradient is what is left of sums that cancel, and float32 would show it.
  if (temperature_gradient_ != nullptr && problem_.needs_totals() &&
      problem_.x.dtype == DType::kFloat32) {
    problem_.wide = true;
  }
}

MaskGradientMap GradientCall::plan_mask_gradient(const Backend& backend) const {
  constexpr int64_t kFewestPerPart = 16;
  const RowLayout& layout = source_.layout();
  const Dims& shape = layout.shape();
  const ConstView& out = *mask_gradient_;
  const Dims row_steps = dense_strides(shape_without(shape, layout.reduced(), true));
  const Dims entry_steps = dense_strides(shape_without(shape, ~layout.reduced(), true));
  const std::size_t missing = shape.size() - out.shape.size();

  AxisList kept(3, Order::kLogical);
  AxisList summed(2, Order::kLogical);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const bool reduced = layout.reduced()[axis];
    (axis >= missing && out.shape[axis - missing] != 1 ? kept : summed)
        .add(shape[axis], {reduced ? 0 : row_steps[axis], reduced ? entry_steps[axis] : 0,
                           broadcast_stride(out, axis, shape.size())});
  }
  const auto traversal_of = [&](AxisList& axes) {
    const Extent extent = checked_extent(source_.checks(), "the mask's gradient has", axes);
    return MaskGradientMap::Traversal{extent, axes.strides(0), axes.strides(1)};
  };
  MaskGradientMap map{
      .kept = traversal_of(kept), .summed = traversal_of(summed), .out = operand_of(out)};
  map.out.strides = kept.strides(2);

  const MapShape wanted = backend.map_shape();
  if (map.kept.rows.step[0] == 0 && map.kept.entries.step[0] == 1) map.width = wanted.fragment_size;
  const int64_t most_parts = std::max<int64_t>(map.summed.extent.count / kFewestPerPart, 1);
  map.parts = std::clamp<int64_t>(wanted.items / map.fragments(), 1, most_parts);
  return map;
}

void GradientCall::run(Backend& backend) {
  plan(backend);
  if (backend.reserve_for([&](Arena& arena) { place(arena); })) launch(backend);
}

void GradientCall::run_in(Arena& arena, const Backend& backend) {
  plan(backend);
  place(arena);
  launch(backend);
}

void GradientCall::plan(const Backend& backend) {
  auto& chunks = problem_.chunks;
  chunks.length = backend.chunk_length(problem_);
  chunks.per_row = std::max<int64_t>(ceil_div(problem_.length(), chunks.length), 1);
  is_one_pass_ = problem_.needs_totals() ? chunks.per_row == 1 : backend.absorbs_map(problem_);

  Dims shape = source_.layout().row_shape();
  if (state_gradient_ != nullptr) state_sum_.emplace(source_.checks(), shape, *state_gradient_);
  shape.push_back(chunks.per_row);
  if (temperature_gradient_ != nullptr) {
    temperature_sum_.emplace(source_.checks(), shape, *temperature_gradient_);
  }
  if (mask_gradient_ != nullptr && !is_empty(*mask_gradient_)) {
    mask_ = plan_mask_gradient(backend);
    if (mask_->parts > 1) mask_sum_.emplace(mask_->kept.extent, mask_->parts, mask_->out);
  }
}

void GradientCall::place(Arena& arena) {
  const int64_t rows = problem_.rows.count;
  auto& chunks = problem_.chunks;
  if (!is_one_pass_ && problem_.needs_totals()) {
    chunks.totals = arena.take<Totals<double, GradientSums>>(rows * chunks.per_row);
  }
  if (!is_one_pass_ || mask_) {
    problem_.coefficients = problem_.wide
                                ? static_cast<void*>(arena.take<Coefficients<double>>(rows))
                                : arena.take<Coefficients<float>>(rows);
  }
  problem_.chosen.scores = arena.take<double>(rows * problem_.chosen.k);
  for (auto* sum : {&temperature_sum_, &state_sum_, &mask_sum_}) {
    if (*sum) (*sum)->place(arena);
  }
}

void GradientCall::launch(const Backend& backend) {
  if (temperature_sum_) problem_.temperature_terms = temperature_sum_->terms();
  if (state_sum_) problem_.state_terms = state_sum_->terms();
  if (problem_.rows.count > 0) reduce_rows(backend);
  if (mask_) {
    mask_->problem = problem_;
    if (mask_sum_) mask_->partials = mask_sum_->terms();
    backend.run_map(*mask_);
  }
  for (const auto* sum : {&temperature_sum_, &state_sum_, &mask_sum_}) {
    if (*sum) (*sum)->run(backend);
  }
}

void GradientCall::reduce_rows(const Backend& backend) const {
  if (problem_.chosen.k > 0) backend.run_map(ChosenScoresMap{problem_, problem_.chosen});
  if (problem_.targets.per_row == 1 || problem_.temperature_terms != nullptr) {
    run_passes(backend, problem_);
    return;
  }
  GradientProblem dense = problem_;
  dense.leaves_hits = true;
  run_passes(backend, dense);
  if (problem_.x_gradient.present()) backend.run_map(HitMap{problem_});
}

void GradientCall::run_passes(const Backend& backend, const GradientProblem& problem) const {
  if (is_one_pass_) {
    backend.reduce_rows(problem, Pass::kWhole);
    return;
  }
  if (problem.needs_totals()) backend.reduce_rows(problem, Pass::kMeasure);
  backend.run_map(problem);
  if (problem.x_gradient.present() || problem.target_gradient.present() ||
      problem.temperature_terms != nullptr) {
    backend.reduce_rows(problem, Pass::kApply);
  }
}

}  // namespace softfuse
