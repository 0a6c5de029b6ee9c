#pragma once

#include <unordered_map>

#include "core/lengths/length.hpp"
#include "core/lengths/polynomial.hpp"

namespace plait::detail {

class Symbols;

/// The expression of an open length. Each is made once, so equal ones have one address.
struct Term {
  Symbols* owner;
  const Polynomial* polynomial;
  int number;
  /// What `Length::simplified` gave after that many replacements.
  mutable Length simplified = {};
  mutable int replacements = -1;
};

/// The open lengths of one plan, and its guards. One thread makes the plan, and then any may evaluate it.
class Symbols {
 public:
  Symbols() = default;
  Symbols(const Symbols&) = delete;
  Symbols& operator=(const Symbols&) = delete;

  /// The next of the numbers that a run gives. One below 2 is fixed, since it changes what broadcasts.
  Length add(int64_t value) { return add({}, value); }

  /// The lengths of the plan in one run.
  class Values {
   public:
    /// Those of the run that the plan was made for.
    Values() = default;
    /// `numbers` are in the order of `add`.
    Values(const Symbols& symbols, std::span<const int64_t> numbers);

    /// Whether the guards hold, and no length so far has been too large.
    bool fit() const { return fit_; }
    int64_t operator()(const Length& length) const {
      if (length.term_ == nullptr || known_.empty()) return length.value_;
      std::optional<int64_t>& known = known_[length.term_->number];
      return known ? *known : known.emplace(evaluate(*length.term_->polynomial));
    }
    Ints operator()(const Lengths& lengths) const;

   private:
    void find_unknowns(const Symbols& symbols, std::span<const int64_t> numbers);
    int64_t evaluate(const Polynomial& polynomial) const;

    Ints unknowns_;
    /// By term. A plan names a few of them thousands of times.
    mutable std::vector<std::optional<int64_t>> known_;
    mutable bool fit_ = true;
  };

 private:
  friend class Length;
  friend int64_t choose(const Lengths&, const std::function<int64_t(const Ints&)>&);
  friend Lengths derive(std::string, const Lengths&, const std::function<Ints(const Ints&)>&);
  using Operator = Length::Operator;

  struct Derivation {
    Lengths operands;
    std::function<Ints(const Ints&)> compute;
  };
  /// One of the run's numbers, a quotient that is no polynomial of them, or a result of a derivation.
  struct Unknown {
    Length dividend = {}, divisor = {};
    bool is_quotient = false;
    int derivation = -1, result = 0;
    /// What it is known to equal.
    std::optional<Polynomial> replacement = {};
  };
  struct Question {
    Operator op;
    Length a, b;

    bool operator==(const Question& other) const;
  };
  struct QuestionHash {
    std::size_t operator()(const Question& question) const;
  };
  struct Comparison {
    Question question;
    bool holds;
  };
  struct Choice {
    Lengths lengths;
    std::function<int64_t(const Ints&)> decide;
    int64_t outcome;
  };

  static Symbols* owner_of(const Length& length);
  static Polynomial polynomial_of(const Length& length);
  const Term* term_of(const Polynomial& polynomial);
  std::optional<Length> length_of(const Polynomial& polynomial);
  Length add(Unknown unknown, int64_t value);
  Lengths add_derived(Derivation derivation);
  Length add_unknown(Unknown unknown, int64_t value);
  Polynomial replaced(const Polynomial& polynomial) const;
  Length simplified(const Length& length);
  /// Both operands are simplified, and one is open.
  Length answer(const Question& question);
  Length work_out(const Question& question);
  std::optional<Length> divide(const Length& a, const Length& b);
  Length quotient(const Length& dividend, const Length& divisor);
  void make_equal(const Length& a, const Length& b);
  void pin(const Length& length);

  std::vector<Unknown> unknowns_;
  /// The value of each in this run.
  Ints samples_;
  int replacements_ = 0;
  std::map<Polynomial, Term> terms_;
  std::unordered_map<Question, Length, QuestionHash> answers_;
  std::vector<Comparison> comparisons_;
  std::vector<Choice> choices_;
  std::vector<Derivation> derivations_;
  std::map<std::string, Lengths> derived_;
};

}  // namespace plait::detail
