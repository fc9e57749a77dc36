// The kernels of softmax_matmul and merge_outputs, for the sanitizers: see kernels_test.cc.
#include "expected_product.h"

namespace softfuse::testing {
namespace {

struct Sizes {
  int64_t batch;
  int64_t m;
  int64_t n;
  int64_t d;
};

enum class Form : std::uint8_t { kPlain, kLengths, kMask };

class MatmulTest : public ArrayTest {
 protected:
  void check(const Sizes& sizes) {
    for (const Form form : {Form::kPlain, Form::kLengths, Form::kMask}) {
      const Dims named{sizes.batch, sizes.m, sizes.n, sizes.d, static_cast<int>(form)};
      SCOPED_TRACE(::testing::PrintToString(named));
      free_arrays();
      check_last_matrix(sizes, form);
    }
  }

 private:
  void check_last_matrix(const Sizes& sizes, Form form) {
    const auto [batch, m, n, d] = sizes;
    const View a = random({batch, m, n});
    const View v = random({batch, n, d});
    const View upstream = random({batch, m, d});
    const View of_a = empty(a.shape);
    const View of_v = empty(v.shape);
    Gradients gradients{.x = of_a, .v = of_v};
    MatmulOptions options;
    Numbers added(n);
    if (form == Form::kLengths) {
      const int64_t length = n / 2 + 1;
      View lengths = integers({length});
      lengths.shape = {1, 1};
      options.score.lengths = lengths;
      std::fill(added.begin() + length, added.end(), -kInfinity<double>);
    } else if (form == Form::kMask) {
      const View mask = random({n});
      options.score.mask = mask;
      gradients.mask = empty({n});
      added = tail(mask, n);
    }

    const PartView part = empty_part(sizes);
    softmax_matmul_and_state(a, v, part, options, context());
    softmax_matmul_backward(a, v, part, {.out = upstream}, gradients, options, context());
    Numbers scores = tail(a, m * n);
    for (int64_t at = 0; at < m * n; ++at) scores[at] += added[at % n];
    const ExpectedProduct expected(n, scores, tail(v, n * d), tail(upstream, m * d));
    expect_near(part.out, expected.out);
    expect_near(of_a, expected.of_scores);
    expect_near(of_v, expected.of_v);
    if (form == Form::kPlain) check_merge(sizes, part, upstream);
  }

  // Copies of a part merge into the same result, and share its gradient evenly.
  void check_merge(const Sizes& sizes, const PartView& part, const View& upstream) {
    constexpr int kCopies = 8;
    const PartView merged = empty_part(sizes);
    const View gradient = empty(part.out.shape);
    merge_outputs(std::vector<ConstPartView>(kCopies, part), merged, context());
    merge_outputs_backward(part, merged, {.out = upstream}, {.x = gradient}, context());
    expect_near(merged.out, tail(part.out, sizes.d));
    Numbers share = tail(upstream, sizes.d);
    for (double& each : share) each /= kCopies;
    expect_near(gradient, share);
  }

  PartView empty_part(const Sizes& sizes) {
    const auto per_row = [&] { return empty({sizes.batch, sizes.m}, reduced_dtype(dtype())); };
    return {empty({sizes.batch, sizes.m, sizes.d}), {per_row(), per_row()}};
  }
};

TEST_P(MatmulTest, OddSizes) {
  check({2, 33, 77, 5});
  check({1, 257, 197, 137});
}

TEST_P(MatmulTest, AlignedSizes) {
  check({2, 40, 648, 128});
  check({1, 256, 328, 64});
  check({1, 256, 72, 264});
}

// On a GPU, enough work tiles that none is split, so that each goes round its stages.
TEST_P(MatmulTest, TallMatrices) { check({on_gpu() ? 133 : 7, 520, 40, 8}); }

// On a GPU, enough tiles that a block of floats takes a strip of them.
TEST_P(MatmulTest, ManyFlatMatrices) { check({on_gpu() ? 1600 : 7, 2, 100, 8}); }

TEST_P(MatmulTest, FewLongRowsAndFewKeys) {
  check({1, 2, 4104, 8});
  check({1, 2500, 8, 8});
}

INSTANTIATE_TEST_SUITE_P(Backends, MatmulTest, every_backend_and_type(), name_of);

}  // namespace
}  // namespace softfuse::testing
