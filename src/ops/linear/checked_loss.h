// A linear loss whose arguments have been checked, and the order in which it takes its rows.
#pragma once

#include "ops/linear/logit_tiles.h"
#include "ops/loss/call.h"
#include "softfuse/linear_losses.h"

namespace softfuse {

struct LinearLoss {
  std::string_view name;
  const LinearInputs& inputs;
  Loss loss;
  const ScoreSource& source;  // These two are bound to the whole call.
  const Targets& targets;
  Dims shape;  // Of the logits.
  bool tf32;
  bool is_invariant;
  int64_t frozen_features;
  bool is_wide;                         // The logits are made in float64.
  bool is_fusable;                      // As far as its type and options decide.
  bool skips_rows = false;              // The ignored ones, once it has an...
  RowOrder order{};                     // ...order.
  const LinearLoss* teacher = nullptr;  // Of a divergence.

  [[nodiscard]] DType dtype() const { return inputs.weight.dtype; }
  [[nodiscard]] Device device() const { return inputs.x.device; }
  [[nodiscard]] bool is_on_cuda() const { return device().kind == Device::Kind::kCuda; }

  // What is cut into tiles. In an order, rows have one axis, and a tile takes its rows from the
  // caller's whole arrays.
  [[nodiscard]] Dims tiled_shape() const;
  [[nodiscard]] Box arguments_of(const Box& tile) const;
  [[nodiscard]] LiveRows live_rows(const Box& tile) const {
    return order.from(tile.first_row).live;
  }

  // Of x or the weight, or a gradient of theirs. Loops get only that part of the weight's.
  template <class AnyView>
  [[nodiscard]] AnyView trained(const AnyView& array) const {
    return columns_of(array, {frozen_features, inputs.weight.shape[1]});
  }
  [[nodiscard]] std::optional<View> trained(const std::optional<View>& array) const {
    return array ? std::optional(trained(*array)) : std::nullopt;
  }
};

// The rest are steps for Backend::perform().

// A call with its order, and with each model of a divergence as a loss of its own.
class ReadyLoss {
 public:
  ReadyLoss(const Backend& backend, Arena& arena, const LinearLoss& call, bool may_skip_rows);
  ReadyLoss(const ReadyLoss&) = delete;
  ReadyLoss& operator=(const ReadyLoss&) = delete;

  [[nodiscard]] const LinearLoss& call() const { return call_; }

 private:
  LinearLoss call_;
  std::optional<LinearLoss> teacher_;
};

// How a tile's rows of x are to be taken.
struct RowsWanted {
  int64_t uses = 0;          // Of each element.
  bool for_weight = false;   // Its trained columns, with 0 for infinities and NaN.
  bool has_factors = false;  // Times each row's saved factor.
};

// In the type of the weight.
MatrixView rows_of_x(const Backend& backend, Arena& arena, const LinearLoss& call, const Box& tile,
                     const RowsWanted& wanted);
MatrixView classes_of_weight(const Backend& backend, Arena& arena, const LinearLoss& call,
                             const Box& tile, bool only_finite);

// From a tile of rows in the call's order, to a gradient of x.
void scatter_rows(const Backend& backend, const LinearLoss& call, const Box& tile, const View& rows,
                  const View& gradient, bool has_factors);

}  // namespace softfuse
