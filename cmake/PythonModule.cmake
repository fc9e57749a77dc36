# The library that the Python package loads through tvm-ffi. It links no Python, so one binary serves
# every version, and it finds tvm-ffi's symbols in the process that loads it.

find_package(Python COMPONENTS Interpreter REQUIRED)
execute_process(COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

add_library(softfuse_python MODULE src/bindings/module.cc)
target_link_libraries(softfuse_python PRIVATE softfuse_objects tvm_ffi::header)
target_link_options(softfuse_python PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS softfuse_python DESTINATION softfuse COMPONENT python)

# The loader takes a libgomp of this name that is loaded already, such as PyTorch's, before ours.
if(SOFTFUSE_BUNDLE_RUNTIMES)
  target_link_options(softfuse_python PRIVATE -static-libstdc++)
  set_target_properties(softfuse_python PROPERTIES INSTALL_RPATH "$ORIGIN")
  file(REAL_PATH "${OpenMP_gomp_LIBRARY}" libgomp)
  install(PROGRAMS "${libgomp}" DESTINATION softfuse RENAME libgomp.so.1 COMPONENT python)
endif()

if(SKBUILD_METADATA_DIR)
  include(cmake/Licences.cmake)
  install(DIRECTORY "${SOFTFUSE_LICENCES}/" DESTINATION "${SKBUILD_METADATA_DIR}/licenses" COMPONENT python)
endif()
