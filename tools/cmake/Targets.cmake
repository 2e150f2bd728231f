# Helpers that declare this project's targets.

# Sets `out` to the sources under the given folders, less the tests.
function(fla_sources out)
  list(TRANSFORM ARGN APPEND /*.cc OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  list(FILTER sources EXCLUDE REGEX "_test\\.cc$")
  set(${out} ${sources} PARENT_SCOPE)
endfunction()

# Headers are included by their path from the root. With `LAYER folder`, the target sees that folder and what it
# links and nothing else, so an include against the layers does not compile: its root holds only a link to the folder.
# Contraction into fused multiply-adds is off, so that a case line gives the same tensors on every platform.
function(fla_configure target)
  cmake_parse_arguments(ARG "" LAYER "" ${ARGN})
  set(root ${PROJECT_SOURCE_DIR})
  if(ARG_LAYER)
    cmake_path(GET ARG_LAYER FILENAME name)
    cmake_path(GET ARG_LAYER PARENT_PATH parent)
    set(root ${PROJECT_BINARY_DIR}/layers/${name})
    file(MAKE_DIRECTORY ${root}/${parent})
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${ARG_LAYER} ${root}/${ARG_LAYER} SYMBOLIC)
  endif()
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${root}>)
  set(options ${FLA_VERIFY_WARNINGS} -ffp-contract=off -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:C,CXX>:${options}>")
endfunction()

# Under the sanitizers, optimising takes most of the build's time. This target does too little work to need it.
function(fla_sanitize_unoptimised target)
  if(FLA_VERIFY_SANITIZE)
    target_compile_options(${target} PRIVATE -O0)
  endif()
endfunction()

# fla_tests(NAME FOLDERS folder... LINK library...) builds every *_test.cc under the folders into one
# GoogleTest program, in tests/ of the build tree.
function(fla_tests name)
  cmake_parse_arguments(ARG "" "" "FOLDERS;LINK" ${ARGN})
  list(TRANSFORM ARG_FOLDERS APPEND /*_test.cc OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  if(NOT FLA_VERIFY_TESTS OR NOT sources)
    return()
  endif()
  add_executable(${name} ${sources} ${PROJECT_SOURCE_DIR}/verify/testing/small_cases.cc)
  fla_configure(${name})
  target_compile_options(${name} PRIVATE -O0)  # the work is in the libraries; this halves the build
  target_link_libraries(${name} PRIVATE ${ARG_LINK} GTest::gmock GTest::gtest_main)
  set_target_properties(${name} PROPERTIES FLA_IS_TEST ON RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       PROPERTIES TIMEOUT 600 ENVIRONMENT RC_PARAMS=seed=1)
endfunction()

# Tells a test program where the sources are, wherever it is started: see verify/testing/paths.h.
file(WRITE ${PROJECT_BINARY_DIR}/tests/source-dir.txt ${PROJECT_SOURCE_DIR})
