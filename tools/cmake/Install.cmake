# What `cmake --install` and a wheel hold. Both have bin/ beside lib/, and can be moved as a whole.

if(SKBUILD)
  set(component COMPONENT python)
endif()

# A build makes one oracle, and leaves the other until it is installed.
list(JOIN FLA_VERIFY_ORACLES " " oracles)
install(CODE "execute_process(COMMAND \"${CMAKE_COMMAND}\" --build \"${CMAKE_BINARY_DIR}\" --target ${oracles}
                              COMMAND_ERROR_IS_FATAL ANY)" ${component})

# The build tree has the same layout, and gets the same search path. CMake's own would end in an empty entry,
# which makes the loader look in the working folder.
function(fla_install target destination rpath)
  if(TARGET ${target})
    set_target_properties(${target} PROPERTIES INSTALL_RPATH "${rpath}" BUILD_WITH_INSTALL_RPATH ON)
    if(NOT SKBUILD)
      set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    endif()
    install(TARGETS ${target} DESTINATION ${destination} ${component})
  endif()
endfunction()

fla_install(fla-verify bin $ORIGIN/../lib)
foreach(target fla_verify_cuda fla_verify_cuda_mutants fla_verify_mutants fla_verify_unmutated
               fla_verify_serving_mutants fla_verify_controls fla_openmp_default)
  fla_install(${target} lib $ORIGIN)
endforeach()

# The loader takes the second oracle where the processor can run it.
list(POP_FRONT FLA_VERIFY_ORACLES baseline vectorised)
fla_install(${baseline} lib $ORIGIN)
if(vectorised)
  fla_install(${vectorised} lib/glibc-hwcaps/x86-64-v3 $<IF:$<BOOL:${SKBUILD}>,$ORIGIN/../..,$ORIGIN>)
endif()

if(SKBUILD)
  if(NOT TARGET _core)
    message(FATAL_ERROR "A wheel needs Python's headers. On Debian and Ubuntu, install python3-dev.")
  endif()
  fla_install(_core . $ORIGIN/lib)
  install(CODE "set(program \"$<TARGET_FILE:fla-verify>\")" ${component})
  install(SCRIPT ${CMAKE_CURRENT_LIST_DIR}/BundleLibraries.cmake ${component})
  return()
endif()

fla_install(_core python/fla_verify $ORIGIN/../../lib)
install(DIRECTORY tools/python/fla_verify DESTINATION python PATTERN __pycache__ EXCLUDE)
install(FILES LICENSE NOTICE DESTINATION share/doc/fla_verify)

# The verifier is static because Debian's RapidCheck cannot go into a shared library. Its users link the very
# libraries that it was compiled against.
install(TARGETS fla_fuzz fla_verify DESTINATION lib)
if(TARGET ${LIBZIP})
  set(libzip $<TARGET_FILE:${LIBZIP}>)
else()
  file(REAL_PATH ${LIBZIP} libzip)
endif()
install(FILES $<TARGET_FILE:rapidcheck> $<TARGET_FILE:fmt::fmt> ${libzip} DESTINATION lib/fla_verify)

set(headers include/fla_verify)
set(header_patterns FILES_MATCHING PATTERN *.h REGEX "/(testing|example|plugin|emulation|mutants|controls)$" EXCLUDE)
install(DIRECTORY reference/tensor reference/core reference/noise DESTINATION ${headers}/reference ${header_patterns})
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
