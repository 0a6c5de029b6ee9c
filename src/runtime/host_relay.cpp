#include "runtime/host_relay.hpp"

#include <map>
#include <mutex>

#include "core/process/made_once.hpp"
#include "ranks/world.hpp"

namespace plait::detail {
namespace {

class HostRelay final : public Transport {
 public:
  explicit HostRelay(DeviceDriver& device) : device_(device) {}

  void start(const Collective& collective) override {
    const auto bytes = [&](CollectiveKind whole) {
      return collective.bytes() * (collective.kind == whole ? hosts_.size : 1);
    };
    sent_.resize(bytes(CollectiveKind::sum_scatter));
    received_.resize(bytes(CollectiveKind::gather));
    device_.copy_bytes(sent_.data(), collective.source, sent_.size());
    Collective between_hosts = collective;
    between_hosts.source = sent_.data();
    between_hosts.destination = received_.data();
    destination_ = collective.destination;
    hosts_.start(between_hosts);
  }
  bool is_done() override {
    if (!hosts_.is_done()) return false;
    device_.copy_bytes(destination_, received_.data(), received_.size());
    return true;
  }
  void abandon() override { hosts_.abandon(); }

 private:
  DeviceDriver& device_;
  Communicator& hosts_ = World::get().hosts();
  std::vector<std::byte> sent_, received_;
  std::byte* destination_ = nullptr;
};

/// They last, since MPI may still write to one that was abandoned.
struct Relays {
  std::mutex mutex;
  std::map<DeviceDriver*, HostRelay> by_device;
};

}  // namespace

Transport& host_relay(DeviceDriver& device) {
  Relays& relays = made_once([] { return Relays(); });
  const std::scoped_lock lock(relays.mutex);
  return relays.by_device.try_emplace(&device, device).first->second;
}

}  // namespace plait::detail
