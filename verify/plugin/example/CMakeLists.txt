# Builds the example against an installed fla-verify:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(example_plugin LANGUAGES C)

find_path(FLA_PLUGIN_INCLUDE fla_plugin.h PATH_SUFFIXES fla_verify REQUIRED)
find_path(DLPACK_INCLUDE dlpack/dlpack.h HINTS ${FLA_PLUGIN_INCLUDE} REQUIRED)

add_library(example MODULE gated_delta_rule.c)
target_include_directories(example PRIVATE ${FLA_PLUGIN_INCLUDE} ${DLPACK_INCLUDE})
target_link_libraries(example PRIVATE m)
