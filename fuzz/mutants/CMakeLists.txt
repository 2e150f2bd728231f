# Kernels with planted faults, as plugins of their own. Nothing links to them.
add_library(fla_mutants STATIC chunked.cc layer_faults.cc mutant_launch.cc)
fla_configure(fla_mutants)
target_link_libraries(fla_mutants PUBLIC fla_controls)

function(fla_mutant_plugin name plant_faults)
  add_library(${name} MODULE plugin.cc)
  fla_configure(${name})
  target_compile_definitions(${name} PRIVATE FLA_PLANT_FAULTS=${plant_faults})
  target_link_libraries(${name} PRIVATE fla_mutants)
endfunction()
fla_mutant_plugin(fla_verify_mutants true)
fla_mutant_plugin(fla_verify_unmutated false)

add_library(fla_verify_serving_mutants MODULE serving_plugin.cc)
fla_configure(fla_verify_serving_mutants)
target_link_libraries(fla_verify_serving_mutants PRIVATE fla_controls)
add_dependencies(fla_verify_mutants fla_verify_serving_mutants)

if(TARGET fla_verify_cuda)
  set(CMAKE_CUDA_ARCHITECTURES 80)  # with PTX, so it runs on every later GPU
  enable_language(CUDA)
  add_library(fla_verify_cuda_mutants MODULE cuda_plugin.cu)
  fla_configure(fla_verify_cuda_mutants)
  set_target_properties(fla_verify_cuda_mutants PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  target_link_libraries(fla_verify_cuda_mutants PRIVATE fla_plugin)
endif()
