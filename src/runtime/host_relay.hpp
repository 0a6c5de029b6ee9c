#pragma once

#include "core/memory/device_driver.hpp"
#include "ranks/transport.hpp"

namespace plait::detail {

/// For a device that has no transport of its own: the hosts move copies of its data.
Transport& host_relay(DeviceDriver& device);

}  // namespace plait::detail
