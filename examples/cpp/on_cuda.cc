// Softmax with a temperature, in place, on a CUDA stream.
#include <cuda_runtime_api.h>
#include <softfuse/softfuse.h>

#include <array>
#include <cstdio>
#include <cstdlib>

namespace sf = softfuse;

namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::printf("%s\n", cudaGetErrorString(status));
  std::abort();
}

}  // namespace

int main() {
  if (sf::cuda_devices().empty()) {
    std::puts("there is no CUDA device");
    return 0;
  }
  std::array<float, 4> values{0, 4, 6, 2};
  cudaStream_t stream = nullptr;
  void* memory = nullptr;
  check(cudaStreamCreate(&stream));
  check(cudaMalloc(&memory, sizeof values));
  check(cudaMemcpyAsync(memory, values.data(), sizeof values, cudaMemcpyDefault, stream));

  const sf::View x = sf::view(static_cast<float*>(memory), {2, 2}, sf::Device::cuda());
  sf::softmax(x, x, {.score = {.temperature = 2.0}}, {.stream = stream});

  check(cudaMemcpyAsync(values.data(), memory, sizeof values, cudaMemcpyDefault, stream));
  check(cudaStreamSynchronize(stream));
  std::printf("two rows: %.4f %.4f | %.4f %.4f\n", values[0], values[1], values[2], values[3]);
  check(cudaFree(memory));
  check(cudaStreamDestroy(stream));
}
