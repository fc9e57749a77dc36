# Gathers the licences of what is compiled into the library, from the copies that this build uses.
# Sets SOFTFUSE_LICENCES to their directory.

set(SOFTFUSE_LICENCES "${PROJECT_BINARY_DIR}/licences")
file(REMOVE_RECURSE "${SOFTFUSE_LICENCES}")

# Not every package of these has a file for it, but each header begins with its terms.
function(softfuse_copy_notice name header)
  file(READ "${header}" text LIMIT 4096)
  string(FIND "${text}" "\n#" end)
  string(SUBSTRING "${text}" 0 ${end} notice)
  file(WRITE "${SOFTFUSE_LICENCES}/${name}/NOTICE" "${notice}")
endfunction()

function(softfuse_copy_licence name)
  file(GLOB found LIST_DIRECTORIES false ${ARGN})
  if(found)
    file(COPY ${found} DESTINATION "${SOFTFUSE_LICENCES}/${name}")
  else()
    message(WARNING "Found no licence of ${name}; add it before you distribute this wheel")
  endif()
endfunction()

set(of_tvm_ffi "${tvm_ffi_ROOT}/../../../../apache_tvm_ffi-*.dist-info/licenses")
softfuse_copy_licence(tvm-ffi "${of_tvm_ffi}/LICENSE" "${of_tvm_ffi}/NOTICE")
softfuse_copy_notice(highway "${SOFTFUSE_HIGHWAY_INCLUDE_DIR}/hwy/base.h")
softfuse_copy_licence(highway "${of_tvm_ffi}/LICENSE")  # The text that its notice names.

if(SOFTFUSE_BUNDLE_RUNTIMES)
  cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH compilers)
  softfuse_copy_licence(gcc-runtimes "${compilers}/../share/licenses/gcc/*")
  softfuse_copy_licence(gcc-runtimes /usr/share/common-licenses/GPL-3 /usr/share/licenses/libgcc/COPYING3)
endif()

if(SOFTFUSE_WITH_CUDA)
  softfuse_copy_notice(cutlass "${SOFTFUSE_CUTLASS_INCLUDE_DIR}/cutlass/version.h")
  find_file(SOFTFUSE_CUDA_RUNTIME_HEADER cuda_runtime.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
  softfuse_copy_notice(cuda-runtime "${SOFTFUSE_CUDA_RUNTIME_HEADER}")
  softfuse_copy_licence(cuda-runtime "${CUDAToolkit_BIN_DIR}/../EULA.txt"
    "${CUDAToolkit_BIN_DIR}/../*/nvidia_cuda_runtime*/licenses/*")
endif()
