add_library(fla_openmp_default SHARED cli/openmp_default.c)

fla_sources(sources cli)
add_executable(fla-verify ${sources})
fla_configure(fla-verify)
target_compile_options(fla-verify PRIVATE -O1)
fla_sanitize_unoptimised(fla-verify)
target_compile_definitions(fla-verify PRIVATE FLA_VERIFY_VERSION="${PROJECT_VERSION}")
target_link_libraries(fla-verify PRIVATE fla_verify fla_fuzz CLI11::CLI11
                      nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
# The loader starts libraries from the last, so this one must follow all that bring in OpenMP. Nothing calls it.
target_link_options(fla-verify PRIVATE LINKER:--push-state,--no-as-needed ${OpenMP_CXX_LIBRARIES}
                    $<TARGET_FILE:fla_reference> $<TARGET_FILE:fla_openmp_default> LINKER:--pop-state)
add_dependencies(fla-verify fla_openmp_default)
set_source_files_properties(cli/command.cc PROPERTIES COMPILE_OPTIONS -O0)  # CLI11 is slow to optimise

# These tests run the real program.
fla_tests(cli_test FOLDERS cli LINK fla_verify nlohmann_json::nlohmann_json)
if(TARGET cli_test)
  add_dependencies(cli_test fla-verify misbehaving_plugin)
endif()

add_subdirectory(python)
