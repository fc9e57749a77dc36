// Writes large results past the caches, which saves reading each line before it is overwritten.
#if defined(SOFTFUSE_CPU_SIMD_STREAM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_SIMD_STREAM_INL_H_
#undef SOFTFUSE_CPU_SIMD_STREAM_INL_H_
#else
#define SOFTFUSE_CPU_SIMD_STREAM_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstdint>
#include <cstring>

#include "cpu/simd/sizes.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

// Such stores pay only for whole cache lines, so pieces that follow one another in memory are
// collected here, and leave line by line.
class LineStream {
 public:
  // Small enough that one piece drains while the next is computed.
  static constexpr int kPieceBytes = 512;

  LineStream() = default;
  LineStream(const LineStream&) = delete;
  LineStream& operator=(const LineStream&) = delete;
  ~LineStream() {
    if (line_ == nullptr) return;
    write_partial_line(end_);
    hwy::FlushStream();
  }

  // Where to put the next piece, which is bound for `target`.
  template <class T>
  HWY_INLINE T* place_for(T* target) {
    auto* bytes = reinterpret_cast<std::uint8_t*>(target);
    if (HWY_UNLIKELY(bytes != line_ + end_)) {
      write_partial_line(end_);
      begin_ = end_ = static_cast<int>(reinterpret_cast<std::uintptr_t>(target) % kCacheLine);
      line_ = bytes - begin_;
    }
    return reinterpret_cast<T*>(pending_ + end_);
  }

  HWY_INLINE void commit(int bytes) {
    namespace hn = hwy::HWY_NAMESPACE;
    const hn::ScalableTag<std::uint8_t> d;
    constexpr int kStep = hn::MaxLanes(d);
    const int whole = (end_ + bytes) & -kCacheLine;
    end_ += bytes - whole;
    if (whole == 0) return;

    int at = 0;
    if (HWY_UNLIKELY(begin_ > 0)) {
      write_partial_line(at = kCacheLine);
      begin_ = 0;
    }
    std::uint8_t* const line = line_;
    for (; at < whole; at += kStep) hn::Stream(hn::Load(d, pending_ + at), d, line + at);
    for (at = 0; at < kCacheLine; at += kStep)
      hn::Store(hn::Load(d, pending_ + whole + at), d, pending_ + at);
    line_ = line + whole;
  }

 private:
  void write_partial_line(int end) const {
    if (end > begin_) std::memcpy(line_ + begin_, pending_ + begin_, end - begin_);
  }

  alignas(kCacheLine) std::uint8_t pending_[kPieceBytes + kCacheLine];
  std::uint8_t* line_ = nullptr;  // Where pending_ is bound.
  int begin_ = 0;
  int end_ = 0;
};

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
