fla_sources(sources .)
add_library(fla_reference SHARED ${sources})
fla_configure(fla_reference)
target_link_libraries(fla_reference PUBLIC fmt::fmt PRIVATE Eigen3::Eigen OpenMP::OpenMP_CXX)
target_compile_definitions(fla_reference PRIVATE EIGEN_DONT_PARALLELIZE)
target_compile_options(fla_reference PRIVATE -O2 -ftree-vectorize
                       -fno-math-errno -fno-trapping-math -march=x86-64-v3)

fla_tests(reference_test FOLDERS . LINK fla_reference)
