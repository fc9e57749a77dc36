# Installs the C++ package, builds examples/cpp against it, and checks what the example prints.

function(run)
  execute_process(COMMAND ${ARGV} OUTPUT_VARIABLE output ECHO_OUTPUT_VARIABLE COMMAND_ERROR_IS_FATAL ANY)
  set(output "${output}" PARENT_SCOPE)
endfunction()

function(expect program pattern)
  run("${program}")
  if(NOT output MATCHES "${pattern}")
    message(FATAL_ERROR "${program} did not print ${pattern}")
  endif()
endfunction()

set(work "${BUILD}/package_test")
file(REMOVE_RECURSE "${work}")
run("${CMAKE_COMMAND}" --install "${BUILD}" --component cpp --prefix "${work}/prefix")
run("${CMAKE_COMMAND}" -S "${SOURCE}/examples/cpp" -B "${work}" "-DCMAKE_PREFIX_PATH=${work}/prefix")
run("${CMAKE_COMMAND}" --build "${work}")

set(two_rows "0.1192 0.8808 . 0.8808 0.1192")
expect("${work}/on_cpu" "${two_rows}.*0.0321 0.2369")
if(EXISTS "${work}/on_cuda")
  expect("${work}/on_cuda" "${two_rows}|there is no CUDA device")
endif()
