cmake_minimum_required(VERSION 3.22)
project(fla_verify VERSION 0.1.0 LANGUAGES C CXX)

option(FLA_VERIFY_CUDA "Build the CUDA kernels when the toolkit is found" ON)
option(FLA_VERIFY_PYTHON "Build the Python package when Python is found" ${PROJECT_IS_TOP_LEVEL})
option(FLA_VERIFY_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FLA_VERIFY_SANITIZE "Build the host code alone, under ASan and UBSan" OFF)
option(FLA_VERIFY_WERROR "Treat compiler warnings as errors" OFF)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/tools/cmake)
include(Settings)
include(Dependencies)
include(Targets)

add_subdirectory(reference)
add_subdirectory(verify)
if(NOT FLA_VERIFY_SANITIZE)
  add_subdirectory(gpu)
endif()
add_subdirectory(fuzz)
add_subdirectory(tools)
add_subdirectory(golden)

if(PROJECT_IS_TOP_LEVEL)
  add_custom_target(programs)  # all that a user runs, without the tests
  foreach(target fla-verify fla_verify_cuda fla_verify_mutants fla_verify_cuda_mutants fla_verify_controls
                 fla_verify_unmutated _core)
    if(TARGET ${target})
      add_dependencies(programs ${target})
    endif()
  endforeach()
  include(Install)
endif()
