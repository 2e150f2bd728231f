fla_sources(sources .)
list(FILTER sources EXCLUDE REGEX "/fuzz/(\\./)?(mutants|controls)/")
add_library(fla_fuzz STATIC ${sources})
fla_configure(fla_fuzz LAYER fuzz)
target_compile_options(fla_fuzz PRIVATE -O1)
fla_sanitize_unoptimised(fla_fuzz)
target_link_libraries(fla_fuzz PUBLIC fla_verify PRIVATE rapidcheck OpenMP::OpenMP_CXX Threads::Threads)

add_subdirectory(mutants)
add_subdirectory(controls)

fla_tests(fuzz_test FOLDERS . LINK fla_fuzz nlohmann_json::nlohmann_json Eigen3::Eigen rapidcheck)
if(TARGET fuzz_test AND rapidcheck_SOURCE_DIR)  # a fetched RapidCheck keeps its gtest.h apart
  target_include_directories(fuzz_test PRIVATE ${rapidcheck_SOURCE_DIR}/extras/gtest/include)
endif()
