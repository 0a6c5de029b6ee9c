#pragma once

#include <plait.h>

#include "support.hpp"

namespace plait::testing {

using CTensors = std::vector<plait_tensor*>;
using COptions = std::vector<plait_option>;

/// A graph, and an owner for the handles that a test of the C interface makes.
class CApi : public ::testing::Test {
 protected:
  ~CApi() override {
    for (void* handle : kept_) plait_release(handle);
  }

  static void check(plait_status status) {
    if (status != PLAIT_OK) throw Error(plait_last_error());
  }

  /// The handle that `function` gives through its last parameter.
  template <class Handle, class Function, class... Arguments>
  Handle* make(Function function, Arguments... arguments) {
    Handle* handle = nullptr;
    check(function(arguments..., &handle));
    kept_.push_back(handle);
    return handle;
  }

  plait_array* array(const Floats& values, const Shape& shape) {
    return make<plait_array>(plait_array_create, PLAIT_F32, shape.data(), shape.size(), values.data(),
                             values.size() * sizeof(float), nullptr, 0);
  }
  plait_tensor* input(const char* name, const Shape& shape, plait_dtype dtype = PLAIT_F32) {
    std::vector<plait_dim> dims;
    for (const std::int64_t length : shape) dims.push_back({length, nullptr});
    return make<plait_tensor>(plait_graph_input, graph, name, dtype, dims.data(), dims.size());
  }
  plait_tensor* number(double value, plait_dtype dtype = PLAIT_F32) {
    return make<plait_tensor>(plait_graph_full, graph, dtype, nullptr, 0, value);
  }
  plait_tensor* apply(const char* name, const CTensors& operands, const COptions& attributes = {}) {
    return make<plait_tensor>(plait_apply, name, operands.data(), operands.size(), attributes.data(),
                              attributes.size());
  }
  plait_executable* compiled(const CTensors& outputs, COptions options = {}) {
    options.push_back(PLAIT_TEXT("device", device().name().c_str()));
    return make<plait_executable>(plait_compile, outputs.data(), outputs.size(), options.data(),
                                  options.size());
  }
  plait_array* run(plait_executable* executable, const COptions& feeds = {}, std::size_t position = 0) {
    auto* outputs =
        make<plait_outputs>(plait_executable_run, executable, feeds.data(), feeds.size(), nullptr, 0);
    return make<plait_array>(plait_outputs_at, outputs, position);
  }
  static Floats read(plait_array* array) {
    std::size_t size = 0;
    check(plait_array_byte_size(array, &size));
    Floats values(size / sizeof(float));
    check(plait_array_read(array, values.data(), size));
    return values;
  }
  static CTensors items(plait_tensors* list) {
    return {plait_tensors_data(list), plait_tensors_data(list) + plait_tensors_size(list)};
  }

  static ::testing::AssertionResult gives(plait_status status, plait_status expected,
                                          const std::string& part) {
    if (status == expected && std::string(plait_last_error()).find(part) != std::string::npos)
      return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "status " << status << ", last error: " << plait_last_error();
  }

 private:
  std::vector<void*> kept_;

 protected:
  plait_graph* graph = make<plait_graph>(plait_graph_create, nullptr, 0);
};

}  // namespace plait::testing

#define EXPECT_INVALID(call, part) EXPECT_TRUE(gives(call, PLAIT_INVALID_ARGUMENT, part))
#define EXPECT_FAILED(call, part) EXPECT_TRUE(gives(call, PLAIT_FAILED, part))
