// The kernels of attention, for the sanitizers: see kernels_test.cc.
#include <numeric>

#include "expected_product.h"

namespace softfuse::testing {
namespace {

// Every head shares the one key head.
struct Sizes {
  int64_t heads;
  int64_t m;
  int64_t n;
  int64_t size;
  int64_t width;
};

enum class Form : std::uint8_t { kCausal, kLengths, kKeep, kAdded, kPacked, kBlocks };

class AttentionTest : public ArrayTest {
 protected:
  void check(const Sizes& sizes) {
    for (const Form form :
         {Form::kCausal, Form::kLengths, Form::kKeep, Form::kAdded, Form::kPacked, Form::kBlocks}) {
      const Dims named{sizes.m, sizes.n, sizes.size, static_cast<int>(form)};
      SCOPED_TRACE(::testing::PrintToString(named));
      free_arrays();
      check_form(sizes, form);
    }
  }

 private:
  static constexpr double kScale = 1.0 / 64;
  static constexpr int64_t kKeptKeys = 190;  // A mask then hides whole tiles.

  Numbers all_of(const View& array) { return tail(array, element_count(array.shape)); }

  // Sets the form's options, and returns what they add to one head's scores.
  Numbers choose(const Sizes& sizes, Form form, AttentionOptions& options) {
    const auto [heads, m, n, size, width] = sizes;
    ScoreOptions& score = options.score;
    if (form == Form::kAdded) {
      const View mask = random({m, n});
      score.mask = mask;
      return all_of(mask);
    }
    const int64_t length = n / 2 + 1;
    std::vector<std::byte> keep(m * n);
    Numbers added(m * n);
    for (int64_t at = 0; at < m * n; ++at) {
      bool is_kept = at % 3 != 0 && at % n < kKeptKeys;
      if (form == Form::kCausal) is_kept = at % n <= at / n;
      if (form == Form::kLengths) is_kept = at % n < length;
      if (form == Form::kPacked) is_kept = at / n < m / 2 ? at % n < 9 : at % n >= length;
      if (form == Form::kBlocks)
        is_kept = (at / n / 128 + at % n / 128) % 2 == 0 || at % n == n - 1;
      keep[at] = static_cast<std::byte>(is_kept);
      added[at] = is_kept ? 0 : -kInfinity<double>;
    }
    if (form == Form::kCausal) score.causal = Causal::kUpperLeft;
    if (form == Form::kKeep || form == Form::kBlocks) {
      score.mask = upload(keep, {m, n}, DType::kBool);
    }
    if (form == Form::kLengths) {
      View lengths = integers({length});
      lengths.shape = {1, 1};
      score.lengths = lengths;
    }
    if (form == Form::kPacked) {
      options.cu_seqlens = integers({0, m / 2, m / 2, m});
      options.cu_seqlens_k = integers({0, 9, length, n});
    }
    return added;
  }

  void check_form(const Sizes& sizes, Form form) {
    const auto [heads, m, n, size, width] = sizes;
    const View q = random({heads, m, size});
    const View k = random({1, n, size});
    const View v = random({1, n, width});
    const View upstream = random({heads, m, width});
    AttentionOptions options{.scale = kScale};
    const Numbers added = choose(sizes, form, options);

    const auto per_row = [&] { return empty({heads, m}, reduced_dtype(dtype())); };
    const PartView part{empty(upstream.shape), {per_row(), per_row()}};
    const View of_q = empty(q.shape);
    const View of_k = empty(k.shape);
    const View of_v = empty(v.shape);
    AttentionGradients gradients{.q = of_q, .k = of_k, .v = of_v};
    if (form == Form::kAdded) gradients.mask = empty({m, n});
    const AttentionInputs inputs{.q = q, .k = k, .v = v};
    in_exact_workspace(
        [&](const Context& own) { attention_and_state(inputs, part, options, own); });
    in_exact_workspace([&](const Context& own) {
      attention_backward(inputs, part, {.out = upstream}, gradients, options, own);
    });

    const Numbers queries = all_of(q);
    const Numbers keys = all_of(k);
    Numbers scores(heads * m * n);
    for (int64_t at = 0; at < std::ssize(scores); ++at) {
      const double* query = &queries[at / n * size];
      const double dot = std::inner_product(query, query + size, &keys[at % n * size], 0.0);
      scores[at] = kScale * dot + added[at % (m * n)];
    }
    const ExpectedProduct expected(n, scores, all_of(v), all_of(upstream));
    Numbers of_queries(queries.size());
    Numbers of_keys(keys.size());
    for (int64_t at = 0; at < std::ssize(scores); ++at) {
      const double of_dot = kScale * expected.of_scores[at];
      for (int64_t i = 0; i < size; ++i) {
        of_queries[at / n * size + i] += of_dot * keys[at % n * size + i];
        of_keys[at % n * size + i] += of_dot * queries[at / n * size + i];
      }
    }
    expect_near(part.out, expected.out);
    expect_near(of_q, of_queries);
    expect_near(of_k, of_keys);
    expect_near(of_v, expected.of_v);
  }
};

TEST_P(AttentionTest, OddSizes) {
  check({2, 33, 77, 5, 7});
  check({1, 65, 70, 137, 131});
}

TEST_P(AttentionTest, AlignedSizes) {
  check({2, 136, 300, 64, 56});
  check({1, 130, 264, 128, 128});
  check({1, 40, 136, 256, 8});
  check({1, 200, 272, 64, 64});
}

// Reaches the code that computes spoiled rows again.
TEST_P(AttentionTest, AHiddenKeyOfNaN) {
  constexpr int64_t kRows = 40;
  constexpr int64_t kKeys = 136;
  constexpr int64_t kSize = 64;
  const View q = random({kRows, kSize});
  std::vector<std::byte> bytes = random_elements(dtype(), kKeys * kSize);
  std::vector<std::byte> keep(kKeys, std::byte{1});
  keep[0] = {};
  const AttentionOptions options{.scale = 1.0 / 64,
                                 .score = {.mask = upload(keep, {kKeys}, DType::kBool)}};
  const auto step = [&] {
    const View keys = upload(bytes, {kKeys, kSize}, dtype());
    const auto per_row = [&] { return empty({kRows}, reduced_dtype(dtype())); };
    const PartView part{empty(q.shape), {per_row(), per_row()}};
    const View of_q = empty(q.shape);
    attention_and_state({q, keys, keys}, part, options, context());
    attention_backward({q, keys, keys}, part, {.out = q}, {.q = of_q}, options, context());
    return std::pair(part.out, of_q);
  };
  const auto clean = step();
  std::fill_n(bytes.begin(), kSize * size_of(dtype()), std::byte{0xff});
  const auto spoiled = step();
  expect_near(spoiled.first, tail(clean.first, kRows * kSize));
  expect_near(spoiled.second, tail(clean.second, kRows * kSize));
}

TEST_P(AttentionTest, BadOffsetsStayInsideTheArrays) {
  constexpr int64_t kTokens = 300;
  constexpr int64_t kSize = 64;
  constexpr int64_t kGood = 100;  // The last sequence's tokens.
  const View q = random({kTokens, kSize});
  const auto step = [&](int64_t second) {
    const AttentionOptions options{.scale = 1.0 / 64,
                                   .cu_seqlens = integers({0, second, kTokens - kGood, kTokens})};
    const auto per_row = [&] { return empty({kTokens}, reduced_dtype(dtype())); };
    const PartView part{empty(q.shape), {per_row(), per_row()}};
    const AttentionGradients gradients{empty(q.shape), empty(q.shape), empty(q.shape)};
    attention_and_state({q, q, q}, part, options, context());
    attention_backward({q, q, q}, part, {.out = q}, gradients, options, context());
    return part.out;
  };
  const Numbers clean = tail(step(50), kGood * kSize);
  for (const int64_t bad : {int64_t{-1}, kTokens + 1, std::numeric_limits<int64_t>::min()}) {
    if (on_gpu()) {
      expect_near(step(bad), clean);
    } else {
      EXPECT_THROW(step(bad), std::invalid_argument);
    }
  }
}

TEST_P(AttentionTest, BadPagesStayInsideTheArrays) {
  constexpr int64_t kPageSize = 24;
  constexpr int64_t kLength = 3 * kPageSize - 5;
  for (const int64_t size : {int64_t{5}, int64_t{64}}) {
    const View q = random({2, 3, 2, size});
    const View pool = random({3, 1, kPageSize, size});
    View dense = pool;
    dense.shape = {kLength, size};
    const View expected = empty(q.shape);
    attention({q, dense, dense}, expected, {}, context());

    const auto attend = [&](int64_t page, int64_t length) {
      View table = integers({0, page, 2, -1, 0, 1, 2, 99});
      table.shape = {2, 4};
      const AttentionInputs inputs{.q = q,
                                   .k = pool,
                                   .v = pool,
                                   .page_table = table,
                                   .key_lengths = integers({length, kLength})};
      const View out = empty(q.shape);
      in_exact_workspace([&](const Context& own) { attention(inputs, out, {}, own); });
      return out;
    };
    expect_near(attend(1, kLength), tail(expected, element_count(q.shape)));
    for (const auto& [page, length] :
         {std::pair<int64_t, int64_t>{3, kLength}, {-1, kLength}, {1, 999}}) {
      if (on_gpu()) {
        expect_near(attend(page, length), tail(expected, element_count(q.shape) / 2));
      } else {
        EXPECT_THROW(attend(page, length), std::invalid_argument);
      }
    }
  }
}

// A long prefill, a long and a short decoding step and some padding, against dense calls.
TEST_P(AttentionTest, MixedBatchesOfPages) {
  constexpr int64_t kKeys = 1200;
  const std::vector<int64_t> offsets{0, 70, 71, 74};
  const std::vector<int64_t> lengths{131, kKeys, 9};
  std::vector<std::byte> small(kKeys * 48);  // Finite in both kinds of float8.
  for (std::size_t i = 0; i < small.size(); ++i)
    small[i] = static_cast<std::byte>(i * 37 % 251 & 0xb7);
  std::vector<View> caches{random({kKeys, 48})};
  if (dtype() != DType::kFloat64) caches.push_back(upload(small, {kKeys, 48}, DType::kFloat8E4M3));

  const View q = random({2, 80, 48});
  for (const View& cache : caches) {
    for (const int64_t page_size : {int64_t{3}, int64_t{16}}) {
      const int64_t pages = kKeys / page_size;
      std::vector<int64_t> order(pages);
      std::iota(order.begin(), order.end(), 0);
      const ConstView table{integers(order).data, DType::kInt64, {3, pages}, {0, 1}, q.device};
      const ConstView pool{cache.data, cache.dtype, {pages, 1, page_size, 48}, {}, q.device};
      const AttentionInputs inputs{.q = q,
                                   .k = pool,
                                   .v = pool,
                                   .page_table = table,
                                   .key_lengths = integers(lengths),
                                   .v_scale = 0.5};
      AttentionOptions options{.score = {.causal = Causal::kLowerRight},
                               .cu_seqlens = integers(offsets)};
      const View out = empty(q.shape);
      in_exact_workspace([&](const Context& exact) { attention(inputs, out, options, exact); });

      options.cu_seqlens.reset();
      for (std::size_t i = 0; i < lengths.size(); ++i) {
        View own = q;  // In the second head.
        own.data = static_cast<std::byte*>(q.data) + (80 + offsets[i]) * 48 * size_of(dtype());
        own.shape = {offsets[i + 1] - offsets[i], 48};
        const ConstView keys{cache.data, cache.dtype, {lengths[i], 48}, {}, q.device};
        const View expected = empty(own.shape);
        attention({.q = own, .k = keys, .v = keys, .v_scale = 0.5}, expected, options, context());
        expect_near({out.data, out.dtype, {80 + offsets[i + 1], 48}},
                    tail(expected, element_count(own.shape)));
      }
    }
  }
}

TEST_P(AttentionTest, FewLongRows) { check({3, 2, 4104, 8, 8}); }

TEST_P(AttentionTest, MoreTilesThanMultiprocessors) { check({on_gpu() ? 75 : 7, 129, 66, 8, 8}); }

INSTANTIATE_TEST_SUITE_P(Backends, AttentionTest, every_backend_and_type(), name_of);

}  // namespace
}  // namespace softfuse::testing
