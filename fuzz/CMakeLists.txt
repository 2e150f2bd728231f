fla_sources(sources .)
list(FILTER sources EXCLUDE REGEX "/fuzz/(\\./)?(mutants|controls)/")
add_library(fla_fuzz STATIC ${sources})
fla_configure(fla_fuzz)
target_compile_options(fla_fuzz PRIVATE -O1)
target_link_libraries(fla_fuzz PUBLIC fla_verify PRIVATE rapidcheck OpenMP::OpenMP_CXX Threads::Threads)

foreach(plugin mutants controls)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${plugin}/CMakeLists.txt)
    add_subdirectory(${plugin})
  endif()
endforeach()

fla_tests(fuzz_test FOLDERS . LINK fla_fuzz nlohmann_json::nlohmann_json)
