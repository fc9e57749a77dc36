# A project of its own. Configure it with -DCMAKE_PREFIX_PATH=<where softfuse is installed>.
cmake_minimum_required(VERSION 3.20)
project(softfuse_example LANGUAGES CXX)

find_package(softfuse 0.1 REQUIRED)

add_executable(on_cpu on_cpu.cc)
target_link_libraries(on_cpu PRIVATE softfuse::softfuse)

# The CUDA toolkit is needed only because this example allocates GPU memory.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(on_cuda on_cuda.cc)
  target_link_libraries(on_cuda PRIVATE softfuse::softfuse CUDA::cudart_static)
endif()
