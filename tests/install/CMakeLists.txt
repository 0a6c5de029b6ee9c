find_package(PkgConfig QUIET)
find_program(PLAIT_RUSTC rustc)

set(ways cmake)
if(PKG_CONFIG_FOUND)
  list(APPEND ways pkg-config)
  if(PLAIT_RUSTC)
    list(APPEND ways rust)
  endif()
endif()

foreach(way IN LISTS ways)
  add_test(NAME install.${way} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/build_against_install ${way} ${PROJECT_BINARY_DIR})
  # Every install rewrites the build tree's manifest.
  set_tests_properties(install.${way} PROPERTIES RESOURCE_LOCK install ENVIRONMENT
                       "CXX=${CMAKE_CXX_COMPILER};RUSTC=${PLAIT_RUSTC};LIBDIR=${CMAKE_INSTALL_LIBDIR}")
endforeach()
