add_library(fla_plugin INTERFACE)
target_include_directories(fla_plugin INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/plugin>)
target_link_libraries(fla_plugin INTERFACE dlpack::dlpack)

fla_sources(sources .)
list(FILTER sources EXCLUDE REGEX "/(testing|example)/")
add_library(fla_verify STATIC ${sources})
fla_configure(fla_verify)
target_compile_options(fla_verify PRIVATE ${FLA_VERIFY_OPTIMISATION})
target_compile_definitions(fla_verify PRIVATE FLA_VERIFY_VERSION="${PROJECT_VERSION}")
target_link_libraries(fla_verify
  PUBLIC fla_reference fla_plugin
  PRIVATE nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX Threads::Threads ZLIB::ZLIB ${CMAKE_DL_LIBS})

# One test program for each subfolder.
file(GLOB folders CONFIGURE_DEPENDS LIST_DIRECTORIES true RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
foreach(folder ${folders})
  fla_tests(verify_${folder}_test FOLDERS ${folder} LINK fla_verify nlohmann_json::nlohmann_json)
endforeach()
if(TARGET verify_tolerance_test)
  target_link_libraries(verify_tolerance_test PRIVATE OpenMP::OpenMP_CXX)
endif()

if(FLA_VERIFY_TESTS)
  add_library(misbehaving_plugin MODULE worker/testing/misbehaving_plugin.cc)
  add_library(example_plugin MODULE plugin/example/gated_delta_rule.c)
  target_link_libraries(misbehaving_plugin PRIVATE fla_verify)
  target_link_libraries(example_plugin PRIVATE fla_plugin m)
  foreach(plugin misbehaving_plugin example_plugin)
    fla_configure(${plugin})
    set_target_properties(${plugin} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  endforeach()
  add_dependencies(verify_worker_test misbehaving_plugin fla-verify)
endif()
