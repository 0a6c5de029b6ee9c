#pragma once

#include <atomic>
#include <span>

#include "core/text.hpp"
#include "plait.h"
#include "plait/optim.hpp"
#include "plait/queue.hpp"

// What every function of plait.h is made of: handles, checked arguments and statuses.
namespace plait::detail::c_api {

/// An error with a status other than `PLAIT_FAILED`.
struct StatusError : Error {
  StatusError(plait_status code, const std::string& message) : Error(message), status(code) {}
  plait_status status;
};

template <class... Arguments>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(std::string_view pattern, const Arguments&... arguments) {
  throw StatusError(PLAIT_INVALID_ARGUMENT, detail::format(pattern, arguments...));
}

/// Turns the exception that is being handled into a status and this thread's message.
plait_status report_failure(const char* function);
void forget_last_error();

template <class Work>
plait_status guarded(const char* function, const Work& work) {
  try {
    work();
    return PLAIT_OK;
  } catch (...) {
    return report_failure(function);
  }
}

/// Every handle points to one of these.
struct Handle {
  virtual ~Handle() = default;
  std::atomic<std::size_t> owners = 1;
};

template <class Value>
struct Holder final : Handle {
  explicit Holder(Value held) : value(std::move(held)) {}
  Value value;
};

/// Tensors with a handle each, for lending to the caller.
class TensorHandles {
 public:
  TensorHandles(const std::vector<Tensor>& tensors = {});
  TensorHandles(TensorHandles&&) noexcept = default;
  ~TensorHandles();

  void append(const Tensor& tensor);
  std::span<plait_tensor* const> handles() const { return handles_; }

 private:
  explicit TensorHandles(std::size_t capacity) { handles_.reserve(capacity); }

  std::vector<plait_tensor*> handles_;
};

/// What a kind of handle holds.
template <class Opaque>
struct Kind;
#define PLAIT_HANDLE_KIND(Opaque, Held)          \
  template <>                                    \
  struct Kind<Opaque> {                          \
    using Value = Held;                          \
    static constexpr const char* name = #Opaque; \
  }
PLAIT_HANDLE_KIND(plait_array, Array);
PLAIT_HANDLE_KIND(plait_graph, Graph);
PLAIT_HANDLE_KIND(plait_tensor, Tensor);
PLAIT_HANDLE_KIND(plait_tensors, TensorHandles);
PLAIT_HANDLE_KIND(plait_optimizer, std::unique_ptr<optim::Optimizer>);
PLAIT_HANDLE_KIND(plait_executable, Executable);
PLAIT_HANDLE_KIND(plait_outputs, Outputs);
PLAIT_HANDLE_KIND(plait_binding, Binding);
PLAIT_HANDLE_KIND(plait_event, Event);
PLAIT_HANDLE_KIND(plait_queue, Queue);
PLAIT_HANDLE_KIND(plait_command_buffer, CommandBuffer);
PLAIT_HANDLE_KIND(plait_run, Run);
#undef PLAIT_HANDLE_KIND

template <class Opaque>
using Held = typename Kind<Opaque>::Value;

template <class Opaque>
Opaque* new_handle(Held<Opaque> value) {
  Handle* handle = new Holder<Held<Opaque>>(std::move(value));
  return reinterpret_cast<Opaque*>(handle);
}

/// Null for a null handle, or one of another kind.
template <class Opaque>
Held<Opaque>* find_held(Opaque* handle) {
  auto* holder = dynamic_cast<Holder<Held<Opaque>>*>(reinterpret_cast<Handle*>(handle));
  return holder != nullptr ? &holder->value : nullptr;
}

template <class Opaque>
Held<Opaque>& held(Opaque* handle) {
  Held<Opaque>* value = find_held(handle);
  if (value == nullptr)
    refuse("expected a {}, got {}", Kind<Opaque>::name, handle ? "a handle of another kind" : "NULL");
  return *value;
}

template <class Pointer>
Pointer required(Pointer pointer, const char* role) {
  if (pointer == nullptr) refuse("{} is NULL", role);
  return pointer;
}

template <class Item>
std::span<Item> list_of(Item* items, std::size_t count, const char* role) {
  if (items == nullptr && count != 0) refuse("{} is NULL, with a count of {}", role, count);
  // NOLINTNEXTLINE(bugprone-sizeof-expression): the items may be handles.
  if (count > PTRDIFF_MAX / sizeof(Item)) refuse("{} cannot have a count of {}", role, count);
  return {items, count};
}

/// The whole of a function that gives what `work` returns.
template <class Result, class Work>
plait_status give(const char* function, Result* result, const Work& work) {
  return guarded(function, [&] {
    required(result, "the place for the result");
    *result = work();
  });
}

/// The same for a new handle.
template <class Opaque, class Work>
plait_status create(const char* function, Opaque** handle, const Work& work) {
  const plait_status status = give(function, handle, [&] { return new_handle<Opaque>(work()); });
  if (status != PLAIT_OK && handle != nullptr) *handle = nullptr;
  return status;
}

/// The same where the caller need not take it.
template <class Opaque, class Work>
plait_status create_if_wanted(const char* function, Opaque** handle, const Work& work) {
  return handle != nullptr ? create(function, handle, work) : guarded(function, work);
}

/// Attributes new nodes to the line that `plait_set_site` gave.
class CallerSite {
 public:
  CallerSite();

 private:
  std::string file_;
  SiteScope scope_;
};

/// `create` for a function that adds nodes.
template <class Opaque, class Work>
plait_status build(const char* function, Opaque** handle, const Work& work) {
  return create(function, handle, [&] {
    const CallerSite site;
    return work();
  });
}

DType dtype_from(std::int64_t code);
plait_dtype code_of(DType dtype);
Shape shape_from(const std::int64_t* lengths, std::size_t rank, const char* role = "the shape");
Dims dims_from(const plait_dim* dims, std::size_t rank);
std::vector<Tensor> tensors_from(plait_tensor* const* handles, std::size_t count);

}  // namespace plait::detail::c_api
