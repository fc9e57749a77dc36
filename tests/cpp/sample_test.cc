// The kernels of sampling, for the sanitizers: see kernels_test.cc.
#include "arrays.h"

namespace softfuse::testing {
namespace {

constexpr int64_t kRows = 4;

class SampleTest : public ArrayTest {
 protected:
  View new_integers(const Dims& shape) { return empty(shape, DType::kInt64); }
  View new_reals(const Dims& shape) { return empty(shape, reduced_dtype(dtype())); }
  Numbers all_of(const View& array) { return tail(array, element_count(array.shape)); }

  // Each token has the log-probability that the filtered softmax gives it.
  void check(int64_t classes, const SampleOptions& options) {
    SCOPED_TRACE(classes);
    const View x = random({kRows, classes});
    const View logs = new_reals(x.shape);
    const int64_t top = std::min<int64_t>(classes, 3);
    const TopKView best{new_reals({kRows, top}), new_integers({kRows, top})};
    const LogprobsView report{Logprobs::kFiltered, new_reals({kRows}), new_integers({kRows}), best};
    const SampleView out{new_integers({kRows}), report};
    in_exact_workspace([&](const Context& context) {
      sample(x, out, options, context);
      filtered_softmax(x, logs, {options.score, options.filters, true}, context);
    });
    const Numbers every = all_of(logs);
    const Numbers tokens = all_of(out.tokens);
    const Numbers found = all_of(report.values);
    for (int64_t row = 0; row < kRows; ++row)
      EXPECT_NEAR(found[row], every.at(row * classes + static_cast<int64_t>(tokens[row])), 1e-4);
  }
};

TEST_P(SampleTest, Filters) {
  for (const int64_t classes : {1, 255, 1030, 20'001}) {
    free_arrays();
    check(classes, {.seed = 1});
    check(classes, {.score = {.temperature = 0}});
    check(classes, {.filters = {.top_k = 20, .top_p = 0.9}, .seed = 1, .position = 2});
    check(classes, {.score = {.temperature = 50},
                    .filters = {.top_k = integers({0, 5000, 0, 700}), .top_p = 0.1},
                    .seed = integers({1, 2, 3, 4})});
    check(classes, {.score = {.softcap = 5, .mask = random({classes})},
                    .filters = {.top_p = 0.9,
                                .min_p = 0.01,
                                .allowed = integers(std::vector<int64_t>((classes + 31) / 32, 7))},
                    .seed = 1});
  }
}

TEST_P(SampleTest, DraftsThatCannotBeWrongAreAccepted) {
  constexpr int64_t kClasses = 1030;
  const View x = random({3, kClasses});
  const View guess{x.data, x.dtype, {2, kClasses}, {}, x.device};
  const View probabilities = new_reals(guess.shape);
  const View draft = new_integers({2});
  const VerifiedView out{new_integers({3}), new_integers({})};
  const SampleOptions options{.filters = {.top_p = 0.9}, .seed = 3};
  in_exact_workspace([&](const Context& context) {
    filtered_softmax(guess, probabilities, {.filters = options.filters}, context);
    sample(guess, {draft}, options, context);
    verify_draft({x, draft, probabilities}, out, options, context);
  });
  EXPECT_EQ(all_of(out.counts), Numbers{3});
}

TEST_P(SampleTest, TheWaysOfALinearLayerAgreeOnItsBestClass) {
  for (const int64_t rows : {3, 200}) {
    const LinearInputs layer{random({rows, 64}), random({701, 64}), random({701})};
    Numbers first;
    for (const SampleOptions& options : {SampleOptions{.score = {.temperature = 0}},
                                         {.filters = {.top_k = 1}, .seed = 0},
                                         {.filters = {.top_p = 0}, .seed = 0}}) {
      const View tokens = new_integers({rows});
      in_exact_workspace([&](const Context& own) { linear_sample(layer, {tokens}, options, own); });
      if (first.empty()) first = all_of(tokens);
      EXPECT_EQ(all_of(tokens), first);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, SampleTest, every_backend_and_type(), name_of);

}  // namespace
}  // namespace softfuse::testing
