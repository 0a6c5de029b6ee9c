find_package(CLI11 REQUIRED)
find_package(ZLIB REQUIRED)

# Each of these checks its own result, on the device that its argument names.
foreach(example convolutional_network gru_streams pipelined_queues reshape_on_a_buffer)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE plait::plait)
  add_test(NAME example.${example} COMMAND ${example})
endforeach()

add_library(fashion_mnist_files STATIC fashion_mnist/dataset.cpp fashion_mnist/picture.cpp)
target_include_directories(fashion_mnist_files INTERFACE .)
target_link_libraries(fashion_mnist_files PUBLIC plait::plait ZLIB::ZLIB)

add_executable(fashion_mnist fashion_mnist/main.cpp fashion_mnist/options.cpp fashion_mnist/progress_bar.cpp)
target_link_libraries(fashion_mnist PRIVATE fashion_mnist_files CLI11::CLI11)
# CLI11 is large, and runs once.
set_source_files_properties(fashion_mnist/options.cpp PROPERTIES COMPILE_OPTIONS -O0)

set(debian_dataset /usr/share/datasets/fashion-mnist)
if(EXISTS ${debian_dataset})
  add_test(NAME example.fashion_mnist COMMAND fashion_mnist --data ${debian_dataset} --model mlp)
  set_tests_properties(example.fashion_mnist PROPERTIES PASS_REGULAR_EXPRESSION
                       "test accuracy 0\\.(8[7-9]|9).*search precision 0\\.[89].*wrote")
endif()

# It needs a model and data, which tests/python/test_model_examples.py makes.
add_executable(fine_tune fine_tune.cpp)
target_link_libraries(fine_tune PRIVATE plait::plait)
