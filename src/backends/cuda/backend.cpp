#include "backends/cuda/backend.hpp"

namespace plait::detail::cuda {

std::unique_ptr<Backend> make_backend(DeviceDriver& device, const BackendOptions& /*options*/) {
  fail("{} cannot run programs yet", device.name());
}

}  // namespace plait::detail::cuda
