// The linear losses and their shards, for the sanitizers: see kernels_test.cc.
#include <cmath>
#include <numeric>
#include <string>

#include "arrays.h"

namespace softfuse::testing {
namespace {

constexpr double kScale = 0.125;

enum class Kept : std::uint8_t { kNothing, kLogits, kGradients };

struct Head {
  int64_t rows;
  int64_t features;
  int64_t classes;
  LinearInputs inputs;
  View target;

  // In double, for the sum of the losses.
  Numbers losses;
  Numbers of_x;
  Numbers of_weight;
  Numbers of_bias;
};

Numbers negated(Numbers numbers) {
  for (double& each : numbers) each = -each;
  return numbers;
}

class LinearLossTest : public ArrayTest {
 protected:
  Head make_head(int64_t rows, int64_t features, int64_t classes, bool has_bias = true) {
    free_arrays();
    std::vector<int64_t> targets(rows);
    for (int64_t i = 0; i < rows; ++i)
      targets[i] = i % 5 == 1 ? -100 : classes - 1 - i * 7 % classes;
    const View x = random({rows, features});
    const View weight = random({classes, features});
    const View bias = random({classes});
    Head head{rows,
              features,
              classes,
              {x, weight, has_bias ? std::optional<ConstView>(bias) : std::nullopt},
              integers(targets),
              Numbers(rows),
              Numbers(rows * features),
              Numbers(classes * features),
              Numbers(classes)};
    const Numbers xs = tail(x, rows * features);
    const Numbers weights = tail(weight, classes * features);
    const Numbers biases = has_bias ? tail(bias, classes) : Numbers(classes);
    for (int64_t i = 0; i < rows; ++i) {
      if (targets[i] < 0) continue;
      const double* own = &xs[i * features];
      Numbers row(classes);
      for (int64_t j = 0; j < classes; ++j) {
        row[j] = std::exp(
            kScale * std::inner_product(own, own + features, &weights[j * features], biases[j]));
      }
      const double sum = std::reduce(row.begin(), row.end());
      head.losses[i] = std::log(sum / row[targets[i]]);
      for (int64_t j = 0; j < classes; ++j) {
        const double gradient = kScale * (row[j] / sum - (j == targets[i] ? 1 : 0));
        head.of_bias[j] += gradient;
        for (int64_t k = 0; k < features; ++k) {
          head.of_x[i * features + k] += gradient * weights[j * features + k];
          head.of_weight[j * features + k] += gradient * own[k];
        }
      }
    }
    return head;
  }

  View reduced(const Dims& shape) { return empty(shape, reduced_dtype(dtype())); }

  View one() {
    const float value = 1;
    return upload(std::as_bytes(std::span(&value, 1)), {}, DType::kFloat32);
  }

  LinearCrossEntropyOptions options_for(const Head& head, Kept keep) {
    LinearCrossEntropyOptions options{
        .loss = {.score = {.scale = kScale},
                 .reduction = Reduction::kSum,
                 .saved = SavedLoss{reduced({head.rows, kSavedPerRow})}}};
    if (keep == Kept::kLogits) options.kept.logits = empty({head.rows, round_up(head.classes, 8)});
    if (keep == Kept::kGradients) {
      options.kept = {.x = reduced(head.inputs.x.shape),
                      .weight = reduced(head.inputs.weight.shape),
                      .bias = reduced({head.classes})};
      if (!head.inputs.bias) options.kept.bias.reset();
    }
    return options;
  }

  // As the refusal of none names it.
  static std::size_t least_for(const Head& head, const View& out,
                               LinearCrossEntropyOptions options) {
    options.max_workspace = 0;
    try {
      linear_cross_entropy(head.inputs, head.target, out, options);
    } catch (const std::invalid_argument& refusal) {
      const std::string message = refusal.what();
      return std::stoull(message.substr(message.find("least ") + 6));
    }
    ADD_FAILURE() << "a max_workspace of 0 was accepted";
    return 0;
  }

  void check_step(const Head& head, Kept keep, bool is_tight) {
    const View out = reduced({});
    const View upstream = one();
    LinearCrossEntropyOptions options = options_for(head, keep);
    if (is_tight) options.max_workspace = least_for(head, out, options);
    const View of_x = empty(head.inputs.x.shape);
    const View of_weight = empty(head.inputs.weight.shape);
    const auto of_bias = head.inputs.bias ? std::optional(empty({head.classes})) : std::nullopt;
    in_exact_workspace([&](const Context& own) {
      linear_cross_entropy(head.inputs, head.target, out, options, own);
    });
    in_exact_workspace([&](const Context& own) {
      linear_cross_entropy_backward(head.inputs, head.target, upstream,
                                    {.x = of_x, .weight = of_weight, .bias = of_bias}, options,
                                    own);
    });
    expect_near(out, {std::reduce(head.losses.begin(), head.losses.end())});
    expect_near(of_x, head.of_x);
    expect_near(of_weight, head.of_weight);
    if (of_bias) expect_near(*of_bias, head.of_bias);
  }

  void check(const Head& head, bool is_tight) {
    for (const Kept keep : {Kept::kNothing, Kept::kLogits, Kept::kGradients}) {
      SCOPED_TRACE(static_cast<int>(keep));
      if (keep != Kept::kLogits || dtype() != DType::kFloat16) check_step(head, keep, is_tight);
    }
  }
};

TEST_P(LinearLossTest, OddSizes) {
  check(make_head(1, 3, 2), false);
  check(make_head(133, 24, 301), false);
}

TEST_P(LinearLossTest, InTheLeastWorkspace) { check(make_head(201, 16, 259), true); }

// Of a size at which a GPU skips them too, and cuts the sums of x's gradient into pieces.
TEST_P(LinearLossTest, IgnoredRowsAreSkipped) {
  check(make_head(300, 8, 4099, false), false);
  check_step(make_head(260, 8, 2051), Kept::kNothing, true);
}

TEST_P(LinearLossTest, PredictionsAndOptionsStayWithinTheirArrays) {
  const Head head = make_head(260, 8, 2051);
  const View predictions = empty({head.rows}, DType::kInt64);
  const TokenResults out{reduced({head.rows}), std::nullopt, predictions};
  const View mask = empty({head.rows, head.classes});
  linear_softmax(head.inputs, mask, {.score = {.scale = 0}});  // The same number everywhere.
  const LinearTokenOptions options{{.score = {.scale = kScale, .mask = mask},
                                    .saved = SavedLoss{reduced({head.rows, kSavedPerRow})}}};
  in_exact_workspace([&](const Context& own) {
    linear_token_logprobs(head.inputs, head.target, out, options, own);
  });
  const View of_x = empty(head.inputs.x.shape);
  const View upstream = one();
  in_exact_workspace([&](const Context& own) {
    linear_token_logprobs_backward(head.inputs, head.target, {upstream}, {.x = of_x}, options, own);
  });
  expect_near(out.logprobs, negated(head.losses));
  expect_near(of_x, negated(head.of_x));
}

// A teacher with a scale of 0 is uniform, and the KL from it is a wholly smoothed loss less its
// entropy.
TEST_P(LinearLossTest, DivergenceFromAUniformTeacher) {
  for (const auto& [rows, classes] : {std::pair(37, 301), std::pair(260, 2051)}) {
    Head head = make_head(rows, 8, classes);
    head.target = integers(std::vector<int64_t>(rows));
    const View of_x[] = {empty(head.inputs.x.shape), empty(head.inputs.x.shape)};
    const View out[] = {reduced({}), reduced({})};
    const View upstream = one();
    LinearCrossEntropyOptions smoothed = options_for(head, Kept::kNothing);
    smoothed.loss.label_smoothing = 1;
    linear_cross_entropy(head.inputs, head.target, out[0], smoothed);
    linear_cross_entropy_backward(head.inputs, head.target, upstream, {.x = of_x[0]}, smoothed);

    const LinearDivergenceOptions options{
        .loss = {.score = {.scale = kScale},
                 .reduction = Reduction::kSum,
                 .saved = SavedLoss{reduced({rows, 2 * kSavedPerRow})}},
        .teacher_scale = 0};
    in_exact_workspace([&](const Context& own) {
      linear_divergence(head.inputs, head.inputs, out[1], options, own);
    });
    in_exact_workspace([&](const Context& own) {
      linear_divergence_backward(head.inputs, head.inputs, upstream, {.x = of_x[1]}, options, own);
    });
    EXPECT_NEAR(tail(out[1], 1)[0], tail(out[0], 1)[0] - rows * std::log(classes), 1e-3 * rows);
    expect_near(of_x[1], tail(of_x[0], rows * head.features));
  }
}

TEST_P(LinearLossTest, ShardsMerge) {
  const Head head = make_head(37, 16, 300);
  const View totals = empty({2, head.rows, kTotalsPerRow}, DType::kFloat64);
  const View merged = empty({head.rows, kTotalsPerRow}, DType::kFloat64);
  const TokenResults out{reduced({head.rows}), reduced({head.rows})};
  const auto run = [&](Span own, const Shard& shard) {
    const auto cut = [&](ConstView array, int64_t step) {
      array.data = static_cast<const std::byte*>(array.data) + own.first * step * size_of(dtype());
      array.shape[0] = own.size();
      return array;
    };
    const LinearInputs inputs{head.inputs.x, cut(head.inputs.weight, head.features),
                              cut(head.inputs.bias.value_or(ConstView{}), 1)};
    const ScoreOptions score{.scale = kScale, .piece = Piece{own.first, head.classes}};
    in_exact_workspace([&](const Context& context) {
      linear_token_logprobs(inputs, head.target, out, {{.score = score, .shard = shard}}, context);
    });
  };
  View own = merged;
  own.data = totals.data;
  run({0, 41}, {.totals = own});
  own.data = static_cast<double*>(totals.data) + head.rows * kTotalsPerRow;
  run({41, 300}, {.totals = own});
  merge_loss_totals(totals, merged);
  run({0, 41}, {.step = Shard::Step::kFinish, .totals = merged});
  expect_near(out.logprobs, negated(head.losses));
}

TEST_P(LinearLossTest, MistakesAreRefused) {
  const Head head = make_head(4, 8, 9);
  const auto expect_refusal = [&](const LinearCrossEntropyOptions& options, const char* part) {
    try {
      linear_cross_entropy(head.inputs, head.target, reduced({}), options);
      ADD_FAILURE() << "accepted, though " << part;
    } catch (const std::exception& refusal) {
      EXPECT_NE(std::string(refusal.what()).find(part), std::string::npos) << refusal.what();
    }
  };
  expect_refusal({.loss = {.dim = 1}}, "dim is set");
  expect_refusal({.loss = {.shard = Shard{}}}, "shard is set, but no piece");
  expect_refusal({.kept = {.x = reduced({4, 8})}}, "kept is set");
  LinearCrossEntropyOptions options = options_for(head, Kept::kNothing);
  options.kept.logits = empty({4, 9});
  expect_refusal(options, dtype() == DType::kFloat16 ? "would underflow" : "has shape (4, 9)");
}

INSTANTIATE_TEST_SUITE_P(Backends, LinearLossTest, every_backend_and_type(), name_of);

}  // namespace
}  // namespace softfuse::testing
