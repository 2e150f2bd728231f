# Sets gencode_options from FLA_VERIFY_CUDA_ARCHITECTURES.
#
# The kernels have two codes. Hopper's is for sm_90a alone. The portable one uses only sm_80's instructions: it is
# compiled once, and then assembled for each other GPU or kept as PTX, which the driver assembles.

set(FLA_VERIFY_CUDA_ARCHITECTURES native CACHE STRING "native, all, or a list such as 80;90a;120;ptx")
set(architectures ${FLA_VERIFY_CUDA_ARCHITECTURES})

if(architectures STREQUAL "native")
  execute_process(COMMAND ${CUDAToolkit_BIN_DIR}/__nvcc_device_query OUTPUT_VARIABLE found ERROR_QUIET)
  string(REPLACE "," ";" architectures "${found}")
  list(FILTER architectures INCLUDE REGEX "^([89]|1[0-9])[0-9]$")
  list(TRANSFORM architectures REPLACE "^90$" "90a")
endif()
if(NOT architectures OR architectures STREQUAL "all")  # a build without a GPU may be taken to any
  set(architectures 80 90a 100 120 ptx)
endif()

# A GPU that is newer than the toolkit gets PTX.
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
set(gencode_options -Xfatbin=-compress-all)
foreach(architecture ${architectures})
  if(architecture STREQUAL "90a")
    list(APPEND gencode_options -gencode=arch=compute_90a,code=sm_90a)
  elseif(NOT architecture MATCHES "^(ptx|([89]|1[0-9])[0-9])$")
    message(FATAL_ERROR "FLA_VERIFY_CUDA_ARCHITECTURES has '${architecture}'. Give native, all, or a list of "
                        "numbers from 80 up, 90a and ptx.")
  elseif(known MATCHES "sm_${architecture}\n")
    list(APPEND gencode_options -gencode=arch=compute_80,code=sm_${architecture})
  else()
    list(APPEND gencode_options -gencode=arch=compute_80,code=compute_80)
  endif()
endforeach()
list(REMOVE_DUPLICATES gencode_options)
message(STATUS "CUDA kernels for: ${architectures}")
