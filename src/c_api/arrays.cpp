#include "c_api/options.hpp"

using namespace plait;
using namespace plait::detail::c_api;

namespace {

/// The caller's dense host memory as an array, for the length of a call.
Array borrowed(const ArrayDescriptor& descriptor, const void* data, std::size_t size) {
  if (size != descriptor.byte_size())
    refuse("{} takes {} bytes, got {}", descriptor, descriptor.byte_size(), size);
  if (size != 0) required(data, "the data");
  return Array::wrap(const_cast<void*>(data), descriptor);
}

/// Calls back when the last array that uses wrapped memory goes.
struct Release {
  ~Release() {
    if (callback != nullptr) callback(context);
  }
  plait_callback callback = nullptr;
  void* context = nullptr;
};

void lend(const std::vector<int64_t>& list, const int64_t** items, size_t* count) {
  required(count, "the place for the rank");
  *required(items, "the place for the result") = list.data();
  *count = list.size();
}

}  // namespace

plait_status plait_array_create(plait_dtype dtype, const int64_t* shape, size_t rank, const void* data,
                                size_t size, const plait_option* options, size_t option_count,
                                plait_array** array) {
  return create(__func__, array, [&] {
    Device device;
    Options(options, option_count).read("device", device).finish();
    const ArrayDescriptor descriptor{dtype_from(dtype), shape_from(shape, rank)};
    if (data == nullptr && size == 0) return Array::zeros(descriptor, device);
    const Array source = borrowed(descriptor, data, size);
    return device == source.device() ? source.copy() : source.to(device);
  });
}

plait_status plait_array_wrap(plait_dtype dtype, const int64_t* shape, size_t rank, void* data,
                              plait_callback release, void* context, const plait_option* options,
                              size_t option_count, plait_array** array) {
  std::shared_ptr<Release> owner;
  const plait_status status = create(__func__, array, [&] {
    owner = std::make_shared<Release>();
    WrapOptions wrapping{.owner = owner};
    Options(options, option_count)
        .read("strides", wrapping.strides)
        .read("device", wrapping.device)
        .read("read_only", wrapping.read_only)
        .finish();
    const ArrayDescriptor descriptor{dtype_from(dtype), shape_from(shape, rank)};
    if (descriptor.size() != 0) required(data, "the data");
    const std::size_t alignment = size_of(descriptor.dtype == complex64 ? f32 : descriptor.dtype);
    if (reinterpret_cast<std::uintptr_t>(data) % alignment != 0)
      refuse("the address of {} must be a multiple of {}", descriptor, alignment);
    return Array::wrap(data, descriptor, std::move(wrapping));
  });
  // Only now, so that a failure leaves the memory with the caller.
  if (status == PLAIT_OK) std::tie(owner->callback, owner->context) = std::pair(release, context);
  return status;
}

plait_status plait_array_dtype(plait_array* array, plait_dtype* dtype) {
  return give(__func__, dtype, [&] { return code_of(held(array).dtype()); });
}

plait_status plait_array_shape(plait_array* array, const int64_t** shape, size_t* rank) {
  return guarded(__func__, [&] { lend(held(array).shape(), shape, rank); });
}

plait_status plait_array_strides(plait_array* array, const int64_t** strides, size_t* rank) {
  return guarded(__func__, [&] { lend(held(array).strides(), strides, rank); });
}

plait_status plait_array_device(plait_array* array, const char** device) {
  // The name belongs to the device's driver, which is never destroyed.
  return give(__func__, device, [&] { return held(array).device().name().c_str(); });
}

plait_status plait_array_data(plait_array* array, void** data) {
  return give(__func__, data, [&] { return held(array).data(); });
}

plait_status plait_array_byte_size(plait_array* array, size_t* size) {
  return give(__func__, size, [&] { return held(array).descriptor().byte_size(); });
}

plait_status plait_array_read(plait_array* array, void* data, size_t size) {
  return guarded(__func__, [&] {
    const Array& source = held(array);
    reshape_into(source, source.shape(), borrowed(source.descriptor(), data, size));
  });
}

plait_status plait_array_write(plait_array* array, const void* data, size_t size) {
  return guarded(__func__, [&] {
    const Array& destination = held(array);
    reshape_into(borrowed(destination.descriptor(), data, size), destination.shape(), destination);
  });
}

plait_status plait_array_copy(plait_array* array, const plait_option* options, size_t option_count,
                              plait_array** copy) {
  return create(__func__, copy, [&] {
    const Array& source = held(array);
    Device device = source.device();
    DType dtype = source.dtype();
    Options(options, option_count).read("device", device).read("dtype", dtype).finish();
    const bool changes = device != source.device() || dtype != source.dtype();
    return changes ? source.to(dtype).to(device).contiguous() : source.copy();
  });
}

plait_status plait_array_reshape(plait_array* array, const int64_t* shape, size_t rank,
                                 plait_array** result) {
  return create(__func__, result, [&] { return held(array).reshape(shape_from(shape, rank)); });
}

plait_status plait_array_view(plait_array* array, const int64_t* shape, const int64_t* strides, size_t rank,
                              int64_t offset, plait_array** view) {
  return create(__func__, view, [&] {
    const Array& base = held(array);
    if (offset > INT64_MAX - base.offset()) refuse("an offset of {} is outside any array", offset);
    return base.view(shape_from(shape, rank), shape_from(strides, rank, "the list of strides"),
                     base.offset() + offset);
  });
}
