#pragma once

#include "compiler/program/backend.hpp"
#include "compiler/program/open_program.hpp"
#include "core/lengths/symbols.hpp"

namespace plait::detail {

/// A place in an instance that depends on the run's lengths.
struct Blank {
  /// Either this and `length`, or the two attributes.
  int64_t* number = nullptr;
  Length length = {};
  Attributes* attributes = nullptr;
  const Attributes* open_attributes = nullptr;
  /// -1 outside the steps.
  int step = -1;
};

/// A program with one run's lengths put in, and its memory planned. Giving it another run's lengths costs
/// less than making a new one, since it keeps all that they leave unchanged.
class Instance {
 public:
  /// False if the lengths do not fit. It is then of no more use, as after an error. Each call must give the
  /// same `open` and `target`.
  bool fill(const OpenProgram& open, const Symbols::Values& values, const Target& target);

  Program program;

 private:
  void outline(const OpenProgram& open, bool appends_in_place);

  std::vector<Blank> blanks_;
  std::vector<std::pair<const OpenCall*, CallStep*>> calls_with_bodies_;
};

/// For one use. Nothing if the lengths do not fit.
std::optional<Program> instantiate(const OpenProgram& open, const Symbols::Values& values,
                                   const Target& target);
/// With the lengths of the run that the plan is being made for.
Step instantiate(const OpenStep& open);

/// Has the steps drafted that are not yet, adds scratch buffers, places the arena's buffers and sets each
/// step's `after`.
void plan_memory(Program& program, const Target& target);

}  // namespace plait::detail
