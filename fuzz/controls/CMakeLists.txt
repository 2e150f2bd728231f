# Correct kernels that share no code with reference/. The mutants are built on the same objects.
add_library(fla_controls STATIC attention.cc launch.cc layers.cc matrix.cc recurrence.cc serving.cc triangular.cc)
fla_configure(fla_controls)
target_compile_options(fla_controls PUBLIC ${FLA_VERIFY_NUMERICAL_OPTIONS} -fopenmp-simd -fvisibility=hidden)
target_link_libraries(fla_controls PUBLIC fla_plugin)

add_library(fla_verify_controls MODULE plugin.cc)
fla_configure(fla_verify_controls)
target_link_libraries(fla_verify_controls PRIVATE fla_controls)
