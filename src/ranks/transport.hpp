#pragma once

#include <cstddef>
#include <cstdint>

#include "plait/dtype.hpp"

namespace plait::detail {

/// What the ranks do together. Those that add take `f32`, `f64` and integers of 32 or 64 bits.
enum class CollectiveKind : std::uint8_t {
  sum,          ///< Every rank gets the sum.
  sum_at_root,  ///< The root gets the sum, and the others zeros.
  sum_scatter,  ///< Each rank gets its part of the sum.
  gather,       ///< Every rank gets all the sources, one after another.
  broadcast,    ///< Every rank gets the root's source.
};

struct Collective {
  CollectiveKind kind = CollectiveKind::sum;
  DType dtype = f32;
  /// Of the source or the destination, whichever has fewer elements.
  std::int64_t count = 0;
  int root = 0;
  const std::byte* source = nullptr;
  std::byte* destination = nullptr;

  std::size_t bytes() const { return count * size_of(dtype); }
};

/// Moves data between the ranks' devices, one collective at a time.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void start(const Collective& collective) = 0;
  /// Also moves the work along.
  virtual bool is_done() = 0;
  /// Gives up on a collective that will never be done.
  virtual void abandon() {}
};

}  // namespace plait::detail
