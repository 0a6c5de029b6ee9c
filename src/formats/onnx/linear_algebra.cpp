// Matrix products, and Einsum as a chain of them.
#include "formats/onnx/operators.hpp"

namespace plait::detail::onnx {
namespace {

Tensor scaled(const Tensor& x, double factor) { return factor == 1 ? x : x * factor; }

Tensor translate_gemm(const Op& op) {
  if (op[1].rank() != 2) fail("the second input must be a matrix, got {}", op[1]);
  const auto matrix = [&](int input, std::string_view transposed) {
    return op.flag(transposed) && op[input].rank() > 1 ? op[input].transpose() : op[input];
  };
  const Tensor a = matrix(0, "transA");
  const Tensor product = scaled(op.multiply(a, matrix(1, "transB")), op.real("alpha", 1));
  const double beta = op.real("beta", 1);
  return op.optional(2).is_defined() && beta != 0 ? product + scaled(op[2], beta) : product;
}

/// A tensor with a label for each axis. The axes under an ellipsis get the labels 1, 2 ... from the right.
struct Term {
  Tensor tensor;
  std::string labels;

  bool has(char label) const { return labels.find(label) != std::string::npos; }
  int64_t axis(char label) const { return static_cast<int64_t>(labels.find(label)); }

  /// With its axes in the order of `wanted`, and length 1 for those that it lacks.
  Tensor arranged(const std::string& wanted) const {
    Ints order;
    for (const char label : wanted) {
      if (has(label)) order.push_back(axis(label));
    }
    Tensor result = tensor.permute(order);
    for (int64_t position = 0; position < std::ssize(wanted); ++position) {
      if (!has(wanted[position])) result = result.expand_dims(position);
    }
    return result;
  }

  void sum_all_but(const std::string& needed) {
    for (int64_t position = std::ssize(labels) - 1; position >= 0; --position) {
      if (needed.find(labels[position]) != std::string::npos) continue;
      tensor = tensor.sum(position);
      labels.erase(position, 1);
    }
  }
};

std::string with_ellipsis_spelled(std::string labels, int64_t count) {
  std::string spelled;
  for (int64_t label = count; label > 0; --label) spelled += static_cast<char>(label);
  if (const std::size_t dots = labels.find("..."); dots != std::string::npos)
    labels.replace(dots, 3, spelled);
  if (contains(labels, '.')) fail("the equation has a stray dot");
  return labels;
}

/// Takes the diagonal where a label is repeated.
Term term_of(const Op& op, const Tensor& tensor, const std::string& text) {
  Term term{tensor, with_ellipsis_spelled(text, tensor.rank() + 3 - std::ssize(text))};
  if (std::ssize(term.labels) != tensor.rank()) fail("the labels {} do not fit {}", quote(text), tensor);
  for (int64_t axis = tensor.rank() - 1; axis > 0; --axis) {
    const int64_t first = term.axis(term.labels[axis]);
    if (first == axis) continue;
    const Tensor is_diagonal = op.positions(term.tensor, first) == op.positions(term.tensor, axis);
    term.tensor = where(is_diagonal, term.tensor, 0).sum(axis);
    term.labels.erase(axis, 1);
  }
  return term;
}

/// Sums the product over the labels that are not `needed`, as a batch of matrix products.
Term contracted(const Op& op, Term a, Term b, const std::string& needed) {
  a.sum_all_but(needed + b.labels);
  b.sum_all_but(needed + a.labels);
  std::string batch, rows, depth, columns;
  for (const char label : a.labels) (!b.has(label) ? rows : contains(needed, label) ? batch : depth) += label;
  for (const char label : b.labels) {
    if (!a.has(label)) columns += label;
  }
  const std::string labels = batch + rows + columns;
  if (depth.empty()) return {a.arranged(labels) * b.arranged(labels), labels};

  // The label "+" is on no tensor, and gives each group an axis even if it is empty.
  const int64_t first = std::ssize(batch);
  const auto matrices = [&](const Tensor& x, const std::string& outer) {
    return x.flatten(first + 1 + std::ssize(outer)).flatten(first, first + std::ssize(outer));
  };
  const Tensor left = a.arranged(batch + '+' + rows + '+' + depth);
  const Tensor right = b.arranged(batch + '+' + depth + '+' + columns);
  const Tensor product = op.multiply(matrices(left, rows), matrices(right, depth));
  return {op.reshape(product, {op.lengths(product, 0, first),
                               op.lengths(left, first + 1, first + 1 + std::ssize(rows)),
                               op.lengths(right, first + 2 + std::ssize(depth))}),
          labels};
}

Tensor translate_einsum(const Op& op) {
  std::string equation(op.text("equation"));
  std::erase(equation, ' ');
  const std::size_t arrow = equation.find("->");
  const std::string inputs = equation.substr(0, arrow) + ',';
  const std::string output = arrow != std::string::npos ? equation.substr(arrow + 2) : "";
  const auto is_legal = [](unsigned char letter) {
    return std::isalpha(letter) || letter == '.' || letter == ',';
  };
  if (!std::ranges::all_of(inputs + output, is_legal) || std::ranges::count(inputs, ',') != op.size())
    fail("{} is not an equation for {} inputs", quote(equation), op.size());

  std::vector<Term> terms;
  int64_t ellipsis_rank = 0;
  for (std::size_t start = 0; start < inputs.size(); start = inputs.find(',', start) + 1) {
    const std::string text = inputs.substr(start, inputs.find(',', start) - start);
    terms.push_back(term_of(op, op[static_cast<int>(terms.size())], text));
    while (terms.back().has(static_cast<char>(ellipsis_rank + 1))) ++ellipsis_rank;
  }
  std::string implied = "...";
  for (char label = 'A'; label <= 'z'; ++label) {
    if (std::ranges::count(inputs, label) == 1) implied += label;
  }
  const std::string wanted =
      with_ellipsis_spelled(arrow != std::string::npos ? output : implied, ellipsis_rank);

  Term result = terms[0];
  for (std::size_t next = 1; next < terms.size(); ++next) {
    std::string needed = wanted;
    for (std::size_t later = next + 1; later < terms.size(); ++later) needed += terms[later].labels;
    result = contracted(op, result, terms[next], needed);
  }
  result.sum_all_but(wanted);
  if (result.labels.size() != wanted.size()) fail("the output of {} has a wrong label", quote(equation));
  return result.arranged(wanted);
}

}  // namespace

Operators linear_algebra_operators() {
  return {
      {"Einsum", translate_einsum},
      {.name = "Gemm", .translate = translate_gemm, .is_layer = true},
      {.name = "MatMul",
       .translate = [](const Op& op) { return op.multiply(op[0], op[1]); },
       .is_layer = true},
  };
}

}  // namespace plait::detail::onnx
