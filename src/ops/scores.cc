#include "ops/scores.h"

#include <cfloat>
#include <cmath>
#include <variant>

#include "ops/axis_list.h"

namespace softfuse {
namespace {

bool is_positive(double value) { return value > 0 && std::isfinite(value); }

// Within this range, no product of the options underflows in float by enough to matter.
bool is_moderate(double value) {
  constexpr double kFar = 0x1p40;
  return value == 0 || (std::fabs(value) > 1 / kFar && std::fabs(value) < kFar);
}

template <class Real>
Scorer<Real> scorer_from(double scale, double softcap, double temperature, Real largest) {
  return {.scale = static_cast<Real>(scale),
          .softcap = static_cast<Real>(softcap),
          .inverse_softcap = static_cast<Real>(softcap == 0 ? 0 : 1 / softcap),
          .cooling = Cooling<Real>::by(temperature),
          .largest = largest};
}

}  // namespace

Scorers make_scorers(const Checks& checks, const ScoreOptions& options, bool float64) {
  const double* number = std::get_if<double>(&options.temperature);
  const double temperature = number != nullptr ? *number : 1.0;
  const double softcap = options.softcap.value_or(0);
  if (!std::isfinite(options.scale)) {
    checks.fail("scale is ", options.scale, "; expected a finite number");
  }
  if (options.softcap && !is_positive(softcap)) {
    checks.fail("softcap is ", softcap, "; expected a positive finite number");
  }
  if (!is_positive(temperature)) {
    checks.fail("temperature is ", temperature, "; expected a positive finite number");
  }

  const bool moderate =
      is_moderate(options.scale) && is_moderate(softcap) && is_moderate(temperature);
  return {
      .narrow =
          moderate ? scorer_from(options.scale, softcap, temperature, FLT_MAX) : Scorer<float>{},
      .wide = scorer_from<double>(options.scale, softcap, temperature, float64 ? DBL_MAX : FLT_MAX),
      .needs_wide = !moderate};
}

void check_temperatures(const Checks& checks, const ConstView& temperature) {
  for_each_element(temperature, [&](const Operand& array, int64_t offset) {
    if (const double value = array.number_at(offset); !is_positive(value)) {
      checks.fail("temperature holds ", value, "; expected positive finite numbers");
    }
  });
}

}  // namespace softfuse
