// From an operation's binding (ops/common/binding.h) to its schema, and to calls by argument name.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "bindings/values.h"

namespace softfuse::bindings {

struct Field {
  std::string name;
  std::string role;
  std::string type;
};

// The `its` of a binding's declare(). It gives `visit` each field's role, name and target.
template <class Visit>
struct Declaration {
  Visit visit;

  void argument(const char* name, auto&& target) { visit("argument", "", name, target); }
  void argument(const char* name, auto&& target, auto& gradient) {
    argument(name, target);
    visit("gradient", "grad_", name, gradient);
  }
  void argument(const char* name, auto&& target, const NoGradient& /*none*/) {
    argument(name, target);
  }
  void result(const char* name, auto&& target) { visit("result", "", name, target); }
  void result(const char* name, auto&& target, auto& upstream) {
    result(name, target);
    visit("upstream", "grad_", name, upstream);
  }
  void backward_argument(const char* name, auto&& target) { visit("backward", "", name, target); }
  void shard_argument(const char* name, auto&& target) { visit("shard", "", name, target); }
};

void for_each_field(auto& binding, auto visit) {
  Declaration its{visit};
  binding.declare(its);
  its.backward_argument("wanted", ForResults{"int"});  // A bit for each gradient.
}

// For each field, its place among a call's values, or kAbsent.
using Places = std::vector<int>;
inline constexpr int kAbsent = -1;

using Values = std::span<const ffi::AnyView>;

// The forward or the backward pass of an operation.
struct Kernel {
  std::vector<Field> fields;
  void (*run)(const Places& places, Values values, const Context& context);

  // Names are looked up once, and then serve any number of calls.
  [[nodiscard]] Places places_of(std::span<const std::string> names) const {
    Places places(fields.size(), kAbsent);
    for (int place = 0; const std::string& name : names) {
      const auto field = std::ranges::find(fields, name, &Field::name);
      if (field == fields.end()) throw TypeError("softfuse: no binding has the name " + name);
      places[field - fields.begin()] = place++;
    }
    return places;
  }
};

template <class Binding, auto kPass>
void read_and_run(const Places& places, Values values, const Context& context) {
  Binding binding;
  auto place = places.begin();
  for_each_field(binding, [&]<class T>(const char*, const char*, const char*, T& target) {
    if (const int at = *place++; at != kAbsent && values[at] != nullptr) {
      read(values[at], target);
    } else if constexpr (std::is_same_v<T, Axes>) {
      target = Axes::all();  // As in NumPy. Elsewhere, None leaves the default.
    }
  });
  std::invoke(kPass, binding, context);
}

template <class Binding, auto kPass>
Kernel kernel_of() {
  Kernel kernel{.fields = {}, .run = read_and_run<Binding, kPass>};
  Binding binding;
  for_each_field(binding,
                 [&](const char* role, std::string prefix, const char* name, auto& target) {
                   kernel.fields.push_back({prefix += name, role, type_of(target)});
                 });
  return kernel;
}

}  // namespace softfuse::bindings
