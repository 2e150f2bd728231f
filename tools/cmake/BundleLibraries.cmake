# Copies into a wheel the shared libraries that `program` needs and that a minimal system lacks.

file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${program} RESOLVED_DEPENDENCIES_VAR needed
     PRE_INCLUDE_REGEXES "^lib(fmt|gomp|omp|zip)\\." PRE_EXCLUDE_REGEXES ".")
foreach(path ${needed})
  get_filename_component(name ${path} NAME)
  get_filename_component(file ${path} REALPATH)
  file(INSTALL ${file} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${name})
endforeach()
