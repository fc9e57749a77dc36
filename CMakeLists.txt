cmake_minimum_required(VERSION 3.28)
project(softfuse VERSION 0.1.0 LANGUAGES CXX)

set(SOFTFUSE_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO for wherever nvcc is")
option(SOFTFUSE_PYTHON "Build the Python package's module" OFF)
option(SOFTFUSE_TESTS "Build the C++ tests" OFF)
option(SOFTFUSE_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${SOFTFUSE_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

find_program(SOFTFUSE_CCACHE ccache)
if(SOFTFUSE_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${SOFTFUSE_CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${SOFTFUSE_CCACHE}")
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)
include(cmake/Highway.cmake)
include(cmake/Cuda.cmake)

add_library(softfuse_headers INTERFACE)
target_include_directories(softfuse_headers INTERFACE include src)
target_compile_definitions(softfuse_headers INTERFACE
  SOFTFUSE_WITH_CUDA=$<BOOL:${SOFTFUSE_WITH_CUDA}>
  SOFTFUSE_WITH_HOPPER=$<BOOL:${SOFTFUSE_WITH_HOPPER}>)

# No multiply-add that the source does not ask for: two kernels must give a row the same bits.
add_library(softfuse_flags INTERFACE)
target_compile_options(softfuse_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-trapping-math;-fno-math-errno>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

# The library's code, which the C++ package, the Python module and the tests each link.
add_library(softfuse_objects OBJECT
  src/cpu/attention.cc
  src/cpu/attention_backward.cc
  src/cpu/column_tiles.cc
  src/cpu/isa.cc
  src/cpu/linear.cc
  src/cpu/linear_topk.cc
  src/cpu/logits.cc
  src/cpu/matmul.cc
  src/cpu/matmul_backward.cc
  src/cpu/parallel.cc
  src/cpu/repair.cc
  src/cpu/row_tiles.cc
  src/cpu/rows.cc
  src/cpu/sweep.cc
  src/cpu/tasks.cc
  src/cpu/topk.cc
  src/cuda/attention_plan.cc
  src/cuda/linear_plan.cc
  src/cuda/matmul_plan.cc
  src/cuda/plan.cc
  src/cuda/sweep_plan.cc
  src/ops/attention.cc
  src/ops/attention_backward.cc
  src/ops/attention_call.cc
  src/ops/backend.cc
  src/ops/budget.cc
  src/ops/checks.cc
  src/ops/copies.cc
  src/ops/folded_product.cc
  src/ops/gradient_call.cc
  src/ops/linear.cc
  src/ops/linear_backward.cc
  src/ops/linear_call.cc
  src/ops/linear_loss_call.cc
  src/ops/linear_losses.cc
  src/ops/logit_tiles.cc
  src/ops/loss_call.cc
  src/ops/loss_tile.cc
  src/ops/loss_walks.cc
  src/ops/losses.cc
  src/ops/matmul.cc
  src/ops/matmul_backward.cc
  src/ops/matmul_call.cc
  src/ops/merge_outputs.cc
  src/ops/overlap.cc
  src/ops/products.cc
  src/ops/row_layout.cc
  src/ops/rows.cc
  src/ops/rows_backward.cc
  src/ops/runtime.cc
  src/ops/scores.cc
  src/ops/source_call.cc
  src/ops/states.cc
  src/ops/sums.cc
  src/ops/topk.cc)
target_compile_definitions(softfuse_objects PRIVATE SOFTFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(softfuse_objects
  PUBLIC softfuse_headers
  PRIVATE softfuse_flags softfuse_highway OpenMP::OpenMP_CXX)

if(SOFTFUSE_WITH_CUDA)
  target_sources(softfuse_objects PRIVATE
    src/cuda/attention.cc
    src/cuda/attention/backward.cu
    src/cuda/attention/forward.cu
    src/cuda/blas.cc
    src/cuda/copy.cu
    src/cuda/device.cc
    src/cuda/gradient/columns.cu
    src/cuda/gradient/from_output.cu
    src/cuda/gradient/from_state.cu
    src/cuda/gradient/loss_totals.cu
    src/cuda/gradient/short.cu
    src/cuda/gradient/sweep.cu
    src/cuda/linear.cc
    src/cuda/linear/correction.cu
    src/cuda/linear/loss_leaves.cu
    src/cuda/linear/portable.cu
    src/cuda/matmul.cc
    src/cuda/matmul/forward.cu
    src/cuda/matmul/merge.cu
    src/cuda/matmul/panels.cc
    src/cuda/matmul/score_gradient.cu
    src/cuda/matmul/value_gradient.cu
    src/cuda/rows.cc
    src/cuda/rows/block.cu
    src/cuda/rows/cooperative.cu
    src/cuda/rows/leaves.cu
    src/cuda/rows/short.cu
    src/cuda/rows/streamed.cu
    src/cuda/rows/strided.cu
    src/cuda/sweep.cc
    src/cuda/tasks.cu
    src/cuda/topk.cu
    src/cuda/topk_merges.cu
    src/cuda/topk_short.cu
    src/cuda/transpose.cu)
  target_link_libraries(softfuse_objects PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS} PRIVATE softfuse_cutlass)
endif()

# Hopper's own kernels. A build with tests compiles them even where it does not link them.
if(SOFTFUSE_WITH_HOPPER OR (SOFTFUSE_WITH_CUDA AND SOFTFUSE_TESTS))
  add_library(softfuse_sm90 OBJECT
    src/cuda/sm90/attention/forward.cu
    src/cuda/sm90/attention/general_key_gradient.cu
    src/cuda/sm90/attention/general_query_gradient.cu
    src/cuda/sm90/attention/key_gradient.cu
    src/cuda/sm90/attention/query_gradient.cu
    src/cuda/sm90/cluster_rows.cu
    src/cuda/sm90/linear.cu
    src/cuda/sm90/linear_loss.cu
    src/cuda/sm90/matmul.cu
    src/cuda/sm90/matmul_gradient.cu
    src/cuda/sm90/packed_values.cu
    src/cuda/sm90/tensor_map.cc)
  set_target_properties(softfuse_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(softfuse_sm90 PRIVATE softfuse_headers softfuse_flags softfuse_cutlass CUDA::toolkit)
endif()
if(SOFTFUSE_WITH_HOPPER)
  target_link_libraries(softfuse_objects INTERFACE $<TARGET_OBJECTS:softfuse_sm90>)
endif()

include(cmake/Package.cmake)
if(SOFTFUSE_PYTHON)
  include(cmake/PythonModule.cmake)
endif()

if(SOFTFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
