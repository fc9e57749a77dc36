#include "ops/common/overlap.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <span>

#include "core/numbers.h"

namespace softfuse {
namespace {

// Up to `last` steps of `bytes` each.
struct Term {
  int64_t bytes;
  int64_t last;
};

// A set of byte offsets: every sum of one choice from each term.
class Terms {
 public:
  void add_axes(const ConstView& view) {
    for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
      if (view.shape[axis] == 1) continue;
      const Term term{.bytes = std::abs(view.strides[axis]) * size_of(view.dtype),
                      .last = view.shape[axis] - 1};
      // Largest first.
      std::size_t place = size_++;
      for (; place > 0 && terms_[place - 1].bytes < term.bytes; --place) {
        terms_[place] = terms_[place - 1];
      }
      terms_[place] = term;
    }
  }

  // Terms of one stride act as a single longer term, and the search then branches far less.
  void join_equal_strides() {
    std::size_t kept = 0;
    for (const Term term : all()) {
      if (term.bytes == 0) continue;
      if (kept > 0 && terms_[kept - 1].bytes == term.bytes) {
        terms_[kept - 1].last += term.last;
      } else {
        terms_[kept++] = term;
      }
    }
    size_ = kept;
  }

  [[nodiscard]] std::span<const Term> all() const { return {terms_.data(), size_}; }

 private:
  std::array<Term, 2 * kMaxRank> terms_;
  std::size_t size_ = 0;
};

int64_t reach_of(std::span<const Term> terms) {
  int64_t reach = 0;
  for (const Term term : terms) reach += term.bytes * term.last;
  return reach;
}

// Whether some sum of the terms lies in [low, high]; true too once `budget` is spent.
bool reaches(std::span<const Term> terms, int64_t low, int64_t high, int& budget) {
  if (terms.empty()) return low <= 0 && 0 <= high;
  const Term term = terms.front();
  const auto rest = terms.subspan(1);
  const int64_t fewest = ceil_div(std::max<int64_t>(low - reach_of(rest), 0), term.bytes);
  for (int64_t steps = fewest; steps <= term.last && steps * term.bytes <= high; ++steps) {
    const int64_t taken = steps * term.bytes;
    --budget;
    if (budget < 0 || reaches(rest, low - taken, high - taken, budget)) return true;
  }
  return false;
}

// The addresses of a view's first and last bytes.
struct Bounds {
  int64_t first;
  int64_t last;
};

Bounds bounds_of(const ConstView& view) {
  const auto origin = reinterpret_cast<std::intptr_t>(view.data);
  Bounds bounds{.first = origin, .last = origin + size_of(view.dtype) - 1};
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    const int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * size_of(view.dtype);
    (reach < 0 ? bounds.first : bounds.last) += reach;
  }
  return bounds;
}

}  // namespace

bool is_empty(const ConstView& view) { return std::ranges::count(view.shape, 0) > 0; }

const std::byte* end_of(const ConstView& view) {
  const auto origin = reinterpret_cast<std::intptr_t>(view.data);
  return static_cast<const std::byte*>(view.data) + (bounds_of(view).last + 1 - origin);
}

bool same_elements(const ConstView& a, const ConstView& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  for (std::size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool may_overlap(const ConstView& a, const ConstView& b) {
  if (a.data == nullptr || b.data == nullptr || is_empty(a) || is_empty(b)) return false;
  const Bounds in_a = bounds_of(a);
  const Bounds in_b = bounds_of(b);
  if (in_a.last < in_b.first || in_b.last < in_a.first) return false;

  // Step up from a's first byte and down from b's last: they share a byte if the two can meet.
  Terms terms;
  terms.add_axes(a);
  terms.add_axes(b);
  terms.join_equal_strides();
  const int64_t distance = in_b.last - in_a.first;
  const int64_t within_elements = size_of(a.dtype) + size_of(b.dtype) - 2;
  int budget = 1 << 22;
  return reaches(terms.all(), distance - within_elements, distance, budget);
}

bool may_overlap_itself(const ConstView& view) {
  if (is_empty(view)) return false;
  Terms terms;
  terms.add_axes(view);
  for (auto rest = terms.all(); !rest.empty(); rest = rest.subspan(1)) {
    if (rest.front().bytes <= reach_of(rest.subspan(1))) return true;
  }
  return false;
}

}  // namespace softfuse
