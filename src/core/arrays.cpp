#include "core/arrays.hpp"

#include "core/text.hpp"

namespace plait {

using namespace detail;

std::int64_t ArrayDescriptor::size() const { return element_count(shape); }
std::size_t ArrayDescriptor::byte_size() const { return size() * size_of(dtype); }
void ArrayDescriptor::reshape(const Shape& new_shape) { shape = infer_reshape(shape, new_shape); }

std::string to_string(const ArrayDescriptor& descriptor) {
  return to_string(descriptor.dtype) + to_string(descriptor.shape);
}

Array::Array(ArrayDescriptor descriptor, Strides strides, std::int64_t offset,
             std::shared_ptr<Storage> storage)
    : descriptor_(std::move(descriptor)),
      strides_(std::move(strides)),
      offset_(offset),
      storage_(std::move(storage)) {}

Array::Array() : Array(empty({f32, {0}})) {}

Array Array::empty(ArrayDescriptor descriptor, const Device& device) try {
  check_rank(descriptor.shape.size());
  auto storage = std::make_shared<Storage>();
  storage->driver = &Access::driver(device);
  storage->bytes = descriptor.byte_size();
  storage->data = storage->driver->allocate(storage->bytes);
  storage->is_allocated = true;
  Strides strides = Window::dense(descriptor.shape).strides;
  return {std::move(descriptor), std::move(strides), 0, std::move(storage)};
} catch (const std::bad_alloc& error) {
  throw as_error(error);
}

Array Array::zeros(ArrayDescriptor descriptor, const Device& device) {
  Array array = empty(std::move(descriptor), device);
  driver_of(array).clear(bytes_of(array), array.resource_size());
  return array;
}

Array Array::wrap(void* data, ArrayDescriptor descriptor, WrapOptions options) {
  check_rank(descriptor.shape.size());
  const bool is_empty = descriptor.size() == 0;
  Window window = options.strides.empty() ? Window::dense(descriptor.shape)
                                          : Window{descriptor.shape, std::move(options.strides)};
  if (window.strides.size() != window.shape.size()) {
    fail("wrap: shape {} needs {} strides, got {}", window.shape, window.shape.size(), window.strides);
  }
  if (data == nullptr && !is_empty) fail("wrap: the address of {} is null", descriptor);
  const auto [low, high] = is_empty ? std::pair<int64_t, int64_t>(0, -1) : window.bounds();
  const auto element_size = static_cast<int64_t>(size_of(descriptor.dtype));
  auto storage = std::make_shared<Storage>();
  storage->data = static_cast<std::byte*>(data) + low * element_size;
  storage->bytes = (high - low + 1) * element_size;
  storage->driver = &Access::driver(options.device);
  storage->read_only = options.read_only;
  storage->owner = std::move(options.owner);
  return {std::move(descriptor), std::move(window.strides), -low, std::move(storage)};
}

std::size_t Array::resource_size() const { return storage_->bytes; }
Device Array::device() const { return Access::device(*storage_->driver); }
bool Array::is_contiguous() const { return is_row_major(shape(), strides_); }
bool Array::is_read_only() const { return storage_->read_only; }
void* Array::data() const { return storage_->data + offset_ * static_cast<int64_t>(size_of(dtype())); }

void* Array::host_elements(DType wanted, bool for_writing) const {
  if (wanted != dtype()) fail("values: the array is {}, not {}", descriptor_, wanted);
  if (!device().is_host())
    fail("values: the array is on {}; use to_vector, or move it to the host", device().name());
  if (!is_contiguous()) fail("values: the array is not contiguous; use to_vector or contiguous");
  if (for_writing && is_read_only()) fail("values: the array is read-only; ask for const elements");
  return data();
}

Array Array::view(Shape shape, Strides strides, std::int64_t offset) const {
  check_rank(shape.size());
  Window window{std::move(shape), std::move(strides), offset};
  window.check_within(static_cast<int64_t>(resource_size() / size_of(dtype())));
  const int64_t first = window.size() == 0 ? 0 : offset;
  return {{dtype(), std::move(window.shape)}, std::move(window.strides), first, storage_};
}

Array Array::slice(std::int64_t axis, const Slice& range) const {
  const int chosen = normalize_axis(axis, rank());
  const Window window = window_of(*this).sliced(chosen, resolve_slice(range, shape()[chosen]));
  return view(window.shape, window.strides, window.offset);
}

Array Array::transpose(std::int64_t a, std::int64_t b) const { return permute(swapped_axes(a, b, rank())); }

Array Array::permute(const std::vector<std::int64_t>& order) const {
  const Window window = window_of(*this).permuted(normalize_permutation(order, rank()));
  return view(window.shape, window.strides, window.offset);
}

std::optional<Array> Array::try_reshape(const Shape& new_shape) const {
  const Window target = Window::dense(infer_reshape(shape(), new_shape));
  if (is_contiguous()) return view(target.shape, target.strides, offset_);
  const std::optional<OpenWindow> window = compose(opened(target), opened(window_of(*this)));
  if (!window) return std::nullopt;
  return view(target.shape, window->strides.sample(), window->offset.sample());
}

Array Array::reshape(const Shape& new_shape) const {
  if (std::optional<Array> reshaped = try_reshape(new_shape)) return *std::move(reshaped);
  return copy().reshape(new_shape);
}

Array Array::contiguous() const { return is_contiguous() ? *this : copy(); }

Array Array::copy() const {
  Array result = empty(descriptor_, device());
  copy_elements(*this, result);
  return result;
}

Array Array::to(const Device& target) const {
  if (Access::driver(target).shares_memory_with(*storage_->driver)) return *this;
  Array result = empty(descriptor_, target);
  copy_elements(*this, result);
  return result;
}

Array Array::to(DType target) const {
  if (target == dtype()) return *this;
  const Array source = to(Device()).contiguous();
  const Array result = empty({target, shape()});
  const void* from = source.data();
  void* into = result.data();
  for (int64_t i = 0, count = size(); i < count; ++i)
    store_scalar(load_scalar(dtype(), from, i), target, into, i);
  return result.to(device());
}

void reshape_into(const Array& source, const Shape& shape, const Array& destination) {
  check_reshape_into(source, shape, destination);
  const Array reshaped = source.reshape(shape);
  copy_elements(may_overlap(reshaped, destination) ? reshaped.copy() : reshaped, destination);
}

namespace detail {

Array scalar_array(const Scalar& value, DType dtype) {
  Array array = Array::empty({dtype, {}});
  store_scalar(value, dtype, array.data());
  return array;
}

bool may_overlap(const Array& a, const Array& b) {
  if (a.size() == 0 || b.size() == 0 || !driver_of(a).shares_memory_with(driver_of(b))) return false;
  const auto extent = [](const Array& array) {
    const auto [low, high] = window_of(array).bounds();
    const auto base = reinterpret_cast<std::uintptr_t>(Access::storage(array).data);
    return std::pair(base + low * size_of(array.dtype()), base + (high + 1) * size_of(array.dtype()));
  };
  const auto [a_begin, a_end] = extent(a);
  const auto [b_begin, b_end] = extent(b);
  return a_begin < b_end && b_begin < a_end;
}

void check_writable(const Array& array, std::string_view role) {
  if (array.is_read_only()) fail("{} is read-only", role);
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (array.shape()[axis] > 1 && array.strides()[axis] == 0 && array.size() != 0) {
      fail("{} repeats its elements along axis {}, so it cannot be written", role, axis);
    }
  }
}

void check_reshape_into(const Array& source, const Shape& shape, const Array& destination) {
  const ArrayDescriptor expected{source.dtype(), infer_reshape(source.shape(), shape)};
  if (destination.descriptor() != expected) {
    fail("reshape_into: the destination must be {}, got {}", expected, destination.descriptor());
  }
  check_writable(destination, "reshape_into: the destination");
}

void copy_elements(const Array& source, const Array& destination) {
  if (source.size() == 0) return;
  DeviceDriver& from = driver_of(source);
  DeviceDriver& to = driver_of(destination);
  if (!from.is_host() && !from.reaches(to)) {
    copy_elements(source.to(Device()), destination);
  } else if (source.is_contiguous() && destination.is_contiguous()) {
    (to.is_host() ? from : to)
        .copy_bytes(bytes_of(destination), bytes_of(source), source.descriptor().byte_size());
  } else if (from.shares_memory_with(to)) {
    to.copy_strided({bytes_of(destination), bytes_of(source), size_of(source.dtype()), source.shape(),
                     destination.strides(), source.strides()});
  } else {
    copy_elements(source.is_contiguous() ? source.to(destination.device()) : source.copy(), destination);
  }
}

}  // namespace detail
}  // namespace plait
