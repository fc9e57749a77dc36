// The plain form of LossProblem's map: one index for each row, and no option that changes a score
// or adds a term. Over few classes, a scalar exp and log would take longer than the row itself.
#if defined(SOFTFUSE_CPU_LOSS_PLAIN_LOSSES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_LOSS_PLAIN_LOSSES_INL_H_
#undef SOFTFUSE_CPU_LOSS_PLAIN_LOSSES_INL_H_
#else
#define SOFTFUSE_CPU_LOSS_PLAIN_LOSSES_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "core/loss/loss.h"
#include "cpu/simd/fragment-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// Some rows, with a vector lane for each.
class PlainLosses {
 public:
  static bool serves(const LossProblem& problem) {
    const Progress& progress = problem.progress;
    return problem.states.present() && problem.leaves_out_target && progress.finishes &&
           !progress.continues && !problem.wide && !problem.has_score_options() &&
           !problem.predictions.present() && problem.targets.z_loss == 0 &&
           !problem.targets.order.present() && problem.entries.rank == 1 &&
           problem.states.max.dtype == DType::kFloat32;
  }

  static void solve(const LossProblem& problem, int64_t first, int64_t last) {
    PlainLosses batch;
    for (; first < last; first += kRows) {
      const auto count = static_cast<int>(std::min<int64_t>(last - first, kRows));
      with_element<float>(problem.x.dtype, [&]<class T>(T /*element*/)
                                               HWY_ATTR { batch.read<T>(problem, first, count); });
      batch.take_targets(count);
      batch.write(problem, first, count);
    }
  }

 private:
  static constexpr int kRows = 64;

  template <class T>
  HWY_NOINLINE void read(const LossProblem& problem, int64_t first, int count) {
    for (int i = 0; i < count; ++i) {
      const int64_t row = first + i;
      const Targets::OfRow target = problem.targets.of(problem, row);
      const T* scores = problem.x.at<T>(problem.rows, row);
      scores_[i] =
          target.index < 0 ? kNaN<float> : widen(scores[target.index * problem.x.entries.step[0]]);
      weights_[i] = target.weight;
      maxima_[i] = *problem.states.max.at<float>(problem.rows, row);
      sums_[i] = *problem.states.sum.at<float>(problem.rows, row);
    }
  }

  // Into the states of the other entries.
  HWY_NOINLINE void take_targets(int count) {
    const hn::ScalableTag<double> d;
    for (int i = 0; i < count; i += kLanes<double>) {
      const auto lead = hn::Sub(load<double>(scores_ + i), load<double>(maxima_ + i));
      const auto lesser = bounded_exp<double>(hn::Neg(hn::Abs(lead)));
      const auto sum = load<double>(sums_ + i);
      const auto trails = hn::Lt(lead, splat(0.0));
      const auto rest =
          hn::IfThenElse(trails, hn::Add(hn::Sub(sum, splat(1.0)), lesser), hn::Mul(sum, lesser));
      store<double>(rest, rests_ + i);
      store<double>(hn::Sub(hn::Log1p(d, rest), hn::IfThenElseZero(trails, lead)), losses_ + i);
    }
  }

  // A row with no target, or with anything that is not finite, takes the general form.
  HWY_NOINLINE void write(const LossProblem& problem, int64_t first, int count) const {
    const SavedRows& saved = problem.targets.saved;
    for (int i = 0; i < count; ++i) {
      const int64_t row = first + i;
      const double weight = weights_[i];
      if (HWY_UNLIKELY(!std::isfinite(weight + scores_[i] + maxima_[i] + sums_[i]))) {
        problem.solve<Fragment>(row);
        continue;
      }
      const double loss = weight * losses_[i];
      problem.write_loss(problem.rows, row, row, 0, problem.tokens ? 0 - loss : loss, weight);
      if (!saved.present()) continue;
      saved.write(problem.rows, row,
                  {std::max(scores_[i], maxima_[i]), rests_[i], problem.tokens ? 0 : weight, 1});
    }
  }

  alignas(kCacheLine) float scores_[kRows] = {};  // Of the targets.
  alignas(kCacheLine) float maxima_[kRows] = {};
  alignas(kCacheLine) float sums_[kRows] = {};
  alignas(kCacheLine) double weights_[kRows] = {};
  alignas(kCacheLine) double rests_[kRows] = {};  // The whole sum, less 1.
  alignas(kCacheLine) double losses_[kRows] = {};
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
