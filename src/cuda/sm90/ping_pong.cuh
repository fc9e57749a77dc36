// Warpgroups start their GEMMs in turn, so that the others do their softmax while one multiplies.
#pragma once

namespace softfuse::cuda::sm90 {

class PingPong {
 public:
  __device__ PingPong(int warpgroup, int warpgroups)
      : own_(warpgroup),
        next_(warpgroup + 1 == warpgroups ? 0 : warpgroup + 1),
        are_taken_(warpgroups > 1) {
    if (next_ == 0) pass();
  }

  __device__ void take() const {
    if (are_taken_) asm volatile("bar.sync %0, 256;" ::"r"(kFirstBarrier + own_) : "memory");
  }
  __device__ void pass() const {
    if (are_taken_) asm volatile("bar.arrive %0, 256;" ::"r"(kFirstBarrier + next_) : "memory");
  }
  __device__ void close() const {
    if (own_ == 0) take();
  }

 private:
  static constexpr int kFirstBarrier = 2;

  int own_;
  int next_;
  bool are_taken_;
};

}  // namespace softfuse::cuda::sm90
