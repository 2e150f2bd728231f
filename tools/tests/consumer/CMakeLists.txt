# Another project's use of an installed fla-verify. packages.sh builds it outside the source tree.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C CXX)

find_package(fla_verify 0.1 REQUIRED)
find_package(GTest REQUIRED)
enable_testing()

add_library(my_kernel MODULE gated_delta_rule.c)
target_link_libraries(my_kernel PRIVATE fla_verify::plugin m)
add_test(NAME plugin COMMAND fla_verify::program check --impl $<TARGET_FILE:my_kernel> --case "gdn T=70 K=8 V=4")

add_executable(use_oracle use_oracle.cc)
target_link_libraries(use_oracle PRIVATE fla_verify::oracle)
add_test(NAME oracle COMMAND use_oracle)

add_executable(use_verifier use_verifier.cc gated_delta_rule.c)
target_link_libraries(use_verifier PRIVATE fla_verify::verifier GTest::gtest_main)
add_test(NAME verifier COMMAND use_verifier)

if(TARGET fla_verify::kernels)
  add_executable(use_kernels use_kernels.cc)
  target_link_libraries(use_kernels PRIVATE fla_verify::kernels)
  add_test(NAME kernels COMMAND use_kernels)
endif()
