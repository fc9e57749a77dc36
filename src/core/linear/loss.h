// What the linear losses need beyond a product and a loss: the forms that fuse the two, and
// factors.
#pragma once

#include "core/linear/linear.h"
#include "core/loss/loss.h"
#include "core/softmax/gradient.h"

namespace softfuse {

// A chunk's share of its row's totals.
struct LossChunk {
  float max;
  float sum;
  float gaps;  // Their sum: for an entropy each times its weight, and for smoothing as they are.
};

// What a fused forward pass leaves of its logits.
struct LossChunks {
  LossChunk* chunks = nullptr;  // Chunk after chunk within row after row.
  int64_t per_row = 0;
  // exp(score - max of the chunk), from which a gradient follows without another product. Absent if
  // none will. Its rows are padded to whole aligned vectors.
  MatrixView weights{};
  int* target_columns = nullptr;  // Of each row, or -1.
  float* target_scores = nullptr;

  // What weights are stored times, so that float16 keeps the small ones.
  SOFTFUSE_INLINE static constexpr float stretch(DType dtype) {
    return dtype == DType::kFloat16 ? 0x1p15F : 1;
  }
};

// Measures each row into one chunk of totals, as a row reduction over its logits would.
struct LinearLossProblem : LossProblem {
  Logits logits{};
  LossChunks left{};
};

// Writes x_gradient from the rows' coefficients: over the weights, if a forward pass left any.
struct LinearGradientProblem : GradientProblem {
  Logits logits{};
  LossChunks left{};
};

// In float16, the gradient of a mean's logits would underflow. So it is stretched by a power of two
// that brings its largest entries near the type's largest, and its products are shrunk again. The
// largest of the rows' bounds is taken from the sum of their eighth powers, which loses few bits.
struct BoundMap {
  static constexpr int kPower = 8;

  GradientProblem problem{};
  double* terms = nullptr;

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return problem.rows.count; }
  static int64_t cost() { return 64; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t row) const {
    const Coefficients<double> with = problem.from_saved<double>(row);
    const double spread = weighted(with.uniform, problem.targets.visible.read(problem.rows, row));
    const double slope = problem.wide_scores ? problem.scorer<double>(row).linear_slope()
                                             : problem.scorer<float>(row).linear_slope();
    double power = slope * (std::fabs(with.weight) + std::fabs(with.gap) + std::fabs(with.hit) +
                            std::fabs(spread));
    for (int done = 1; done < kPower; done *= 2) power *= power;
    terms[row] = with.silent || !(power < kInfinity<double>) ? 0 : power;
  }
};

struct StretchMap {
  const double* sum = nullptr;  // Of a BoundMap's terms.
  Operand denominator{};        // The problem's own, if it has one...
  double* divisor = nullptr;    // ...and what takes its place.
  Factor* shrink = nullptr;

  SOFTFUSE_INLINE static int64_t count() { return 1; }
  static int64_t cost() { return 1; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t /*item*/) const {
    constexpr int kLargestExponent = 14;
    constexpr int kReach = 100;  // Keeps the factor, and coefficients, within a float's range.
    const int exponent = *sum > 0 ? std::ilogb(*sum) / BoundMap::kPower + 1 - kLargestExponent : 0;
    const double value = std::ldexp(1.0, clamped(exponent, -kReach, kReach));
    *shrink = Factor::of(value);
    *divisor = denominator.present() ? denominator.number_at(0) * value : value;
  }
};

// Turns the gradients of a sum of losses into those that a backward pass asks for.
struct UpstreamMap {
  Operand upstream{};
  Operand denominator{};  // Of a mean.
  Factor* factor = nullptr;

  SOFTFUSE_INLINE static int64_t count() { return 1; }
  static int64_t cost() { return 1; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t /*item*/) const {
    const double divisor = denominator.present() ? denominator.number_at(0) : 1;
    *factor = Factor::of(divisor == 0 ? 0 : upstream.number_at(0) / divisor);
  }
};

}  // namespace softfuse
