#pragma once

#include "compiler/compiler.hpp"
#include "compiler/program/instance.hpp"
#include "plait/executable.hpp"
#include "runtime/plans/plan.hpp"

namespace plait::detail {

/// What the compiler has made for an executable. Each entry serves every run that passes its guards.
class OpenPlans {
 public:
  /// The arguments must outlive it.
  OpenPlans(const Source& source, const CompileOptions& options, WeightStore& weights)
      : source_(source), options_(options), weights_(weights) {}

  /// The plan for one run. It compiles only if no entry serves that run.
  std::shared_ptr<const Plan> instance_for(const Specialization& specialization);
  std::size_t size() const;
  void keep_only_latest();

 private:
  /// What no guard covers.
  struct Kind {
    std::vector<const Variable*> bound_variables;
    Ints fed_back;
    /// How many numbers each earlier stage gave.
    Ints stages = {};

    bool operator==(const Kind&) const = default;
  };
  /// The instance that was given up last, for the next new shape to fill.
  class Spare {
   public:
    std::unique_ptr<Instance> exchange(std::unique_ptr<Instance> instance) {
      const BriefLock lock(this);
      return std::exchange(instance_, std::move(instance));
    }

   private:
    std::unique_ptr<Instance> instance_;
  };
  struct Entry {
    Kind kind;
    std::unique_ptr<const Compiled> compiled;
    std::shared_ptr<const Plan::Common> common;
    std::shared_ptr<Spare> spare;
  };
  using Entries = std::vector<std::shared_ptr<const Entry>>;

  std::shared_ptr<const Program> program_of(const Compiled& compiled, const Symbols::Values& values,
                                            const std::shared_ptr<Spare>& spare) const;
  std::shared_ptr<const Plan> load(const std::shared_ptr<const Entry>& entry,
                                   std::shared_ptr<const Program> program);
  Entries entries() const;

  const Source& source_;
  const CompileOptions& options_;
  WeightStore& weights_;
  /// The one used last comes first. Under a `BriefLock`.
  Entries entries_;
};

}  // namespace plait::detail
