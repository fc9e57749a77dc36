// The kernels of masks, dropout, gradients, losses and top-k, for the sanitizers: see
// kernels_test.cc.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "arrays.h"

namespace softfuse::testing {
namespace {

class TrainingTest : public ArrayTest {
 protected:
  static constexpr double kScale = 0.5;

  // The last of `rows` rows that lie side by side, or one after another, without options.
  void check_plain(int64_t rows, int64_t length, bool side_by_side) {
    SCOPED_TRACE(::testing::Message() << rows << " x " << length << ", " << side_by_side);
    free_arrays();
    const Dims shape = side_by_side ? Dims{length, rows} : Dims{rows, length};
    const int64_t dim = side_by_side ? 0 : 1;
    const auto last_row = [&](const View& array) {
      const Numbers all = tail(array, rows * length);
      Numbers row(length);
      for (int64_t i = 0; i < length; ++i) {
        row[i] = all[side_by_side ? (i + 1) * rows - 1 : (rows - 1) * length + i];
      }
      return row;
    };
    const auto expect_last_row = [&](const View& array, const auto& expected) {
      const Numbers found = last_row(array);
      for (int64_t i = 0; i < length; ++i) {
        ASSERT_NEAR(found[i], expected(i), 1e-2 * std::abs(expected(i)) + 1e-5);
      }
    };
    const View x = random(shape);
    const View out = empty(shape);
    const View gradient = empty(shape);
    softmax(x, out, {.dim = dim}, context());
    const Numbers from = last_row(x);
    const Numbers results = last_row(out);
    const double dot = std::inner_product(from.begin(), from.end(), results.begin(), 0.0);
    softmax_backward_from_output(out, x, {.x = gradient}, {.dim = dim}, context());
    expect_last_row(gradient, [&](int64_t i) { return results[i] * (from[i] - dot); });

    const DType reduced = reduced_dtype(dtype());
    const StateView state{empty({rows}, reduced), empty({rows}, reduced)};
    const View upstream = random({}, reduced);
    softmax_state(x, state, {.dim = dim}, context());
    logsumexp_backward(x, state, upstream, {.x = gradient}, {.dim = dim}, context());
    const double factor = tail(upstream, 1)[0];
    expect_last_row(gradient, [&](int64_t i) { return factor * results[i]; });

    const View target = integers(std::vector<int64_t>(rows, length - 1));
    const View losses = empty({rows}, reduced);
    double sum = 0;
    for (const double score : from) sum += std::exp(score);
    const double mean = std::reduce(from.begin(), from.end()) / static_cast<double>(length);
    for (const double smoothing : {0.0, 0.5}) {
      cross_entropy(x, target, losses,
                    {.dim = dim, .reduction = Reduction::kNone, .label_smoothing = smoothing},
                    context());
      EXPECT_NEAR(tail(losses, 1)[0], std::log(sum) - std::lerp(from.back(), mean, smoothing),
                  1e-5);
    }
  }

  // The last row is checked.
  void check(int64_t rows, int64_t length) {
    for (const bool with_mask : {false, true}) {
      SCOPED_TRACE(::testing::Message() << rows << " x " << length << ", mask " << with_mask);
      free_arrays();
      shape_ = {rows, length};
      x_ = random(shape_);
      score_ = {.scale = kScale};
      Numbers scores = tail(x_, length);
      for (double& score : scores) score *= kScale;
      if (with_mask) {
        const View mask = random({length});
        std::vector<int64_t> lengths(rows, length);
        for (int64_t row = 0; row < rows - 1; ++row) lengths[row] = row * 37 % length;
        score_.mask = mask;
        score_.lengths = integers(lengths);
        std::ranges::transform(scores, tail(mask, length), scores.begin(), std::plus());
      }
      probabilities_.resize(length);
      std::ranges::transform(scores, probabilities_.begin(), [](double s) { return std::exp(s); });
      const double sum = std::reduce(probabilities_.begin(), probabilities_.end());
      for (double& probability : probabilities_) probability /= sum;

      const View totals = empty({rows}, reduced_dtype(dtype()));
      logsumexp(x_, totals, {.score = score_}, context());
      EXPECT_NEAR(tail(totals, 1)[0], std::log(sum), 1e-5);
      check_softmax();
      check_loss(with_mask ? 0.25 : 0);
      check_topk();
    }
  }

 private:
  [[nodiscard]] int64_t length() const { return shape_[1]; }

  template <class Expected>
  void expect_row(const View& array, const Expected& expected) {
    Numbers row(length());
    for (int64_t i = 0; i < length(); ++i) row[i] = expected(i);
    expect_near(array, row);
  }

  void check_softmax() {
    const View out = empty(shape_);
    const View upstream = random(shape_);
    const View gradient = empty(shape_);
    const Numbers from = tail(upstream, length());
    SoftmaxOptions options{.score = score_};
    softmax(x_, out, options, context());
    expect_row(out, [&](int64_t i) { return probabilities_[i]; });
    softmax_backward_from_output(out, upstream, {.x = gradient}, options, context());
    const double dot = std::inner_product(from.begin(), from.end(), probabilities_.begin(), 0.0);
    expect_row(gradient, [&](int64_t i) { return kScale * probabilities_[i] * (from[i] - dot); });

    const auto per_row = [&] { return empty({shape_[0]}, reduced_dtype(dtype())); };
    const StateView state{per_row(), per_row()};
    const View of_sum = per_row();
    softmax_state(x_, state, {.score = score_}, context());
    SoftmaxOptions by_state{.score = score_, .state = state};
    softmax_backward_from_output(out, upstream, {.state_sum = of_sum}, by_state, context());
    by_state.grad_state_sum = of_sum;
    softmax_backward_from_output(out, upstream, {.x = gradient}, by_state, context());
    expect_row(gradient, [&](int64_t i) { return kScale * probabilities_[i] * (from[i] - dot); });

    const double total = std::reduce(from.begin(), from.end());
    log_softmax(x_, out, options, context());
    log_softmax_backward_from_output(out, upstream, {.x = gradient}, options, context());
    expect_row(gradient, [&](int64_t i) { return kScale * (from[i] - probabilities_[i] * total); });

    options.dropout = {.rate = 0.5, .seed = std::uint64_t{7}};
    const View dropped = empty(shape_, DType::kFloat32);
    softmax(x_, dropped, options, context());
    const Numbers kept = tail(dropped, length());
    expect_row(dropped, [&](int64_t i) { return kept[i] == 0 ? 0 : 2 * probabilities_[i]; });
    Gradients gradients{.x = gradient};
    if (score_.mask) gradients.mask = empty({length()});
    softmax_backward(x_, upstream, gradients, options, context());
    const double kept_dot = std::inner_product(from.begin(), from.end(), kept.begin(), 0.0);
    expect_row(gradient, [&](int64_t i) {
      return kScale * (kept[i] * from[i] - probabilities_[i] * kept_dot);
    });
  }

  void check_loss(double smoothing) {
    const DType reduced = reduced_dtype(dtype());
    const int64_t rows = shape_[0];
    const View target = integers(std::vector<int64_t>(rows, length() - 1));
    const View upstream = random({}, reduced);
    const View gradient = empty(shape_);
    const CrossEntropyOptions options{
        .score = score_,
        .label_smoothing = smoothing,
        .saved = SavedLoss{empty({rows, kSavedPerRow}, reduced), empty({}, reduced)}};
    cross_entropy(x_, target, empty({}, reduced), options, context());
    cross_entropy_backward(x_, target, upstream, {.x = gradient}, options, context());
    const double factor = kScale * tail(upstream, 1)[0] / rows;
    expect_row(gradient, [&](int64_t i) {
      return factor *
             (probabilities_[i] - smoothing / length() - (i == length() - 1 ? 1 - smoothing : 0));
    });
  }

  void check_topk() {
    const Dims shape{shape_[0], std::min<int64_t>(length(), score_.mask ? 300 : 5)};
    const TopKView out{empty(shape, reduced_dtype(dtype())), empty(shape, DType::kInt64)};
    softmax_topk(x_, shape[1], out, {.score = score_}, context());
    Numbers sorted = probabilities_;
    std::ranges::sort(sorted, std::greater());
    const Numbers values = tail(out.values, shape[1]);
    const Numbers indices = tail(out.indices, shape[1]);
    Numbers direct(length());
    for (int64_t i = 0; i < shape[1]; ++i) {
      ASSERT_NEAR(values[i], sorted[i], 1e-5 * sorted[i]);
      direct.at(static_cast<std::size_t>(indices[i])) = values[i] * values[i];
    }
    const View gradient = empty(shape_);
    softmax_topk_backward(x_, out.indices, out.values, {.x = gradient}, {.score = score_},
                          context());
    const double dot = std::reduce(direct.begin(), direct.end());
    expect_row(gradient, [&](int64_t i) { return kScale * (direct[i] - probabilities_[i] * dot); });
  }

  Dims shape_;
  View x_;
  ScoreOptions score_;
  Numbers probabilities_;
};

TEST_P(TrainingTest, ShortRows) {
  for (const int64_t length : {5, 16, 33, 128, 197, 301, 1024})
    check(length < 100 ? 131 : 9, length);
}

TEST_P(TrainingTest, LongRows) {
  for (const int64_t length : {1025, 1032, 4096, 20'001, 50'257}) check(3, length);
}

TEST_P(TrainingTest, PlainRows) {
  for (const int64_t length : {5, 16, 61, 128, 1001}) check_plain(131, length, false);
  check_plain(2, 70'001, false);
  for (const int64_t rows : {67, 72}) {
    for (const int64_t length : {5, 150, 4100}) check_plain(rows, length, true);
  }
}

TEST_P(TrainingTest, RowsOfManyChunks) { check(2, 270'001); }

INSTANTIATE_TEST_SUITE_P(Backends, TrainingTest, every_backend_and_type(), name_of);

}  // namespace
}  // namespace softfuse::testing
