// What the linear losses need beyond a product and a loss: the forms that fuse the two, and
// factors.
#pragma once

#include "core/linear/linear.h"
#include "core/loss/divergence.h"
#include "core/loss/loss.h"
#include "core/softmax/gradient.h"

namespace softfuse {

// What a fused forward pass leaves of its logits.
struct LossChunks {
  LossChunk* chunks = nullptr;  // Chunk after chunk within row after row.
  int64_t per_row = 0;
  // exp(score - offset of the chunk) times the softcap's slope, and -0 for a hidden entry. A
  // gradient follows from them without another product. Absent if none will. Its rows are padded to
  // whole aligned vectors.
  MatrixView weights{};
  bool are_logs = false;  // They are score - max of the chunk instead, for a divergence.
  // A chunk's offset is its max, or with this a constant wherever bfloat16 has the range. Then a
  // usual row's weights are its gradient already, but for its target and one factor. That is saved,
  // and the products apply it to x and its gradient. So no pass has to correct the weights.
  bool shares_offset = false;
  int* target_columns = nullptr;  // Of each row, or -1.
  float* target_scores = nullptr;
  float* target_slopes = nullptr;

  static constexpr float kSharedOffset = 8;

  [[nodiscard]] SOFTFUSE_INLINE bool has_shared_offset(float max) const {
    return shares_offset && max > kSharedOffset - 24 && max < kSharedOffset + 32;
  }
  [[nodiscard]] SOFTFUSE_INLINE float offset(float max) const {
    return has_shared_offset(max) ? kSharedOffset : max;
  }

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
  MatrixView gradient{};  // The same as a matrix.
};

// In float16, the gradient of a mean's logits would underflow. So it is stretched by a power of two
// that brings its largest entries near the type's largest, and its products are shrunk again. The
// largest of the rows' bounds is taken from the sum of their eighth powers, which loses few bits.
inline constexpr int kBoundPower = 8;

template <class Problem>
struct BoundMap {
  Problem problem{};
  double* terms = nullptr;

  [[nodiscard]] SOFTFUSE_INLINE int64_t count() const { return problem.rows.count; }
  static int64_t cost() { return 64; }

  template <class Fragment>
  SOFTFUSE_INLINE void solve(int64_t place) const {
    const int64_t row = problem.targets.order.row_at(place);
    const double slope = problem.wide_scores ? problem.template scorer<double>(row).linear_slope()
                                             : problem.template scorer<float>(row).linear_slope();
    double power = slope * problem.bound(place);
    for (int done = 1; done < kBoundPower; done *= 2) power *= power;
    terms[place] = power < kInfinity<double> ? power : 0;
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
    const int exponent = *sum > 0 ? std::ilogb(*sum) / kBoundPower + 1 - kLargestExponent : 0;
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
