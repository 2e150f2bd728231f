# Copies into a wheel the shared libraries that `library` needs and that a minimal system lacks.

file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${library} RESOLVED_DEPENDENCIES_VAR needed
     PRE_INCLUDE_REGEXES "^lib(fmt|gomp|omp)\\." PRE_EXCLUDE_REGEXES ".")
foreach(path ${needed})
  get_filename_component(name ${path} NAME)
  get_filename_component(file ${path} REALPATH)
  file(INSTALL ${file} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${name})
endforeach()
