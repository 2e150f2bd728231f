# find_package(fla_verify [COMPONENTS kernels]) gives these targets. See docs/install.md.
#
#   fla_verify::plugin     the C header fla_plugin.h, with DLPack's
#   fla_verify::oracle     the operators in float64
#   fla_verify::verifier   the oracle, and everything that judges a kernel, if OpenMP is found
#   fla_verify::kernels    the CUDA kernels, if they were built and the CUDA toolkit is found
#   fla_verify::program    fla-verify

get_filename_component(_fla_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

function(_fla_import name kind file)
  if(TARGET fla_verify::${name})
    return()
  endif()
  add_library(fla_verify::${name} ${kind} IMPORTED)
  target_include_directories(fla_verify::${name} INTERFACE "${_fla_prefix}/include/fla_verify")
  target_link_libraries(fla_verify::${name} INTERFACE ${ARGN})
  if(file)
    set_target_properties(fla_verify::${name} PROPERTIES IMPORTED_LOCATION "${_fla_prefix}/lib/${file}"
                                                         INTERFACE_COMPILE_FEATURES cxx_std_20)
  endif()
endfunction()

_fla_import(plugin INTERFACE "")
_fla_import(oracle SHARED libfla_reference.so)
if(NOT TARGET fla_verify::program)
  add_executable(fla_verify::program IMPORTED)
  set_target_properties(fla_verify::program PROPERTIES IMPORTED_LOCATION "${_fla_prefix}/bin/fla-verify")
endif()

if(CMAKE_CXX_COMPILER_LOADED)
  find_package(OpenMP QUIET COMPONENTS CXX)
  find_package(Threads QUIET)
  if(OpenMP_CXX_FOUND AND Threads_FOUND)
    file(GLOB _fla_private "${_fla_prefix}/lib/fla_verify/*")
    if(EXISTS "${_fla_prefix}/lib/fla_verify/libzip.a")
      list(APPEND _fla_private z)
    endif()
    _fla_import(verifier STATIC libfla_fuzz.a "${_fla_prefix}/lib/libfla_verify.a" fla_verify::oracle ${_fla_private}
                $<LINK_ONLY:OpenMP::OpenMP_CXX> Threads::Threads ${CMAKE_DL_LIBS})
  endif()
endif()

if(EXISTS "${_fla_prefix}/lib/libfla_kernels.a")
  find_package(CUDAToolkit QUIET)
  if(CUDAToolkit_FOUND)
    _fla_import(kernels STATIC libfla_kernels.a CUDA::cudart_static)
  endif()
endif()

foreach(_fla_name ${fla_verify_FIND_COMPONENTS})
  if(TARGET fla_verify::${_fla_name})
    set(fla_verify_${_fla_name}_FOUND TRUE)
  elseif(fla_verify_FIND_REQUIRED_${_fla_name})
    set(fla_verify_FOUND FALSE)
    set(fla_verify_NOT_FOUND_MESSAGE "There is no fla_verify::${_fla_name} here. The components are plugin, oracle, \
verifier, program and kernels. The verifier needs C++ and OpenMP; the kernels need the CUDA toolkit, both \
when fla-verify is built and now.")
  endif()
endforeach()
