# Compiler settings shared by every target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Most of a file's time goes to its headers, so a target's files are compiled in batches. Their private names must
# then differ. OFF is quicker when one file changes at a time.
option(FLA_VERIFY_UNITY "Compile the host code in batches of files" ON)
set(CMAKE_UNITY_BUILD ${FLA_VERIFY_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 15 CACHE STRING "The files in a batch; 0 for all of a target's")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

# bin/ finds lib/ by a relative path, so a build tree or an installation can be moved as a whole.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND PROJECT_IS_TOP_LEVEL)
  foreach(language C CXX CUDA)
    set(CMAKE_${language}_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
  endforeach()
endif()

set(FLA_VERIFY_OPTIMISATION -O2)
if(FLA_VERIFY_SANITIZE)
  set(FLA_VERIFY_OPTIMISATION -O1)
  # The tests' own sources are not instrumented, so that ccache can hand them the plain build's objects.
  set(options -O1 -UNDEBUG -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_compile_options("$<$<NOT:$<BOOL:$<TARGET_PROPERTY:FLA_IS_TEST>>>:${options}>")
  add_link_options(-fsanitize=address,undefined)
endif()
set(FLA_VERIFY_NUMERICAL_OPTIONS ${FLA_VERIFY_OPTIMISATION} -ftree-vectorize -fno-math-errno -fno-trapping-math)

set(FLA_VERIFY_WARNINGS -Wall -Wextra -Wno-missing-field-initializers)
if(FLA_VERIFY_WERROR)
  list(APPEND FLA_VERIFY_WARNINGS -Werror)
endif()
