// Operations over the rows of one array. A row is the entries along the reduced axes, `dim`.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <stdexcept>

#include "softfuse/export.h"
#include "softfuse/gradients.h"
#include "softfuse/runtime.h"
#include "softfuse/scores.h"
#include "softfuse/states.h"
#include "softfuse/view.h"

namespace softfuse {

// One axis, several, or all. Negative numbers count from the last.
class Axes {
 public:
  Axes(std::int64_t axis) : listed_(Dims{axis}) {}
  Axes(std::initializer_list<std::int64_t> axes) : listed_(Dims(axes)) {
    // `{}` could stand for the default, for all axes or for none.
    if (axes.size() == 0) {
      throw std::invalid_argument("softfuse: dim is {}; expected an axis, several, or Axes::all()");
    }
  }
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
  Dropout dropout{};  // Not for log_softmax.
  // For a backward pass with `state`: the gradients of its sum, added up over all of the row's
  // pieces. The other gradients then include what flows through the state, and round only once.
  std::optional<ConstView> grad_state_sum{};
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
// Both from one pass, for a backward pass to follow.
SOFTFUSE_API void logsumexp_and_state(const ConstView& x, const View& out, const StateView& state,
                                      const ReduceOptions& options = {},
                                      const Context& context = {});

// The backward passes take the arguments of the forward call, and the gradient of its result.
SOFTFUSE_API void softmax_backward(const ConstView& x, const ConstView& grad_out,
                                   const Gradients& gradients, const SoftmaxOptions& options = {},
                                   const Context& context = {});
SOFTFUSE_API void log_softmax_backward(const ConstView& x, const ConstView& grad_out,
                                       const Gradients& gradients,
                                       const SoftmaxOptions& options = {},
                                       const Context& context = {});

// Faster, and from the result in place of x. That does not determine the gradient with softcap or
// dropout, nor the temperature's, which are refused. Under a masking option, a log-probability of
// -inf counts as hidden, even one that only overflowed float16.
SOFTFUSE_API void softmax_backward_from_output(const ConstView& out, const ConstView& grad_out,
                                               const Gradients& gradients,
                                               const SoftmaxOptions& options = {},
                                               const Context& context = {});
SOFTFUSE_API void log_softmax_backward_from_output(const ConstView& out, const ConstView& grad_out,
                                                   const Gradients& gradients,
                                                   const SoftmaxOptions& options = {},
                                                   const Context& context = {});

// `state` is that of x. Its max counts as a constant, and its sum carries the gradient.
SOFTFUSE_API void logsumexp_backward(const ConstView& x, const ConstStateView& state,
                                     const ConstView& grad_out, const Gradients& gradients,
                                     const ReduceOptions& options = {},
                                     const Context& context = {});
SOFTFUSE_API void softmax_state_backward(const ConstView& x, const ConstStateView& state,
                                         const ConstView& grad_sum, const Gradients& gradients,
                                         const ReduceOptions& options = {},
                                         const Context& context = {});

// The shape of a reduction's result.
SOFTFUSE_API Dims reduced_shape(const Dims& shape, const Axes& dim, bool keepdim = false);

}  // namespace softfuse
