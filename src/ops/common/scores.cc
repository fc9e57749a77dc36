#include "ops/common/scores.h"

#include <cmath>
#include <variant>

#include "ops/common/axis_list.h"

namespace softfuse {
namespace {

bool is_positive(double value) { return value > 0 && std::isfinite(value); }

// Within this range, no product of the options underflows in float by enough to matter.
bool is_moderate(double value) {
  constexpr double kFar = 0x1p40;
  return value == 0 || (std::fabs(value) > 1 / kFar && std::fabs(value) < kFar);
}

template <class Real>
Scorer<Real> scorer_from(double scale, double softcap, double temperature, Overflow overflow) {
  return {.overflow = overflow,
          .scale = static_cast<Real>(scale),
          .softcap = static_cast<Real>(softcap),
          .inverse_softcap = static_cast<Real>(softcap == 0 ? 0 : 1 / softcap),
          .temperature_scale = TemperatureScale<Real>::by(temperature)};
}

}  // namespace

Scorers make_scorers(const Checks& checks, const ScoreOptions& options, ScoreUse use,
                     bool float64) {
  const double* number = std::get_if<double>(&options.temperature);
  const bool is_greedy = use.may_be_greedy && number != nullptr && *number == 0;
  const double temperature = number != nullptr && !is_greedy ? *number : 1.0;
  const double softcap = options.softcap.value_or(0);
  const double scale = options.scale;
  if (!std::isfinite(scale)) checks.fail("scale is ", scale, "; expected a finite number");
  if (options.softcap && !is_positive(softcap)) {
    checks.fail("softcap is ", softcap, "; expected a positive finite number");
  }
  if (!is_positive(temperature)) {
    checks.fail("temperature is ", temperature, "; expected ", use.may_be_greedy ? "0 or " : "",
                "a positive finite number");
  }

  const bool moderate = is_moderate(scale) && is_moderate(softcap) && is_moderate(temperature);
  // Before an added mask, the scale and the cap come before the ranking too, and must make no ties.
  const bool would_tie =
      use.ranks && options.mask && is_float(options.mask->dtype) && (scale != 1 || options.softcap);
  Scorers scorers{.narrow = {},
                  .wide = scorer_from<double>(scale, softcap, temperature, use.overflow),
                  .needs_wide = !moderate || would_tie};
  if (moderate) scorers.narrow = scorer_from<float>(scale, softcap, temperature, use.overflow);
  scorers.wide.fits_float = !float64 && (use.shares_max || !scorers.needs_wide);
  return scorers;
}

void check_temperatures(const Checks& checks, const ConstView& temperature, ScoreUse use) {
  for_each_element(temperature, [&](const Operand& array, int64_t offset) {
    const double value = array.number_at(offset);
    if (!is_positive(value) && !(use.may_be_greedy && value == 0)) {
      checks.fail("temperature holds ", value, "; expected ", use.may_be_greedy ? "0 or " : "",
                  "positive finite numbers");
    }
  });
}

}  // namespace softfuse
