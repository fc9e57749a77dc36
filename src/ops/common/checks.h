// Argument checks that every operation shares.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "softfuse/errors.h"
#include "softfuse/scores.h"
#include "softfuse/states.h"
#include "softfuse/view.h"

namespace softfuse {

std::ostream& operator<<(std::ostream& stream, const Dims& dims);
std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);

// The element types that an argument may have.
enum class Kind : std::uint8_t { kFloat, kInteger, kNumber, kMask, kCache };

Dims dense_strides(const Dims& shape);
std::int64_t element_count(const Dims& shape);

// The address of an array that has no memory, or none yet. It is aligned to 16, and never accessed.
inline std::byte* nowhere() {
  return reinterpret_cast<std::byte*>(16);  // NOLINT(performance-no-int-to-ptr)
}

// The checks of one call. Every message starts with the operation's name.
class Checks {
 public:
  explicit Checks(std::string_view operation, Device device = {})
      : operation_(operation), device_(device) {}

  [[nodiscard]] Device device() const { return device_; }

  template <class Error = std::invalid_argument, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    message << operation_ << ": ";
    (message << ... << parts);
    throw Error(message.str());
  }

  // The view with its strides filled in, once it is known to be sound and on the call's device.
  // Null data, which a query for the workspace's size may have, becomes nowhere().
  [[nodiscard]] ConstView input(std::string_view name, const ConstView& view,
                                Kind kind = Kind::kFloat) const;
  // The same, for a view whose elements must not share memory with one another.
  [[nodiscard]] ConstView output(std::string_view name, const View& view,
                                 Kind kind = Kind::kFloat) const;
  [[nodiscard]] ConstStateView input(const ConstStateView& state) const;
  [[nodiscard]] ConstStateView output(const StateView& state) const;

  // For a call that is no such query.
  void require_data() const;
  void shape(std::string_view name, const ConstView& view, const Dims& expected) const;
  void dtype(std::string_view name, const ConstView& view, DType expected) const;
  void dense(std::string_view name, const ConstView& view) const;
  void per_row(std::string_view name, const ConstView& view, const Dims& rows) const;
  void broadcasts(std::string_view name, const ConstView& view, const Dims& shape) const;
  void no_dropout(const Dropout& dropout) const;
  void disjoint(std::string_view output_name, const ConstView& output, std::string_view input_name,
                const ConstView& input) const;
  void same_or_disjoint(std::string_view output_name, const ConstView& output,
                        std::string_view input_name, const ConstView& input) const;

 private:
  void kind_of(std::string_view name, DType dtype, Kind kind) const;
  void matching_halves(std::string_view max_name, std::string_view sum_name,
                       const ConstStateView& state) const;

  std::string_view operation_;
  Device device_;
  mutable std::string without_data_;  // Names the first such view.
};

}  // namespace softfuse
