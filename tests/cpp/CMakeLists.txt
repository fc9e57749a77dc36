find_package(GTest)
if(NOT GTest_FOUND)
  message(STATUS "Getting GoogleTest from its upstream release; or install libgtest-dev")
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  FetchContent_MakeAvailable(googletest)
endif()

add_executable(softfuse_tests
  api_test.cc attention_plan_test.cc attention_test.cc caps_test.cc kernels_test.cc
  linear_loss_test.cc linear_plan_test.cc linear_test.cc logit_tiles_test.cc matmul_test.cc
  plan_test.cc sample_test.cc training_test.cc workspace_test.cc)
target_link_libraries(softfuse_tests PRIVATE softfuse_objects GTest::gtest_main)
target_precompile_headers(softfuse_tests PRIVATE ${standard_headers} <random> <gtest/gtest.h>)

include(GoogleTest)
gtest_discover_tests(softfuse_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

# The example is a plain program for this machine.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize" AND NOT CMAKE_CROSSCOMPILING)
  add_test(NAME Package.TheExampleBuildsFromAnInstalledPrefix
    COMMAND "${CMAKE_COMMAND}" "-DSOURCE=${PROJECT_SOURCE_DIR}" "-DBUILD=${PROJECT_BINARY_DIR}"
            -P "${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake")
endif()
