#pragma once

#include <memory>
#include <optional>
#include <span>

#include "compiler/program/program.hpp"
#include "core/memory/device_driver.hpp"
#include "ir/operation.hpp"

namespace plait::detail {

struct BackendOptions {
  /// At least 1.
  int threads = 1;
  bool deterministic = true;
  bool allow_tf32 = false;
};

/// What the compiler asks of a back end.
class Target {
 public:
  virtual ~Target() = default;

  /// False makes every primitive a `CallStep` of its own, with no rewrites.
  virtual bool optimizes() const { return true; }
  /// Whether to keep a composite as a `CallStep`, or a "contract" as a `ContractionStep`, instead of
  /// decomposing it.
  virtual bool claims(const Call& call) const = 0;
  /// A replacement that suits this back end better, built with `apply`. It is lowered in turn, so it must not
  /// match again. `is_weight` tells whether a tensor is the same on every run, so that work on it is prepared
  /// once.
  virtual std::optional<Tensors> rewrite(const Call& /*call*/,
                                         const std::function<bool(const Tensor&)>& /*is_weight*/) const {
    return std::nullopt;
  }
  /// Whether elementwise work may join the epilogue of a claimed contraction of that type.
  virtual bool fuses_epilogue(DType /*dtype*/) const { return true; }
  /// Whether a product is so brief that it should take the small steps around it into its own launch.
  virtual bool joins_neighbours(const BasicContractionStep<Length>& /*product*/) const { return false; }
  /// Whether launches cost so much that quantised products, and a gate and what it gates, are merged too.
  virtual bool merges_all_projections() const { return false; }
  /// Whether a 16-bit vector, such as a norm's scale, is better widened where it is read than ahead of the
  /// runs.
  virtual bool widens_as_it_reads() const { return false; }
  /// Whether products of bytes beat those of floats, so that layers between quantisations should stay
  /// integers.
  virtual bool multiplies_integers() const { return false; }
  /// Whether elementwise work costs less at the end of a product than at the start of a reduction.
  virtual bool has_cheap_epilogues() const { return false; }
  /// Whether training should spend a second product so as not to store the logits of a large vocabulary.
  virtual bool splits_wide_losses() const { return false; }
  /// How many parts a reduction of `extent` elements for each of `rows` should be cut into, to fill the
  /// device. It must depend on the arguments alone, since it decides the rounding.
  virtual int64_t reduction_parts(int64_t /*rows*/, int64_t /*extent*/,
                                  bool /*columns_are_contiguous*/) const {
    return 1;
  }
  /// The same for the depth of a contraction with `results` elements.
  virtual int64_t contraction_parts(int64_t /*results*/, int64_t /*depth*/) const { return 1; }
  /// A rough guess at how long a step runs, from a back end that can abandon one halfway. Otherwise 0.
  virtual double seconds(const Step& /*step*/) const { return 0; }
  /// Works out a step that is like no earlier one. Its `scratch` is the buffer that it will get if it asks
  /// for any, and the arena has yet to be placed.
  virtual std::unique_ptr<const Draft> draft(const Program& /*program*/, const Step& /*step*/) const {
    return nullptr;
  }
  /// Whether a draft still holds when only the rest of its program has changed.
  virtual bool drafts_from_step_alone() const { return false; }
  /// Whether it runs steps side by side, and so needs their `after`.
  virtual bool overlaps_steps() const { return false; }
  /// Arena buffers smaller than this are never reused, so that they do not order independent steps.
  virtual std::size_t smallest_reused_bytes() const { return 0; }
};

/// How many steps a run may be abandoned in front of: up to the first that writes a variable, or more than
/// there are if none does.
std::size_t cancellable_steps(const Program& program);

/// What changes while a program runs. Each binding has one, used by one thread at a time.
class Runner {
 public:
  virtual ~Runner() = default;

  /// Runs every step and waits. `addresses` has an entry for each of `Program::buffers`, and may differ from
  /// the last call's. Throws `Check::error` for an index out of range and stays usable. Allocates nothing
  /// when it succeeds with addresses that it has run with before.
  ///
  /// Where it drives steps one by one, it calls `check_cancelled` before the first `cancellable_steps`.
  virtual void run(std::span<std::byte* const> addresses) = 0;
  /// The same for shapes that may not come again, so that it should set up nothing that lasts.
  virtual void run_in_passing(std::span<std::byte* const> addresses) { run(addresses); }
};

/// A program with its kernels ready. Immutable, shared between threads, and kept alive for longer than its
/// runners.
class LoadedProgram {
 public:
  virtual ~LoadedProgram() = default;
  virtual std::unique_ptr<Runner> make_runner() const = 0;
};

/// One executable's use of one device. Any thread may call it.
class Backend : public Target {
 public:
  /// Bytes that each buffer's address must be a multiple of, besides its element size.
  virtual std::size_t alignment() const { return 1; }
  /// `program` outlives the result, and so does the back end.
  virtual std::unique_ptr<LoadedProgram> load(const Program& program) const = 0;
};

}  // namespace plait::detail
