// A kernel's call from Python: (stream, workspace, values...).
#pragma once

#include <sys/mman.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <cstdint>
#include <memory>

#include "bindings/bind.h"

namespace softfuse::bindings {

// In place of a workspace. Python is never called back for one, since its exceptions, Ctrl-C among
// them, would lose their types on the way.
enum class Workspace : std::uint8_t {
  kOnlyAsk,       // Return its size, and run nothing.
  kFromFramework  // Use the allocator that tvm-ffi has from the arrays.
};

// For a large host array that has not been written yet. Faulting in small pages takes longer than a
// kernel.
inline void prefer_huge_pages(const DLTensor& array) {
  constexpr std::size_t kHugePage = 2 << 20;
  void* start = static_cast<std::byte*>(array.data) + array.byte_offset;
  std::size_t bytes = ffi::GetDataSize(array);
  if (array.device.device_type == kDLCPU &&
      std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // Only a hint, so it may fail.
  }
}

// tvm-ffi has it from the framework that made the arrays.
inline void* current_stream(DLDevice device) {
  return device.device_type == kDLCUDA ? TVMFFIEnvGetStream(kDLCUDA, device.device_id) : nullptr;
}

class Call {
 public:
  explicit Call(const ffi::PackedArgs& args) : device_(device_of(args)) {
    if (args[0] != nullptr) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      context_.stream = reinterpret_cast<void*>(args[0].cast<std::int64_t>());
    } else {
      context_.stream = current_stream(device_);
    }
    const auto request = args[1].as<std::int64_t>();
    if (request == static_cast<int>(Workspace::kOnlyAsk)) {
      context_.workspace_query = &workspace_size_;
    } else if (request) {
      context_.allocate = [this](std::size_t bytes) { return allocate(bytes); };
    } else if (args[1] != nullptr) {
      const DLTensor& bytes = *args[1].cast<DLTensor*>();
      context_.workspace = {static_cast<std::byte*>(bytes.data) + bytes.byte_offset,
                            ffi::GetDataSize(bytes)};
    }
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] std::int64_t workspace_size() const {
    return static_cast<std::int64_t>(workspace_size_);
  }

 private:
  // Of the first array. The kernel checks that the others are there too.
  static DLDevice device_of(const ffi::PackedArgs& args) {
    for (int i = 2; i < args.size(); ++i) {
      if (const auto array = args[i].try_cast<DLTensor*>()) return (*array)->device;
    }
    return {kDLCPU, 0};
  }

  void* allocate(std::size_t bytes) {
    const ffi::Shape shape{static_cast<std::int64_t>(bytes)};
    tensor_ = ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, shape, {kDLUInt, 8, 1}, device_);
    const DLTensor& memory = *tensor_.cast<DLTensor*>();
    prefer_huge_pages(memory);
    return static_cast<std::byte*>(memory.data) + memory.byte_offset;
  }

  DLDevice device_;
  Context context_;
  std::size_t workspace_size_ = 0;
  ffi::Any tensor_;
};

// A function whose exceptions reach Python under the documented names.
template <class Body>
ffi::Function function_from(const Body& body) {
  return ffi::Function::FromPacked([body](ffi::PackedArgs args, ffi::Any* result) {
    try {
      if constexpr (std::is_void_v<decltype(body(args))>) {
        body(args);
      } else {
        *result = body(args);
      }
    } catch (const TypeError& error) {
      throw ffi::Error("TypeError", error.what(), "");
    } catch (const std::invalid_argument& error) {
      throw ffi::Error("ValueError", error.what(), "");
    } catch (const std::out_of_range& error) {
      throw ffi::Error("IndexError", error.what(), "");
    } catch (const std::runtime_error& error) {
      throw ffi::Error("RuntimeError", error.what(), "");
    } catch (const std::bad_alloc&) {
      throw ffi::Error("MemoryError", "softfuse: out of memory", "");
    }
  });
}

// The kernel as a function of the values that `names` stand for. It gives the workspace's size.
inline ffi::Function function_of(const Kernel& kernel, std::span<const std::string> names) {
  return function_from([&kernel, places = kernel.places_of(names),
                        count = names.size()](const ffi::PackedArgs& args) {
    const Values values = Values(args.data(), args.size()).subspan(2);
    if (values.size() != count) throw TypeError("softfuse: expected a value for each bound name");
    Call call(args);
    kernel.run(places, values, call.context());
    return call.workspace_size();
  });
}

}  // namespace softfuse::bindings
