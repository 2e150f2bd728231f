# Each dependency comes from the system when installed, else from a pinned release.

include(FetchContent)

macro(fla_dependency package repository tag)
  find_package(${package} QUIET CONFIG)
  if(NOT ${package}_FOUND)
    message(STATUS "${package} is not installed; fetching ${repository} ${tag}")
    FetchContent_Declare(${package} GIT_REPOSITORY https://${repository}.git GIT_TAG ${tag})
    FetchContent_MakeAvailable(${package})
  endif()
endmacro()

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

set(EIGEN_BUILD_DOC OFF)
set(BUILD_MOCK OFF)  # DLPack's example program
set(INSTALL_GTEST OFF)
fla_dependency(Eigen3 gitlab.com/libeigen/eigen 3.4.1)
fla_dependency(fmt github.com/fmtlib/fmt 10.2.1)
fla_dependency(nlohmann_json github.com/nlohmann/json v3.11.3)
fla_dependency(CLI11 github.com/CLIUtils/CLI11 v2.4.2)
fla_dependency(dlpack github.com/dmlc/dlpack v1.1)
fla_dependency(rapidcheck github.com/emil-e/rapidcheck ff6af6fc683159deb51c543b065eba14dfcf329b)

find_library(LIBZIP zip)  # Debian's CMake package for it also demands its command-line tools
if(NOT LIBZIP)
  # Only stored and deflated members are read, so it needs no library but zlib.
  foreach(option BUILD_SHARED_LIBS BUILD_TOOLS BUILD_REGRESS BUILD_OSSFUZZ BUILD_EXAMPLES BUILD_DOC
                 LIBZIP_DO_INSTALL ENABLE_GNUTLS ENABLE_MBEDTLS ENABLE_OPENSSL ENABLE_BZIP2 ENABLE_LZMA ENABLE_ZSTD)
    option(${option} "" OFF)
  endforeach()
  fla_dependency(libzip github.com/nih-at/libzip v1.11.3)
  set(LIBZIP libzip::zip)
endif()

if(FLA_VERIFY_TESTS)
  enable_testing()
  include(GoogleTest)
  fla_dependency(GTest github.com/google/googletest v1.14.0)
  set(BOOST_INCLUDE_LIBRARIES context)  # the fibers of the kernels' emulation
  fla_dependency(boost_context github.com/boostorg/boost boost-1.83.0)
endif()
