# The Python package. A build tree gets an importable copy in python/, for the python3 on the PATH or the
# one that -DPython_EXECUTABLE names.

set(package ${PROJECT_BINARY_DIR}/python/fla_verify)
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/fla_verify
     fla_verify/*.py fla_verify/py.typed)
foreach(file ${files})
  add_custom_command(OUTPUT ${package}/${file} DEPENDS fla_verify/${file} COMMENT ""
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/fla_verify/${file} ${package}/${file})
endforeach()
list(TRANSFORM files PREPEND ${package}/)
add_custom_target(python_sources DEPENDS ${files})
add_dependencies(fla-verify python_sources)

if(NOT FLA_VERIFY_PYTHON)
  return()
endif()

# FindPython and nanobind keep what they learnt of an earlier Python, even when another is named.
set(named_python ${Python_EXECUTABLE})
if(named_python)
  get_filename_component(Python_EXECUTABLE ${named_python} PROGRAM)  # FindPython ignores a bare name
  get_cmake_property(learnt CACHE_VARIABLES)
  list(FILTER learnt INCLUDE REGEX "^(_Python_|NB_(SUFFIX|ABI|FREE_THREADED|DIR)|nanobind_DIR$)")
  foreach(variable ${learnt})
    unset(${variable} CACHE)
  endforeach()
endif()

set(Python_FIND_UNVERSIONED_NAMES FIRST)
if(Python_EXECUTABLE OR NOT named_python)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
endif()
if(named_python AND NOT Python_FOUND)
  message(FATAL_ERROR "Python_EXECUTABLE is ${named_python}, which is no Python 3.10 or later with its headers. "
                      "Install them (python3-dev), name another Python, or pass -DFLA_VERIFY_PYTHON=OFF.")
elseif(NOT Python_FOUND)
  message(STATUS "No Python 3.10 or later with its headers: the Python package is not built")
  return()
endif()

# nanobind comes from that Python when it has it, else by pip into the build tree.
set(downloads ${PROJECT_BINARY_DIR}/_deps/python)
set(ask_nanobind ${CMAKE_COMMAND} -E env PYTHONPATH=$ENV{PYTHONPATH}:${downloads}
    ${Python_EXECUTABLE} -m nanobind --cmake_dir)
execute_process(COMMAND ${ask_nanobind} RESULT_VARIABLE missing OUTPUT_QUIET ERROR_QUIET)
if(missing)
  message(STATUS "nanobind is not installed; fetching it with pip")
  execute_process(COMMAND ${Python_EXECUTABLE} -m pip install --no-deps --target ${downloads} nanobind==3.1.0
                  TIMEOUT 120 OUTPUT_QUIET ERROR_QUIET)
endif()
execute_process(COMMAND ${ask_nanobind} OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind QUIET CONFIG)
if(NOT nanobind_FOUND)
  message(STATUS "nanobind could not be had: the Python package is not built")
  return()
endif()

fla_sources(sources native)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
fla_configure(_core)
target_compile_definitions(_core PRIVATE FLA_VERIFY_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE fla_verify)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)  # a framework may hold the same libraries
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
add_dependencies(_core fla-verify)

# An earlier Python's module would stay importable, and never be built again.
get_target_property(suffix _core SUFFIX)
file(GLOB modules ${package}/_core.*.so)
list(REMOVE_ITEM modules ${package}/_core${suffix})
if(modules)
  file(REMOVE ${modules})
endif()
