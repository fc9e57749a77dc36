# The installable C++ package: softfuse::softfuse, a shared library with the CUDA runtime inside.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(softfuse SHARED)
add_library(softfuse::softfuse ALIAS softfuse)
target_link_libraries(softfuse PRIVATE softfuse_objects)
target_link_options(softfuse PRIVATE "LINKER:--exclude-libs,ALL")
target_compile_features(softfuse PUBLIC cxx_std_20)
target_include_directories(softfuse PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
# Option structs grow between minor releases: source stays compatible, binaries do not.
set_target_properties(softfuse PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME cpp)
set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/softfuse")
write_basic_package_version_file("${PROJECT_BINARY_DIR}/softfuseConfigVersion.cmake"
  COMPATIBILITY AnyNewerVersion)
install(TARGETS softfuse EXPORT softfuse)
install(DIRECTORY include/softfuse TYPE INCLUDE)
install(EXPORT softfuse NAMESPACE softfuse:: FILE softfuseConfig.cmake DESTINATION "${config_dir}")
install(FILES "${PROJECT_BINARY_DIR}/softfuseConfigVersion.cmake" DESTINATION "${config_dir}")
