cmake_minimum_required(VERSION 3.25)
project(plait VERSION 0.1.0 LANGUAGES CXX)

option(PLAIT_BUILD_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(PLAIT_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(PLAIT_BUILD_CLI "Build the plait command" ${PROJECT_IS_TOP_LEVEL})
option(PLAIT_BUILD_PYTHON "Build the Python module" OFF)
option(PLAIT_INSTALL "Install the library, its headers and the command" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_CXX_EXTENSIONS OFF)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  # Kernels ask for more themselves. Elsewhere -O3 buys only build time and size.
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
  add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
endif()

find_package(hwy 1.0.3 REQUIRED)
find_package(Threads REQUIRED)
find_path(PLAIT_JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED)
find_path(PLAIT_FMT_INCLUDE_DIR fmt/core.h REQUIRED)
find_path(PLAIT_PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp REQUIRED)
find_path(PLAIT_KISSFFT_INCLUDE_DIR kissfft/kissfft.hh REQUIRED)
find_path(PLAIT_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

add_library(plait)
add_library(plait::plait ALIAS plait)
target_compile_features(plait PUBLIC cxx_std_20)
set_target_properties(plait PROPERTIES POSITION_INDEPENDENT_CODE ON VISIBILITY_INLINES_HIDDEN ON)
set_target_properties(plait PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
# Static and shared builds then have the same objects.
set_target_properties(plait PROPERTIES DEFINE_SYMBOL "")
target_include_directories(plait PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_include_directories(plait SYSTEM PRIVATE ${PLAIT_FMT_INCLUDE_DIR} ${PLAIT_XXHASH_INCLUDE_DIR} ${PLAIT_KISSFFT_INCLUDE_DIR})
target_include_directories(plait SYSTEM PRIVATE ${PLAIT_JSON_INCLUDE_DIR} ${PLAIT_PROTOZERO_INCLUDE_DIR})
target_link_libraries(plait PRIVATE hwy::hwy Threads::Threads ${CMAKE_DL_LIBS})
# The fuser decides which products and sums are contracted, not the C++ compiler.
target_compile_options(plait PRIVATE -ffp-contract=off -fno-math-errno -fno-semantic-interposition)

file(GLOB_RECURSE plait_sources CONFIGURE_DEPENDS src/*.cpp)
target_sources(plait PRIVATE ${plait_sources})

set_source_files_properties(src/backends/cpu/eliminate.cpp src/backends/cpu/scatter.cpp src/backends/cpu/tile_scalar.cpp
                            PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
# GCC otherwise moves pairs of integers through vector registers, which stalls behind a kernel's pending stores.
file(GLOB cpu_sources src/backends/cpu/*.cpp)
set_property(SOURCE ${cpu_sources} APPEND PROPERTY COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-tree-slp-vectorize>)
# The importer and the C interface only pass work on, so size and build time matter more than their speed.
file(GLOB front_end_sources src/formats/onnx/*.cpp src/c_api/*.cpp)
set_source_files_properties(${front_end_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
set_source_files_properties(src/c_api/boundary.cpp PROPERTIES COMPILE_DEFINITIONS PLAIT_VERSION="${PROJECT_VERSION}")
include(cmake/embed_cuda_sources.cmake)
plait_embed_cuda_sources(plait)

if(PLAIT_BUILD_TESTS)
  enable_testing()
endif()

if(PLAIT_BUILD_CLI)
  add_subdirectory(cli)
endif()

if(PLAIT_INSTALL)
  include(cmake/install.cmake)
endif()

if(PLAIT_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()

if(PLAIT_BUILD_TESTS)
  add_subdirectory(tests/cpp)
  # A program outside the build has no sanitizer's runtime to link with.
  if(PLAIT_INSTALL AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize" AND NOT CMAKE_CROSSCOMPILING)
    add_subdirectory(tests/install)
  endif()
endif()

if(PLAIT_BUILD_PYTHON)
  add_subdirectory(python)
endif()
