#include "core/lengths/symbols.hpp"

#include <algorithm>
#include <numeric>

#include "plait/error.hpp"

namespace plait::detail {

bool Symbols::Question::operator==(const Question& other) const {
  const auto parts = [](const Question& q) {
    return std::tie(q.op, q.a.value_, q.a.term_, q.b.value_, q.b.term_);
  };
  return parts(*this) == parts(other);
}

std::size_t Symbols::QuestionHash::operator()(const Question& question) const {
  const auto hash = [](const Length& x) { return std::hash<const Term*>()(x.term_) + x.value_; };
  return (hash(question.a) * 1000003 + hash(question.b)) * 8 + static_cast<std::size_t>(question.op);
}

Symbols* Symbols::owner_of(const Length& length) {
  return length.term_ == nullptr ? nullptr : length.term_->owner;
}

Polynomial Symbols::polynomial_of(const Length& length) {
  return length.term_ == nullptr ? length.value_ : *length.term_->polynomial;
}

const Term* Symbols::term_of(const Polynomial& polynomial) {
  const auto entry =
      terms_.try_emplace(polynomial, Term{this, nullptr, static_cast<int>(terms_.size())}).first;
  entry->second.polynomial = &entry->first;
  return &entry->second;
}

std::optional<Length> Symbols::length_of(const Polynomial& polynomial) {
  const std::optional<int64_t> value = polynomial.value_at(samples_);
  if (!value || polynomial.is_constant()) return value;
  return Length(*value, term_of(polynomial));
}

Length Symbols::add_unknown(Unknown unknown, int64_t value) {
  const Polynomial itself = Polynomial::unknown(static_cast<int>(unknowns_.size()));
  unknowns_.push_back(std::move(unknown));
  samples_.push_back(value);
  return {value, term_of(itself)};
}

Lengths Symbols::add_derived(Derivation derivation) {
  const Ints values = derivation.compute(derivation.operands.sample());
  const int number = static_cast<int>(derivations_.size());
  derivations_.push_back(std::move(derivation));
  Lengths results;
  for (const int64_t value : values)
    results.push_back(add({.derivation = number, .result = static_cast<int>(results.size())}, value));
  return results;
}

Length Symbols::add(Unknown unknown, int64_t value) {
  const Length length = add_unknown(std::move(unknown), value);
  if (value >= 2 && value <= largest_length && length >= 2) return length;
  comparisons_.push_back({{Operator::equal, length, value}, true});
  unknowns_.back().replacement = 0;  // Nothing refers to it.
  return value;
}

Polynomial Symbols::replaced(const Polynomial& polynomial) const {
  Polynomial sum;
  for (const auto& [product, coefficient] : polynomial.terms()) {
    Polynomial term = coefficient;
    for (const int unknown : product) {
      const std::optional<Polynomial>& replacement = unknowns_[unknown].replacement;
      term = term * (replacement ? replaced(*replacement) : Polynomial::unknown(unknown));
    }
    sum = sum + term;
  }
  return sum;
}

Length Symbols::simplified(const Length& length) {
  const Term* term = length.term_;
  if (term == nullptr) return length;
  if (term->replacements != replacements_) {
    term->simplified = length_of(replaced(*term->polynomial)).value_or(length);
    term->replacements = replacements_;
  }
  return term->simplified;
}

Length Symbols::answer(const Question& question) {
  if (const auto known = answers_.find(question); known != answers_.end()) return known->second;
  const Length result = work_out(question);
  answers_.emplace(question, result);
  return result;
}

Length Symbols::work_out(const Question& question) {
  const auto& [op, a, b] = question;
  if (op == Operator::less || op == Operator::equal) {
    if (a.term_ == b.term_) return op == Operator::equal;
    const bool holds = op == Operator::less ? a.value_ < b.value_ : a.value_ == b.value_;
    comparisons_.push_back({question, holds});
    if (holds && op == Operator::equal) make_equal(a, b);
    return holds;
  }
  const auto is_moderate = [](int64_t value) { return value >= -largest_length && value <= largest_length; };
  std::optional<Length> result;
  if (is_moderate(a.value_) && is_moderate(b.value_)) {
    const Polynomial x = polynomial_of(a), y = polynomial_of(b);
    result = op == Operator::add         ? length_of(x + y)
             : op == Operator::subtract  ? length_of(x - y)
             : op == Operator::multiply  ? length_of(x * y)
             : op == Operator::multiples ? length_of(x.whole_multiples_of(y))
                                         : divide(a, b);
  }
  return result ? *result : Length::combine(op, a.pinned(), b.pinned());
}

std::optional<Length> Symbols::divide(const Length& a, const Length& b) {
  if (b < 0) return -(a / -b);
  if (const std::optional<Length> exact = exact_quotient(a, b)) return exact;
  if (a < 0) return -(-a / b);
  if (b.term_ != nullptr) return quotient(a, b);
  // Whole multiples come out, so that quotients which differ by a polynomial share their unknown.
  const Polynomial whole = polynomial_of(a).divided_by(b.value_);
  const Polynomial rest = polynomial_of(a) - whole * b.value_;
  if (rest.is_constant()) return length_of(whole);
  const int64_t common = std::gcd(rest.content(), b.value_);
  const std::optional<Length> dividend = length_of(rest.divided_by(common));
  if (!dividend) return std::nullopt;
  return length_of(whole + polynomial_of(simplified(quotient(*dividend, b.value_ / common))));
}

Length Symbols::quotient(const Length& dividend, const Length& divisor) {
  for (int number = 0; number < std::ssize(unknowns_); ++number) {
    const Unknown& known = unknowns_[number];
    if (known.is_quotient && known.dividend == dividend && known.divisor == divisor)
      return {samples_[number], &terms_.at(Polynomial::unknown(number))};
  }
  return add_unknown({dividend, divisor, true}, dividend.value_ / divisor.value_);
}

// Solves for one unknown if it can, and prefers one that is a sum of others: a mask's length, say, is that of
// the past and of the new tokens.
void Symbols::make_equal(const Length& a, const Length& b) {
  Polynomial difference = polynomial_of(a) - polynomial_of(b);
  difference = difference.divided_by(difference.content());
  // A reshape compares products, whose common factors say nothing.
  for (const int unknown : std::vector(difference.terms().begin()->first)) {
    const Polynomial factor = Polynomial::unknown(unknown), rest = difference.whole_multiples_of(factor);
    if ((rest * factor).terms() == difference.terms() && Length(samples_[unknown], &terms_.at(factor)) > 0)
      difference = rest;
  }
  std::optional<std::pair<bool, int>> best;
  for (const auto& [product, coefficient] : difference.terms()) {
    if (product.size() != 1 || std::abs(coefficient) != 1) continue;
    int mentions = 0, alike = 0;
    for (const auto& [other, factor] : difference.terms()) {
      mentions += contains(other, product[0]) ? 1 : 0;
      alike += !other.empty() && (factor < 0) == (coefficient < 0) ? 1 : 0;
    }
    if (mentions == 1) best = std::max(best, std::optional(std::pair(alike == 1, product[0])));
  }
  if (!best) {
    pin(a);
    return pin(b);
  }
  const int unknown = best->second;
  unknowns_[unknown].replacement =
      Polynomial::unknown(unknown) - difference * difference.terms().at({unknown});
  ++replacements_;
}

void Symbols::pin(const Length& length) {
  const Polynomial polynomial = polynomial_of(simplified(length));
  for (const auto& [product, coefficient] : polynomial.terms()) {
    for (const int unknown : product)
      agree(Length(samples_[unknown], &terms_.at(Polynomial::unknown(unknown))), samples_[unknown]);
  }
}

void Symbols::Values::find_unknowns(const Symbols& symbols, std::span<const int64_t> numbers) {
  unknowns_.reserve(symbols.unknowns_.size());
  auto number = numbers.begin();
  Ints derived;
  for (const Unknown& unknown : symbols.unknowns_) {
    if (unknown.is_quotient) {
      const int64_t divisor = (*this)(unknown.divisor);
      fit_ &= divisor > 0;
      if (fit_) unknowns_.push_back((*this)(unknown.dividend) / divisor);
    } else if (unknown.derivation < 0) {
      fit_ &= number != numbers.end();
      if (fit_) unknowns_.push_back(*number++);
    } else {
      const Derivation& derivation = symbols.derivations_[unknown.derivation];
      if (unknown.result == 0) derived = derivation.compute((*this)(derivation.operands));
      unknowns_.push_back(derived.at(unknown.result));
    }
    if (!fit_) return;
  }
  fit_ = number == numbers.end();
}

Symbols::Values::Values(const Symbols& symbols, std::span<const int64_t> numbers)
    : known_(symbols.terms_.size()) {
  const auto passes = [&](const Comparison& guard) {
    const int64_t a = (*this)(guard.question.a), b = (*this)(guard.question.b);
    return guard.holds == (guard.question.op == Operator::less ? a < b : a == b);
  };
  const auto repeats = [&](const Choice& choice) {
    const Ints lengths = (*this)(choice.lengths);
    return fit_ && choice.decide(lengths) == choice.outcome;
  };
  try {
    find_unknowns(symbols, numbers);
    const bool holds = fit_ && std::ranges::all_of(symbols.comparisons_, passes) &&
                       std::ranges::all_of(symbols.choices_, repeats);
    fit_ &= holds;
  } catch (const Error& error) {
    // Compiling for these numbers will meet it again, and can name the user's line.
    if (error.kind() != ErrorKind::failed) throw;
    fit_ = false;
  }
}

int64_t Symbols::Values::evaluate(const Polynomial& polynomial) const {
  // A number that a run gives may be of any size, if the plan is pinned to it.
  const auto& [product, coefficient] = *polynomial.terms().begin();
  if (polynomial.terms().size() == 1 && product.size() == 1 && coefficient == 1) return unknowns_[product[0]];
  const std::optional<int64_t> value = polynomial.value_at(unknowns_);
  fit_ &= value.has_value();
  return value.value_or(1);
}

Ints Symbols::Values::operator()(const Lengths& lengths) const {
  Ints numbers(lengths.size());
  for (std::size_t i = 0; i < lengths.size(); ++i) numbers[i] = (*this)(lengths[i]);
  return numbers;
}

}  // namespace plait::detail
