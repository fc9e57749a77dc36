cmake_minimum_required(VERSION 3.28)
project(softfuse VERSION 0.1.0 LANGUAGES CXX)

set(SOFTFUSE_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO for wherever nvcc is")
option(SOFTFUSE_PYTHON "Build the Python package's module" OFF)
option(SOFTFUSE_BUNDLE_RUNTIMES "Let that module carry libstdc++ and libgomp" OFF)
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
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)  # ccache passes over a file that uses one.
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
  src/cpu/attention/backward.cc
  src/cpu/attention/forward.cc
  src/cpu/attention/pages.cc
  src/cpu/attention/repair.cc
  src/cpu/isa.cc
  src/cpu/linear/forward.cc
  src/cpu/linear/logits.cc
  src/cpu/linear/loss.cc
  src/cpu/linear/topk.cc
  src/cpu/loss/row_reduction.cc
  src/cpu/maps.cc
  src/cpu/matmul/backward.cc
  src/cpu/matmul/forward.cc
  src/cpu/parallel.cc
  src/cpu/sample/steps.cc
  src/cpu/simd/engine.cc
  src/cpu/simd/pack.cc
  src/cpu/simd/pair_dots.cc
  src/cpu/simd/pairs.cc
  src/cpu/softmax/column_tiles.cc
  src/cpu/softmax/forward.cc
  src/cpu/softmax/row_tiles.cc
  src/cpu/topk/forward.cc
  src/cuda/attention/backward_plan.cc
  src/cuda/attention/decode_plan.cc
  src/cuda/attention/plan.cc
  src/cuda/caps.cc
  src/cuda/linear/plan.cc
  src/cuda/loss/plan.cc
  src/cuda/matmul/plan.cc
  src/cuda/softmax/column_plan.cc
  src/cuda/softmax/plan.cc
  src/cuda/softmax/transposed_plan.cc
  src/ops/attention/backward.cc
  src/ops/attention/call.cc
  src/ops/attention/forward.cc
  src/ops/attention/paged_call.cc
  src/ops/attention/structure.cc
  src/ops/common/backend.cc
  src/ops/common/checks.cc
  src/ops/common/copies.cc
  src/ops/common/gradient_call.cc
  src/ops/common/overlap.cc
  src/ops/common/row_layout.cc
  src/ops/common/runtime.cc
  src/ops/common/scores.cc
  src/ops/common/source_call.cc
  src/ops/common/sums.cc
  src/ops/linear/backward.cc
  src/ops/linear/budget.cc
  src/ops/linear/call.cc
  src/ops/linear/checked_loss.cc
  src/ops/linear/forward.cc
  src/ops/linear/logit_tiles.cc
  src/ops/linear/loss_call.cc
  src/ops/linear/loss_loops.cc
  src/ops/linear/loss_tile.cc
  src/ops/linear/losses.cc
  src/ops/linear/products.cc
  src/ops/linear/stored_logits.cc
  src/ops/loss/call.cc
  src/ops/loss/comparison.cc
  src/ops/loss/divergence.cc
  src/ops/loss/losses.cc
  src/ops/loss/steps.cc
  src/ops/matmul/backward.cc
  src/ops/matmul/call.cc
  src/ops/matmul/folded_product.cc
  src/ops/matmul/forward.cc
  src/ops/matmul/merge_outputs.cc
  src/ops/sample/call.cc
  src/ops/sample/filtered.cc
  src/ops/sample/linear.cc
  src/ops/sample/sample.cc
  src/ops/sample/verify.cc
  src/ops/softmax/backward.cc
  src/ops/softmax/forward.cc
  src/ops/softmax/states.cc
  src/ops/topk/topk.cc)
target_compile_definitions(softfuse_objects PRIVATE SOFTFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(softfuse_objects
  PUBLIC softfuse_headers
  PRIVATE softfuse_flags softfuse_highway OpenMP::OpenMP_CXX)

# Parsing these takes most of a small file's time.
set(standard_headers algorithm array cmath functional memory optional ranges span sstream variant vector)
list(TRANSFORM standard_headers REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
target_precompile_headers(softfuse_objects PRIVATE ${standard_headers})

if(SOFTFUSE_WITH_CUDA)
  target_sources(softfuse_objects PRIVATE
    src/cuda/attention/backward_sm80.cu
    src/cuda/attention/block_mask_sm80.cu
    src/cuda/attention/decode_merge_sm80.cu
    src/cuda/attention/decode_sm80.cu
    src/cuda/attention/dispatch.cc
    src/cuda/attention/forward_sm80.cu
    src/cuda/attention/one_gradient_sm80.cu
    src/cuda/attention/pipelined_backward_sm80.cu
    src/cuda/attention/pipelined_forward_sm80.cu
    src/cuda/attention/tile_lists_sm80.cu
    src/cuda/common/blas.cc
    src/cuda/common/copy_sm80.cu
    src/cuda/common/transpose_sm80.cu
    src/cuda/device.cc
    src/cuda/installation.cc
    src/cuda/linear/correction_sm80.cu
    src/cuda/linear/dispatch.cc
    src/cuda/linear/forward_sm80.cu
    src/cuda/linear/loss_chunks_sm80.cu
    src/cuda/linear/row_order_sm80.cu
    src/cuda/loss/dispatch.cc
    src/cuda/loss/divergence_sm80.cu
    src/cuda/loss/row_reduction_sm80.cu
    src/cuda/loss/sum_sm80.cu
    src/cuda/loss/totals_sm80.cu
    src/cuda/maps_sm80.cu
    src/cuda/matmul/dispatch.cc
    src/cuda/matmul/forward_sm80.cu
    src/cuda/matmul/merge_sm80.cu
    src/cuda/matmul/panels.cc
    src/cuda/matmul/pipelined_sm80.cu
    src/cuda/matmul/row_terms_sm80.cu
    src/cuda/matmul/score_gradient_sm80.cu
    src/cuda/matmul/small_gradient_sm80.cu
    src/cuda/matmul/small_sm80.cu
    src/cuda/matmul/value_gradient_sm80.cu
    src/cuda/sample/cut_sm80.cu
    src/cuda/sample/dispatch.cc
    src/cuda/sample/draw_sm80.cu
    src/cuda/softmax/backward_columns_sm80.cu
    src/cuda/softmax/backward_direct_sm80.cu
    src/cuda/softmax/backward_from_output_sm80.cu
    src/cuda/softmax/backward_from_state_sm80.cu
    src/cuda/softmax/backward_short_sm80.cu
    src/cuda/softmax/block_sm80.cu
    src/cuda/softmax/chunks_sm80.cu
    src/cuda/softmax/columns_sm80.cu
    src/cuda/softmax/cooperative_sm80.cu
    src/cuda/softmax/dispatch.cc
    src/cuda/softmax/short_sm80.cu
    src/cuda/softmax/streamed_sm80.cu
    src/cuda/softmax/strided_sm80.cu
    src/cuda/softmax/transposed_sm80.cu
    src/cuda/topk/forward_sm80.cu
    src/cuda/topk/merges_sm80.cu
    src/cuda/topk/short_sm80.cu
    src/cuda/topk/steps_sm80.cu)
  target_link_libraries(softfuse_objects PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS} PRIVATE softfuse_cutlass)
  list(JOIN CMAKE_CUDA_ARCHITECTURES "," architectures)
  set_property(SOURCE src/cuda/installation.cc PROPERTY COMPILE_DEFINITIONS
    SOFTFUSE_ARCHITECTURES="${architectures}")
endif()

# Hopper's own kernels. A build with tests compiles them even where it does not link them.
if(SOFTFUSE_WITH_HOPPER OR (SOFTFUSE_WITH_CUDA AND SOFTFUSE_TESTS))
  add_library(softfuse_sm90 OBJECT
    src/cuda/attention/backward_notes_sm90.cu
    src/cuda/attention/backward_queries_sm90.cu
    src/cuda/attention/backward_sm90.cu
    src/cuda/attention/floats_sm90.cu
    src/cuda/attention/forward_sm90.cu
    src/cuda/linear/float_forward_sm90.cu
    src/cuda/linear/forward_sm90.cu
    src/cuda/linear/live_product_sm90.cu
    src/cuda/linear/loss_sm90.cu
    src/cuda/linear/scored_loss_sm90.cu
    src/cuda/matmul/backward_sm90.cu
    src/cuda/matmul/forward_sm90.cu
    src/cuda/matmul/packed_mask_sm90.cu
    src/cuda/matmul/packed_values_sm90.cu
    src/cuda/sample/linear_sm90.cu
    src/cuda/sm90/occupancy_sm90.cu
    src/cuda/sm90/tma.cc
    src/cuda/softmax/cluster_sm90.cu
    src/cuda/softmax/transposed_sm90.cu)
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
