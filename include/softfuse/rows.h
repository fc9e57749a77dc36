// Operations over the rows of one array. A row is the entries along the reduced axes, `dim`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "softfuse/export.h"
#include "softfuse/runtime.h"
#include "softfuse/scores.h"
#include "softfuse/states.h"
#include "softfuse/view.h"

namespace softfuse {

// One axis, several, or all. Negative numbers count from the last.
class Axes {
 public:
  Axes(std::int64_t axis) : listed_(Dims{axis}) {}
  Axes(std::initializer_list<std::int64_t> axes) : listed_(Dims(axes)) {}
  explicit Axes(const Dims& axes) : listed_(axes) {}
  static Axes all() { return Axes(std::nullopt); }

  // Nothing for all axes.
  [[nodiscard]] const std::optional<Dims>& listed() const { return listed_; }

 private:
  explicit Axes(std::nullopt_t /*all*/) {}

  std::optional<Dims> listed_;
};

struct SoftmaxOptions {
  Axes dim = -1;
  ScoreOptions score{};
  // The whole row's state, when x holds only a piece of it. Per-row arrays.
  std::optional<ConstStateView> state{};
};

struct ReduceOptions {
  Axes dim = -1;
  ScoreOptions score{};
};

// `out` has the shape of x and any type. It may be x itself, but may not overlap it otherwise.
SOFTFUSE_API void softmax(const ConstView& x, const View& out, const SoftmaxOptions& options = {},
                          const Context& context = {});
SOFTFUSE_API void log_softmax(const ConstView& x, const View& out,
                              const SoftmaxOptions& options = {}, const Context& context = {});

// `out` has the type reduced_dtype(x.dtype), and the shape of x with the reduced axes either
// removed or of size 1.
SOFTFUSE_API void logsumexp(const ConstView& x, const View& out, const ReduceOptions& options = {},
                            const Context& context = {});
SOFTFUSE_API void softmax_state(const ConstView& x, const StateView& out,
                                const ReduceOptions& options = {}, const Context& context = {});

// The bytes of Context::workspace that the call with the same arguments needs; often 0. Data is not
// read. On the CPU the size depends on the thread count.
SOFTFUSE_API std::size_t softmax_workspace_size(const ConstView& x, const View& out,
                                                const SoftmaxOptions& options = {},
                                                const Context& context = {});
SOFTFUSE_API std::size_t log_softmax_workspace_size(const ConstView& x, const View& out,
                                                    const SoftmaxOptions& options = {},
                                                    const Context& context = {});
SOFTFUSE_API std::size_t logsumexp_workspace_size(const ConstView& x, const View& out,
                                                  const ReduceOptions& options = {},
                                                  const Context& context = {});
SOFTFUSE_API std::size_t softmax_state_workspace_size(const ConstView& x, const StateView& out,
                                                      const ReduceOptions& options = {},
                                                      const Context& context = {});

// The shape of a reduction's result. `operation` starts the message if `dim` is out of range.
SOFTFUSE_API Dims reduced_shape(const Dims& shape, const Axes& dim, bool keepdim = false,
                                std::string_view operation = "reduced_shape");

}  // namespace softfuse
