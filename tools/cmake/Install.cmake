# What `cmake --install` and a wheel hold. Both have bin/ beside lib/, and can be moved as a whole.

if(SKBUILD)
  set(component COMPONENT python)
endif()

# Two libraries are needed by installations alone, so a build leaves them until then.
set(late_targets ${FLA_VERIFY_ORACLES})
if(NOT SKBUILD)
  # The verifier with its private dependencies inside, so that its users need none of them.
  add_library(fla_verifier SHARED EXCLUDE_FROM_ALL $<TARGET_OBJECTS:fla_verify> $<TARGET_OBJECTS:fla_fuzz>)
  target_link_libraries(fla_verifier PRIVATE fla_fuzz)
  set_target_properties(fla_verifier PROPERTIES LINKER_LANGUAGE CXX)
  list(APPEND late_targets fla_verifier)
endif()
list(JOIN late_targets " " words)
install(CODE "execute_process(COMMAND \"${CMAKE_COMMAND}\" --build \"${CMAKE_BINARY_DIR}\" --target ${words}
                              COMMAND_ERROR_IS_FATAL ANY)" ${component})

function(fla_install target destination rpath)
  if(TARGET ${target})
    set_target_properties(${target} PROPERTIES INSTALL_RPATH "${rpath}")
    install(TARGETS ${target} DESTINATION ${destination} ${component})
  endif()
endfunction()

fla_install(fla-verify bin $ORIGIN/../lib)
foreach(target fla_verifier fla_verify_cuda fla_verify_cuda_mutants fla_verify_mutants fla_verify_unmutated
               fla_verify_controls)
  fla_install(${target} lib $ORIGIN)
endforeach()

# The loader takes the second oracle where the processor can run it.
list(POP_FRONT FLA_VERIFY_ORACLES baseline vectorised)
fla_install(${baseline} lib $ORIGIN)
if(vectorised)
  fla_install(${vectorised} lib/glibc-hwcaps/x86-64-v3 $ORIGIN/../..)
endif()

if(SKBUILD)
  if(NOT TARGET _core)
    message(FATAL_ERROR "A wheel needs Python's headers. On Debian and Ubuntu, install python3-dev.")
  endif()
  fla_install(_core . $ORIGIN/lib)
  install(CODE "set(library \"$<TARGET_FILE:fla_reference>\")" ${component})
  install(SCRIPT ${CMAKE_CURRENT_LIST_DIR}/BundleLibraries.cmake ${component})
  return()
endif()

fla_install(_core python/fla_verify $ORIGIN/../../lib)
install(DIRECTORY tools/python/fla_verify DESTINATION python PATTERN __pycache__ EXCLUDE)
install(FILES LICENSE NOTICE DESTINATION share/doc/fla_verify)

set(headers include/fla_verify)
set(header_patterns FILES_MATCHING PATTERN *.h REGEX "/(testing|example|plugin|emulation|mutants|controls)$" EXCLUDE)
install(DIRECTORY reference/core DESTINATION ${headers}/reference ${header_patterns})
install(DIRECTORY verify fuzz DESTINATION ${headers} ${header_patterns})
get_target_property(dlpack_folders dlpack::dlpack INTERFACE_INCLUDE_DIRECTORIES)
find_file(FLA_VERIFY_DLPACK_HEADER dlpack/dlpack.h HINTS ${dlpack_SOURCE_DIR}/include ${dlpack_folders} REQUIRED)
install(FILES verify/plugin/fla_plugin.h DESTINATION ${headers})
install(FILES ${FLA_VERIFY_DLPACK_HEADER} DESTINATION ${headers}/dlpack)
if(TARGET fla_kernels)
  install(TARGETS fla_kernels DESTINATION lib)
  install(DIRECTORY gpu DESTINATION ${headers} ${header_patterns})
endif()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/fla_verifyConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/fla_verifyConfig.cmake ${PROJECT_BINARY_DIR}/fla_verifyConfigVersion.cmake
        DESTINATION lib/cmake/fla_verify)
