// What only C++ callers meet: views, contexts, workspaces and exceptions.
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <new>
#include <string>
#include <vector>

#include "softfuse/softfuse.h"

namespace {
std::atomic<int> allocations = 0;
}  // namespace

// Counts every allocation of the program.
void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace softfuse {
namespace {

template <class Error, class Call>
std::string message_of(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

std::size_t softmax_workspace(const View& x, const Context& context = {}) {
  return workspace_size([&](const Context& query) { softmax(x, x, {}, query); }, context);
}

TEST(Api, OptionsAreDesignatedInitialisers) {
  const std::array<float, 4> x{0, 1, 3, 1};
  const std::array<float, 2> temperature{1, 2};
  std::array<double, 4> out{};
  softmax(view(x.data(), {2, 2}), view(out.data(), {2, 2}),
          {.dim = 0, .score = {.scale = 2, .temperature = view(temperature.data(), {2})}});
  EXPECT_NEAR(out[0], 1 / (1 + std::exp(6.0)), 1e-15);
  EXPECT_EQ(out[1], 0.5);
}

TEST(Api, OptionsTakeWhatOneWouldWrite) {
  const std::array<float, 4> x{0, 2, 0, 2};
  const std::vector<std::int64_t> shape{2, 2};
  std::array<float, 4> out{};
  const auto result = [&](const SoftmaxOptions& options) {
    softmax(view(x.data(), shape), view(out.data(), std::vector<std::size_t>{2, 2}), options);
    return out;
  };
  EXPECT_EQ(result({.score = {.temperature = 2}}), result({.score = {.scale = 0.5}}));
  EXPECT_EQ(result({.score = {.scale = {}, .temperature = {}}}), result({}));
  EXPECT_EQ(result({.dropout = {.rate = 0.5, .seed = 42}}),
            result({.dropout = {.rate = 0.5, .seed = std::uint64_t{42}}}));
  EXPECT_EQ(result({.score = {.window = {.left = 128, .right = 0}}}),
            result({.score = {.causal = Causal::kSquare}}));
  EXPECT_EQ(result({.score = {.causal = Causal::kLowerRight, .piece = {0, 8}}}), result({}));
  EXPECT_EQ(result({.score = {.window = Window{0, 0}, .piece = Piece{0, 2}}}),
            (std::array<float, 4>{1, 0, 0, 1}));
  EXPECT_THROW(result({.score = {.piece = {.start = 1}}}), std::invalid_argument);
}

TEST(Api, AttentionTellsAScaleOf1FromNone) {
  const std::array<float, 8> k{0, 0, 0, 0, 1, 1, 1, 1};
  const std::array<float, 2> v{0, 1};
  const auto weight = [&](const AttentionOptions& options) {
    float out = 0;
    attention({view(&k[4], {1, 4}), view(k.data(), {2, 4}), view(v.data(), {2, 1})},
              view(&out, {1, 1}), options);
    return out;
  };
  EXPECT_FLOAT_EQ(weight({}), 1 / (1 + std::exp(-2.0F)));
  EXPECT_FLOAT_EQ(weight({.score = {.scale = 1.0}}), 1 / (1 + std::exp(-4.0F)));
  EXPECT_EQ(weight({.score = {.scale = 0.25}}), weight({.scale = 0.25}));
  EXPECT_EQ(message_of<std::invalid_argument>([&] { weight({.scale = 2, .score = {.scale = 3}}); }),
            "attention: scale and score.scale are set; expected one");
}

TEST(Api, AxesAreOneSeveralOrAll) {
  const std::array<float, 24> x{};
  std::array<float, 3> out{};
  logsumexp(view(x.data(), {2, 3, 4}), view(out.data(), {1, 3, 1}), {.dim = {0, -1}});
  EXPECT_FLOAT_EQ(out[2], std::log(8.0F));
  logsumexp(view(x.data(), {2, 3, 4}), view(out.data(), {}), {.dim = Axes::all()});
  EXPECT_FLOAT_EQ(out[0], std::log(24.0F));
  EXPECT_EQ(reduced_shape({2, 3, 4}, 1), (Dims{2, 4}));
  EXPECT_EQ(message_of<std::invalid_argument>(
                [&] { softmax(view(x.data(), {3}), view(out.data(), {3}), {.dim = {}}); }),
            "softfuse: dim is {}; expected an axis, several, or Axes::all()");
}

TEST(Api, ACallThatIsGivenItsWorkspaceAllocatesNothing) {
  for (const Dims& shape : {Dims{8, 50'000}, Dims{1, 400'000}}) {
    std::vector<float> values(400'000);
    const View x = view(values.data(), shape);
    Context context{.threads = 2};
    std::vector<std::byte> workspace(softmax_workspace(x, context));
    ASSERT_FALSE(workspace.empty());
    context.workspace = workspace;

    const int before = allocations;
    softmax(x, x, {}, context);
    EXPECT_EQ(allocations, before);
    EXPECT_FLOAT_EQ(values.back(), 1.0F / static_cast<float>(shape[1]));
  }
}

TEST(Api, ATrainingStepInOneWorkspace) {
  const std::array<float, 6> logits{0, 0, 9, 0, 0, 0};
  const std::array<std::int64_t, 2> target{1, -100};
  const std::array<bool, 3> mask{true, true, false};
  std::array<float, 2 * kSavedPerRow> saved{};
  std::array<float, 6> gradient{};
  float denominator = 0;
  float loss = -1;
  const float one = 1;
  const ConstView x = view(logits.data(), {2, 3});
  const CrossEntropyOptions options{
      .score = {.mask = view(mask.data(), {3})},
      .saved = SavedLoss{view(saved.data(), {2, kSavedPerRow}), view(&denominator, {})}};
  const auto step = [&](const Context& context) {
    cross_entropy(x, view(target.data(), {2}), view(&loss, {}), options, context);
    cross_entropy_backward(x, view(target.data(), {2}), view(&one, {}),
                           {.x = view(gradient.data(), {2, 3})}, options, context);
  };
  std::vector<std::byte> workspace(workspace_size(step));
  EXPECT_EQ(loss, -1);

  const int before = allocations;
  step({.workspace = workspace});
  EXPECT_EQ(allocations, before);
  EXPECT_FLOAT_EQ(loss, std::log(2.0F));
  EXPECT_EQ(gradient, (std::array<float, 6>{0.5, -0.5, 0, 0, 0, 0}));
}

TEST(Api, BackwardPassesRefuseWhatTheyCannotGive) {
  const std::array<float, 4> values{};
  const std::int64_t first = 0;
  std::array<float, 4> written{};
  const ConstView x = view(values.data(), {4});
  const View out = view(written.data(), {4});
  const auto refusal = [](const auto& call) { return message_of<std::invalid_argument>(call); };
  EXPECT_EQ(refusal([&] { softmax_backward(x, x, {.mask = out}); }),
            "softmax_backward: gradients.mask is set; expected it only for a floating-point array "
            "argument");
  EXPECT_EQ(refusal([&] { softmax_backward(x, out, {.x = out}); }),
            "softmax_backward: gradients.x overlaps grad_out; expected separate memory");
  EXPECT_TRUE(refusal([&] {
                softmax_backward_from_output(x, x, {.x = out}, {.score = {.softcap = 1}});
              }).ends_with("or the backward pass that takes x"));
  EXPECT_TRUE(refusal([&] {
                cross_entropy_backward(x, view(&first, {}), view(values.data(), {}), {.x = out},
                                       {});
              }).starts_with("cross_entropy_backward: options.saved is not set"));
  EXPECT_EQ(refusal([&] { log_softmax(x, out, {.dropout = {.rate = 0.5}}); }),
            "log_softmax: dropout is 0.5; expected 0, as only softmax has it");
}

TEST(Api, TheCallersAllocatorSuppliesAMissingWorkspace) {
  std::vector<float> values(50'000);
  const View x = view(values.data(), {50'000});
  std::vector<std::byte> memory;
  const auto allocate = [&](std::size_t bytes) {
    memory.resize(bytes);
    return memory.data();
  };
  softmax(x, x, {}, {.allocate = allocate});
  EXPECT_EQ(memory.size(), softmax_workspace(x));
  EXPECT_FLOAT_EQ(values.back(), 1 / 50'000.0F);
}

TEST(Api, WhatTheCallersAllocatorThrowsPassesThrough) {
  std::vector<float> values(50'000);
  const View x = view(values.data(), {50'000});
  const auto refuse = [](std::size_t /*bytes*/) -> void* { throw std::length_error("full"); };
  EXPECT_EQ(message_of<std::length_error>([&] { softmax(x, x, {}, {.allocate = refuse}); }),
            "full");
}

TEST(Api, ASmallWorkspaceIsRefusedBeforeAnythingIsWritten) {
  std::vector<float> values(50'000, 7);
  const View x = view(values.data(), {50'000});
  alignas(16) std::array<std::byte, 16> workspace{};
  const std::string needed = std::to_string(softmax_workspace(x));
  EXPECT_EQ(message_of<std::invalid_argument>([&] { softmax(x, x, {}, {.workspace = workspace}); }),
            "softmax: workspace has 16 bytes; expected at least " + needed);
  EXPECT_EQ(values.front(), 7);
}

TEST(Api, UnsoundViewsAreRefusedByName) {
  std::array<float, 8> values{};
  const View out = view(values.data(), {4});
  const auto refusal = [&](const ConstView& x) {
    return message_of<std::invalid_argument>([&] { softmax(x, out); });
  };
  EXPECT_EQ(refusal({.shape = {4}}), "softmax: x has shape (4,) and a null data pointer");
  EXPECT_EQ(refusal({.data = &values[4], .shape = {4}, .strides = {1, 1}}),
            "softmax: x has strides (1, 1); expected none, or one for each axis of (4,)");
  EXPECT_EQ(refusal({.data = &values[4], .shape = {-4}}),
            "softmax: x has shape (-4,); expected sizes from 0, with a product under 2^63");
  EXPECT_EQ(refusal(view(&values[4], {4}, Device::cuda(1))),
            "softmax: out is on cpu; expected cuda:1");
  EXPECT_NE(refusal({.data = reinterpret_cast<std::byte*>(&values[3]) + 1, .shape = {4}})
                .find("multiple of 4"),
            std::string::npos);
}

TEST(Api, ReductionsCheckTheirOutputs) {
  const std::array<float, 6> values{};
  const ConstView x = view(values.data(), {2, 3});
  std::array<double, 2> wide{};
  std::array<float, 3> out{};
  EXPECT_EQ(message_of<TypeError>([&] { logsumexp(x, view(wide.data(), {2})); }),
            "logsumexp: out has type float64; expected float32");
  EXPECT_EQ(message_of<std::invalid_argument>([&] { logsumexp(x, view(out.data(), {3})); }),
            "logsumexp: out has shape (3,); expected (2,)");
  EXPECT_EQ(message_of<std::out_of_range>([&] { logsumexp(x, view(out.data(), {2}), {.dim = 2}); }),
            "logsumexp: dim is 2; expected -2 to 1 for shape (2, 3)");
  EXPECT_EQ(message_of<std::invalid_argument>([&] {
              softmax_state(x, {.max = view(out.data(), {2}), .sum = view(&out[1], {2})});
            }),
            "softmax_state: out.sum overlaps out.max; expected separate memory");
}

TEST(Api, AMissingGpuIsNamed) {
  std::array<float, 4> values{};
  const View x = view(values.data(), {4}, Device::cuda(999));
  EXPECT_TRUE(message_of<std::invalid_argument>([&] {
                softmax(x, x);
              }).starts_with("softmax: the arrays are on cuda:999, but "));
}

}  // namespace
}  // namespace softfuse
