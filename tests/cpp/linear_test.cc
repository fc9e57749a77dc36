// The kernels of the linear operations, for the sanitizers: see kernels_test.cc.
#include <cmath>
#include <numeric>

#include "arrays.h"

namespace softfuse::testing {
namespace {

struct Sizes {
  int64_t rows;
  int64_t features;
  int64_t classes;
};

enum class Form : std::uint8_t { kPlain, kTransposed, kResidual };

constexpr double kScale = 0.125;

// Of a softmax, in double.
struct Expected {
  Numbers out;
  Numbers of_x;
  Numbers of_weight;
  Numbers of_bias;

  Expected(const Sizes& sizes, const Numbers& x, const Numbers& weight, const Numbers& added,
           const Numbers& upstream)
      : out(upstream.size()), of_x(x.size()), of_weight(weight.size()), of_bias(added.size()) {
    const auto [rows, features, classes] = sizes;
    for (int64_t i = 0; i < rows; ++i) {
      double* row = &out[i * classes];
      const double* own_x = &x[i * features];
      for (int64_t j = 0; j < classes; ++j) {
        row[j] = std::exp(
            kScale * std::inner_product(own_x, own_x + features, &weight[j * features], added[j]));
      }
      const double sum = std::reduce(row, row + classes);
      const double dot = std::inner_product(row, row + classes, &upstream[i * classes], 0.0) / sum;
      for (int64_t j = 0; j < classes; ++j) {
        row[j] /= sum;
        const double gradient = kScale * row[j] * (upstream[i * classes + j] - dot);
        of_bias[j] += gradient;
        for (int64_t k = 0; k < features; ++k) {
          of_x[i * features + k] += gradient * weight[j * features + k];
          of_weight[j * features + k] += gradient * own_x[k];
        }
      }
    }
  }
};

class LinearTest : public ArrayTest {
 protected:
  void check(const Sizes& sizes) {
    for (const Form form : {Form::kPlain, Form::kTransposed, Form::kResidual}) {
      const Dims named{sizes.rows, sizes.features, sizes.classes, static_cast<int>(form)};
      SCOPED_TRACE(::testing::PrintToString(named));
      free_arrays();
      check_form(sizes, form);
    }
  }

 private:
  void check_form(const Sizes& sizes, Form form) {
    const auto [rows, features, classes] = sizes;
    const View x = random({rows, features});
    View weight = random({classes, features});
    const View added = random({classes});
    const View upstream = random({rows, classes});
    Numbers weights = tail(weight, classes * features);
    if (form == Form::kTransposed) {
      weight.strides = {1, classes};
      const Numbers stored = weights;
      for (int64_t i = 0; i < classes * features; ++i)
        weights[i] = stored[i % features * classes + i / features];
    }
    const Expected expected(sizes, tail(x, rows * features), weights, tail(added, classes),
                            tail(upstream, rows * classes));

    const View out = empty(upstream.shape);
    const View of_x = empty(x.shape);
    const View of_weight = empty(weight.shape);
    const View of_added = empty(added.shape);
    LinearInputs inputs{.x = x, .weight = weight};
    Gradients gradients{.x = of_x, .weight = of_weight};
    (form == Form::kResidual ? inputs.residual : inputs.bias) = added;
    (form == Form::kResidual ? gradients.residual : gradients.bias) = of_added;
    const LinearOptions options{.score = {.scale = kScale}};
    in_exact_workspace([&](const Context& own) { linear_softmax(inputs, out, options, own); });
    const auto kept = form == Form::kResidual ? std::nullopt : std::optional<ConstView>(out);
    in_exact_workspace([&](const Context& own) {
      linear_softmax_backward(inputs, kept, upstream, gradients, options, own);
    });
    expect_near(out, expected.out);
    expect_near(of_x, expected.of_x);
    expect_near(of_weight, expected.of_weight);
    expect_near(of_added, expected.of_bias);
    for (const int64_t k : {3, 40}) check_choice(inputs, sizes, std::min(k, classes), expected.out);
  }

  void check_choice(const LinearInputs& inputs, const Sizes& sizes, int64_t k, const Numbers& out) {
    const TopKView chosen{empty({sizes.rows, k}, reduced_dtype(dtype())),
                          empty({sizes.rows, k}, DType::kInt64)};
    in_exact_workspace([&](const Context& own) {
      linear_softmax_topk(inputs, k, chosen, {.score = {.scale = kScale}}, own);
    });
    Numbers best(out.end() - sizes.classes, out.end());
    Numbers named;
    for (const double index : tail(chosen.indices, k))
      named.push_back(best.at(static_cast<std::size_t>(index)));
    std::ranges::sort(best, std::greater());
    best.resize(k);
    expect_near(chosen.values, best);
    expect_near(chosen.values, named);
  }
};

TEST_P(LinearTest, OddSizes) {
  check({1, 3, 2});
  check({133, 37, 301});
}

TEST_P(LinearTest, FewClasses) {
  check({300, 136, 10});
  check({65, 8, 128});
}

TEST_P(LinearTest, AboutAThousandClasses) { check({130, 16, 1000}); }

// On a GPU, enough rows that a block takes several tiles, and stores one during the next.
TEST_P(LinearTest, ManyTiles) {
  const int64_t rows = on_gpu() ? 18'000 : 1000;
  constexpr int64_t kFeatures = 8;
  for (const int64_t classes : {72, 67}) {
    const View x = random({rows, kFeatures});
    const View weight = random({classes, kFeatures});
    const View out = empty({rows, classes});
    linear_softmax({.x = x, .weight = weight}, out, {.score = {.scale = kScale}}, context());
    const Expected expected({rows, kFeatures, classes}, tail(x, rows * kFeatures),
                            tail(weight, classes * kFeatures), Numbers(classes),
                            Numbers(rows * classes));
    expect_near(out, expected.out);
  }
}

TEST_P(LinearTest, FewRowsOfManyClasses) {
  check({1, 72, 4104});
  check({20, 8, 9001});
}

INSTANTIATE_TEST_SUITE_P(Backends, LinearTest, every_backend_and_type(), name_of);

}  // namespace
}  // namespace softfuse::testing
