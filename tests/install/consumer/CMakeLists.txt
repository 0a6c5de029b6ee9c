cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES C)

# Before C++ is enabled, as in a project that has only C.
find_package(plait 0.1 REQUIRED)
add_executable(train train.c)
target_link_libraries(train PRIVATE plait::plait)

enable_language(CXX)
add_executable(doubler doubler.cpp)
target_link_libraries(doubler PRIVATE plait::plait)
