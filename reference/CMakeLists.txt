fla_sources(sources .)
add_library(fla_reference SHARED ${sources})
fla_configure(fla_reference)
target_link_libraries(fla_reference PUBLIC fmt::fmt PRIVATE Eigen3::Eigen OpenMP::OpenMP_CXX)
target_compile_definitions(fla_reference PRIVATE EIGEN_DONT_PARALLELIZE)
target_compile_options(fla_reference PRIVATE -O2 -ftree-vectorize
                       -fno-math-errno -fno-trapping-math -march=x86-64-v3)

# Only descriptions generate values that must be the same everywhere; the rest may fuse multiply and add.
set(numerical ${sources})
list(FILTER numerical INCLUDE REGEX "/(oracle|dense|tape_operations)[^/]*\\.cc$")
set_source_files_properties(${numerical} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

fla_tests(reference_test FOLDERS . LINK fla_reference)
if(TARGET reference_test)
  target_link_libraries(reference_test PRIVATE OpenMP::OpenMP_CXX)
endif()
