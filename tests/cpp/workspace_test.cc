// Asking for a workspace's size before any array exists.
#include <bit>

#include "backends.h"

namespace softfuse::testing {
namespace {

class WorkspaceTest : public BackendTest {
 protected:
  // `calls(context)` makes its arrays with array().
  template <class Calls>
  void expect_the_same_without_data(const Calls& calls) {
    address_ = 0;
    const std::size_t without = workspace_size(calls);
    address_ = kApart;
    EXPECT_EQ(without, workspace_size(calls));
    address_ = 0;
    EXPECT_THROW(calls({}), std::invalid_argument);
  }

  View array(const Dims& shape, DType type = dtype()) {
    if (address_ != 0) address_ += kApart;
    return {std::bit_cast<void*>(address_), type, shape, {}, device()};
  }
  View reduced(const Dims& shape) { return array(shape, reduced_dtype(dtype())); }
  PartView part(int64_t rows) { return {array({rows, 64}), {reduced({rows}), reduced({rows})}}; }

 private:
  static constexpr std::uintptr_t kApart = std::uintptr_t{1} << 40U;

  std::uintptr_t address_ = 0;
};

TEST_P(WorkspaceTest, Rows) {
  const Dims shape{3, 400'001};
  expect_the_same_without_data([&](const Context& context) {
    softmax(array(shape), array(shape), {.score = {.mask = array(shape)}}, context);
  });
  expect_the_same_without_data([&](const Context& context) {
    softmax_topk(array(shape), 9, {reduced({3, 9}), array({3, 9}, DType::kInt64)}, {}, context);
  });
  expect_the_same_without_data([&](const Context& context) {
    cross_entropy(array(shape), array({3}, DType::kInt64), reduced({}), {}, context);
  });
}

TEST_P(WorkspaceTest, Products) {
  expect_the_same_without_data([&](const Context& context) {
    softmax_matmul(array({4, 9000}), array({9000, 64}), array({4, 64}), {}, context);
  });
  expect_the_same_without_data([&](const Context& context) {
    attention_backward({array({300, 64}), array({900, 64}), array({900, 64})}, part(300),
                       {array({300, 64})}, {.q = array({300, 64}), .k = array({900, 64})}, {},
                       context);
  });
  expect_the_same_without_data([&](const Context& context) {
    std::vector<ConstPartView> parts(7);
    std::ranges::generate(parts, [&] { return part(5); });
    merge_outputs(parts, part(5), context);
  });
}

TEST_P(WorkspaceTest, Layers) {
  const auto layer = [&] {
    return LinearInputs{array({2000, 256}), array({30'000, 256}), array({30'000})};
  };
  expect_the_same_without_data(
      [&](const Context& context) { linear_softmax(layer(), array({2000, 30'000}), {}, context); });
  expect_the_same_without_data([&](const Context& context) {
    const LinearCrossEntropyOptions options{
        .loss = {.saved = SavedLoss{reduced({2000, kSavedPerRow}), reduced({})}},
        .max_workspace = 65 << 20,
        .kept = {.x = reduced({2000, 256}), .weight = reduced({30'000, 256})}};
    const View target = array({2000}, DType::kInt64);
    linear_cross_entropy(layer(), target, reduced({}), options, context);
    linear_cross_entropy_backward(layer(), target, reduced({}),
                                  {.x = array({2000, 256}), .bias = array({30'000})}, options,
                                  context);
  });
}

// Planning this many rows takes seconds, and their type plays no part.
using ManyRowsTest = WorkspaceTest;

TEST_P(ManyRowsTest, TheDefaultLimitMakesRoomForAnyNumberOfRows) {
  constexpr int64_t kRows = 300'000'000;
  const std::size_t bytes = workspace_size([&](const Context& context) {
    linear_cross_entropy({array({kRows, 8}), array({8, 8})}, array({kRows}, DType::kInt64),
                         reduced({}), {}, context);
  });
  EXPECT_LT(bytes, 32 * kRows + default_max_workspace(device()));
}

INSTANTIATE_TEST_SUITE_P(Backends, WorkspaceTest, every_backend_and_type(), name_of);
INSTANTIATE_TEST_SUITE_P(Backends, ManyRowsTest, every_backend_with(DType::kBFloat16), name_of);

}  // namespace
}  // namespace softfuse::testing
