// cross_entropy and token_logprobs, forward and backward.
#include "softfuse/losses.h"

#include <algorithm>
#include <cmath>

#include "ops/gradient_call.h"

namespace softfuse {
namespace {

int64_t class_axis(std::string_view operation, const ConstView& logits,
                   std::optional<int64_t> dim) {
  const Checks checks(operation);
  if (logits.shape.empty()) checks.fail("logits is 0-d; expected an axis of classes");
  if (!dim && logits.shape.size() > 2) {
    checks.fail("logits has shape ", logits.shape, " and there is no dim; expected dim=-1 for ",
                "classes along the last axis, or dim=1 as in PyTorch");
  }
  return dim.value_or(-1);
}

// Binds and checks what the forward and backward passes share.
class TargetsCall {
 public:
  TargetsCall(SourceCall& call, Targets& targets, const ConstView& target, Kind kind,
              int64_t ignore_index)
      : call_(call),
        checks_(call.checks()),
        targets_(targets),
        target_(call.input("target", target, kind)) {
    RowLayout& layout = call.layout();
    while (!layout.reduced()[axis_]) ++axis_;
    targets.ignore_index = ignore_index;
    targets.are_indices = !is_float(target.dtype);
    if (targets.are_indices) {
      checks_.shape("target", target_, layout.row_shape());
      layout.bind(targets.index, target_);
      return;
    }
    if (target.shape != layout.shape()) {
      checks_.fail("target is floating-point with shape ", target.shape,
                   "; expected probabilities of shape ", layout.shape(), ", or integers");
    }
    if (ignore_index >= 0) {
      checks_.fail("ignore_index is ", ignore_index,
                   " and target holds probabilities; expected class indices to ignore");
    }
    layout.bind(targets.probabilities, target_);
  }

  void bind_options(const CrossEntropyOptions& options) {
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
    checks_.shape("class_weight", weights, {classes()});
    for (std::size_t axis = axis_ + 1; axis < call_.x().shape.size(); ++axis) {
      weights.shape.push_back(1);
      weights.strides.push_back(0);
    }
    call_.layout().bind(targets_.class_weight, weights);
  }

  // Gives the denominator, if there is a mean.
  Operand bind_saved(const SavedLoss& saved, bool writes, bool is_mean) {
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
    return is_mean ? operand_of(checked("saved.denominator", saved.denominator, {})) : Operand{};
  }

  // On CUDA, an index out of range makes its row NaN instead.
  Backend& start(const Context& context) {
    Backend& backend = call_.start(context);
    if (!targets_.are_indices || !call_.reads_host_arrays()) return backend;
    for_each_element(target_, [&](const Operand& array, int64_t offset) {
      const int64_t index = array.integer_at(offset);
      if (index != targets_.ignore_index && (index < 0 || index >= classes())) {
        checks_.fail<std::out_of_range>("target holds ", index, "; expected one of the ", classes(),
                                        " classes from 0, or the ignore_index ",
                                        targets_.ignore_index);
      }
    });
    return backend;
  }

 private:
  [[nodiscard]] int64_t classes() const { return call_.x().shape[axis_]; }

  SourceCall& call_;
  const Checks& checks_;
  Targets& targets_;
  const ConstView& target_;
  std::size_t axis_ = 0;
};

// Where a state is all that the loss needs, the row kernels find it.
void run_forward(Backend& backend, LossProblem& problem, Summation* sum) {
  const int64_t rows = problem.rows.count;
  auto& leaves = problem.leaves;
  RowProblem states;
  static_cast<ScoreSource&>(states) = problem;
  states.sink = Sink::kState;
  const bool saves = problem.targets.state.present();
  const DType state_type = reduced_dtype(problem.x.dtype);
  std::byte* scratch = nullptr;

  const bool reserved = backend.reserve_for([&](Arena& arena) {
    if (sum != nullptr) sum->place(arena);
    if (rows == 0) return;
    if (problem.needs_totals()) {
      leaves.length = backend.leaf_length(problem);
      leaves.per_row = std::max<int64_t>(ceil_div(problem.length(), leaves.length), 1);
      leaves.totals = arena.take<Totals<double, LossSums>>(rows * leaves.per_row);
      return;
    }
    scratch = arena.take<std::byte>(static_cast<int64_t>(backend.workspace_size(states)));
    if (saves) return;
    for (Operand* half : {&problem.targets.state.max, &problem.targets.state.sum}) {
      *half = {arena.take<std::byte>(rows * size_of(state_type)), state_type,
               dense_strides(problem.rows)};
    }
  });
  if (!reserved) return;

  if (sum != nullptr) {
    problem.terms = sum->terms();
    problem.weights = sum->weights();
  }
  if (rows > 0 && problem.needs_totals()) {
    backend.sweep(problem, Pass::kMeasure);
  } else if (rows > 0) {
    states.state = problem.targets.state;
    backend.run(states, scratch);
  }
  backend.run_task(problem);
  if (sum != nullptr) sum->run(backend);
}

const SavedLoss& required(const Checks& checks, const std::optional<SavedLoss>& saved) {
  if (!saved) checks.fail("options.saved is not set; expected what the forward pass wrote there");
  return *saved;
}

}  // namespace

void cross_entropy(const ConstView& logits, const ConstView& target, const View& out,
                   const CrossEntropyOptions& options, const Context& context) {
  constexpr std::string_view kName = "cross_entropy";
  LossProblem problem;
  SourceCall call(kName, "logits", logits, class_axis(kName, logits, options.dim), options.score,
                  problem);
  TargetsCall targets(call, problem.targets, target, Kind::kNumber, options.ignore_index);
  targets.bind_options(options);
  const bool is_mean = options.reduction == Reduction::kMean;
  const Operand denominator =
      options.saved ? targets.bind_saved(*options.saved, true, is_mean) : Operand{};

  std::optional<Summation> sum;
  if (options.reduction == Reduction::kNone) {
    call.bind_reduction(problem.out, "out", out);
  } else {
    call.checks().shape("out", out, {});
    call.checks().dtype("out", out, reduced_dtype(logits.dtype));
    sum.emplace(call.checks(), call.layout().row_shape(), call.output("out", out));
    if (is_mean) sum->make_mean(denominator);
  }
  call.finish(Order::kLogical);
  run_forward(targets.start(context), problem, sum ? &*sum : nullptr);
}

void cross_entropy_backward(const ConstView& logits, const ConstView& target,
                            const ConstView& grad_out, const Gradients& gradients,
                            const CrossEntropyOptions& options, const Context& context) {
  constexpr std::string_view kName = "cross_entropy_backward";
  GradientCall call(kName, Forward::kCrossEntropy, "logits", logits,
                    class_axis(kName, logits, options.dim), options.score);
  GradientProblem& problem = call.problem();
  SourceCall& source = call.source();
  TargetsCall targets(source, problem.targets, target, Kind::kNumber, options.ignore_index);
  targets.bind_options(options);
  problem.denominator = targets.bind_saved(required(source.checks(), options.saved), false,
                                           options.reduction == Reduction::kMean);
  if (options.reduction != Reduction::kNone) source.checks().shape("grad_out", grad_out, {});
  source.bind_per_row(problem.row_upstream, "grad_out", grad_out);
  call.bind_gradients(gradients, nullptr, &target);
  call.run(targets.start(context));
}

void token_logprobs(const ConstView& logits, const ConstView& target, const TokenResults& out,
                    const TokenOptions& options, const Context& context) {
  constexpr std::string_view kName = "token_logprobs";
  LossProblem problem;
  problem.tokens = true;
  SourceCall call(kName, "logits", logits, class_axis(kName, logits, -1), options.score, problem);
  TargetsCall targets(call, problem.targets, target, Kind::kInteger, options.ignore_index);
  if (options.saved) targets.bind_saved(*options.saved, true, false);
  call.bind_reduction(problem.out, "out.logprobs", out.logprobs);
  if (out.entropy) call.bind_reduction(problem.entropy, "out.entropy", *out.entropy);
  call.finish(Order::kLogical);
  run_forward(targets.start(context), problem, nullptr);
}

void token_logprobs_backward(const ConstView& logits, const ConstView& target,
                             const TokenGradients& grad_out, const Gradients& gradients,
                             const TokenOptions& options, const Context& context) {
  constexpr std::string_view kName = "token_logprobs_backward";
  GradientCall call(kName, Forward::kTokenLogProbs, "logits", logits, class_axis(kName, logits, -1),
                    options.score);
  GradientProblem& problem = call.problem();
  SourceCall& source = call.source();
  TargetsCall targets(source, problem.targets, target, Kind::kInteger, options.ignore_index);
  targets.bind_saved(required(source.checks(), options.saved), false, false);
  source.bind_per_row(problem.row_upstream, "grad_out.logprobs", grad_out.logprobs);
  if (grad_out.entropy) {
    source.bind_per_row(problem.entropy_upstream, "grad_out.entropy", *grad_out.entropy);
  }
  call.bind_gradients(gradients);
  call.run(targets.start(context));
}

}  // namespace softfuse
