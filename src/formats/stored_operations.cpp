#include "formats/stored_operations.hpp"

#include "ops/build.hpp"

namespace plait::detail {
namespace {

using Type = StoredAttribute::Type;
using Choice = std::pair<std::string_view, int64_t>;
using Fields = std::vector<StoredAttribute>;

template <class Enum>
constexpr Choice is(std::string_view name, Enum value) {
  return {name, static_cast<int64_t>(value)};
}

constexpr std::array layouts = {is("nchw", Layout::nchw), is("nhwc", Layout::nhwc), is("chwn", Layout::chwn)};
constexpr std::array pad_modes = {is("zero", PadMode::zero),           is("constant", PadMode::constant),
                                  is("replicate", PadMode::replicate), is("reflect", PadMode::reflect),
                                  is("symmetric", PadMode::symmetric), is("wrap", PadMode::wrap)};
constexpr std::array padding_styles = {
    is("explicit_padding", PaddingStyle::explicit_padding), is("valid", PaddingStyle::valid),
    is("same_upper", PaddingStyle::same_upper), is("same_lower", PaddingStyle::same_lower)};
constexpr std::array index_modes = {
    is("automatic", IndexMode::automatic), is("global_1d", IndexMode::global_1d),
    is("global_2d", IndexMode::global_2d), is("global_3d", IndexMode::global_3d),
    is("global_4d", IndexMode::global_4d), is("local_1d", IndexMode::local_1d),
    is("local_2d", IndexMode::local_2d),   is("local_3d", IndexMode::local_3d),
    is("local_4d", IndexMode::local_4d)};
constexpr std::array scatter_modes = {is("set", ScatterMode::set), is("add", ScatterMode::add),
                                      is("multiply", ScatterMode::multiply), is("min", ScatterMode::min),
                                      is("max", ScatterMode::max)};
constexpr std::array activations = {is("none", GateActivation::none), is("relu", GateActivation::relu),
                                    is("tanh", GateActivation::tanh), is("sigmoid", GateActivation::sigmoid),
                                    is("hard_sigmoid", GateActivation::hard_sigmoid)};

StoredAttribute integer(std::string_view name) { return {name, Type::integer}; }
StoredAttribute flag(std::string_view name) { return {name, Type::flag}; }
StoredAttribute real(std::string_view name) { return {name, Type::real}; }
StoredAttribute integers(std::string_view name) { return {name, Type::integers}; }
StoredAttribute choice(std::string_view name, std::span<const Choice> choices) {
  return {.name = name, .type = Type::choice, .choices = choices};
}
StoredAttribute optional(StoredAttribute attribute) {
  attribute.is_optional = true;
  return attribute;
}
StoredAttribute or_operand(StoredAttribute attribute) {
  attribute.may_be_operand = true;
  return attribute;
}

void check_chunk(const Attributes& attributes, const std::vector<Tensor>& /*operands*/) {
  if (attributes.integer("part") < 0 || attributes.integer("part") >= attributes.integer("parts"))
    fail("there is no part {} of {}", attributes.integer("part"), attributes.integer("parts"));
}

void check_pad(const Attributes& /*attributes*/, const std::vector<Tensor>& operands) {
  require_same_dtype(type_of(operands[0]), type_of(operands[1]));
  if (operands[1].rank() != 0) fail("the value must be one number, got {}", operands[1]);
}

void check_one_axis(const Attributes& attributes, const std::vector<Tensor>& /*operands*/) {
  if (attributes.ints("axes").size() != 1) fail("it takes one axis, got {}", attributes.ints("axes"));
}

void check_gru(const Attributes& attributes, const std::vector<Tensor>& /*operands*/) {
  if (attributes.flag("reverse") && attributes.flag("bidirectional"))
    fail("it cannot be both reverse and bidirectional");
}

std::vector<StoredOperation> make_table() {
  constexpr int many = StoredOperation::any_number;
  const StoredAttribute axis = integer("axis");
  const StoredAttribute shape = {"shape", Type::shape};
  // The shape of the result, for as long as an operand that supplies an attribute has not been read.
  const StoredAttribute expected = optional({"expected", Type::shape});
  const StoredAttribute dtype = {"dtype", Type::dtype};
  const StoredAttribute index_dtype = {"index_dtype", Type::dtype};
  const StoredAttribute layout_tag = optional(choice("layout_tag", layouts));
  const StoredAttribute index_mode = choice("index_mode", index_modes);
  const Fields layout = {choice("layout", layouts), layout_tag};
  const Fields sliding = {integers("strides"), integers("dilations"), integers("padding"),
                          integers("padding_end"), choice("padding_style", padding_styles)};
  const Fields pooling = joined(Fields{integers("kernel"), flag("ceil_mode")}, sliding);
  const Fields max_pooling = joined(pooling, Fields{index_mode, index_dtype});
  const Fields max_pooling_gradient = joined(pooling, Fields{index_mode, or_operand(shape)});
  const Fields average_pooling = joined(pooling, Fields{flag("count_padding")});
  const Fields gru = {flag("bidirectional"),
                      flag("reverse"),
                      flag("reset_gate_first"),
                      flag("reset_after"),
                      flag("flip_z"),
                      choice("update_activation", activations),
                      choice("reset_activation", activations),
                      choice("output_activation", activations)};
  return {
      {{"abs",         "bitwise_not", "ceil",      "contiguous", "cos",    "erf",    "exp",
        "floor",       "gelu",        "gelu_tanh", "is_finite",  "is_inf", "is_nan", "log",
        "logical_not", "negate",      "popcount",  "reciprocal", "relu",   "rint",   "rsqrt",
        "shape_of",    "sigmoid",     "sign",      "sin",        "sqrt",   "square", "stop_gradient",
        "swish",       "tanh",        "truncate"}},
      {{"add",           "bitwise_and", "bitwise_or",   "bitwise_xor",     "clamp_max",      "clamp_min",
        "divide",        "equal",       "floor_divide", "floor_modulo",    "full_like",      "greater",
        "greater_equal", "left_shift",  "less",         "less_equal",      "logical_and",    "logical_or",
        "logical_xor",   "matmul",      "maximum",      "minimum",         "multiply",       "not_equal",
        "power",         "right_shift", "subtract",     "truncate_divide", "truncate_modulo"},
       2},
      {{"acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh", "softplus", "tan"}},
      {{"clamp", "where"}, 3},
      {{"custom_gradient", "gradients", "identity"}, 1, many},
      {{"write"}, 2, 2, {flag("optimizer")}},
      {{"cast"}, 1, 1, {dtype}},
      {{"leaky_relu"}, 1, 1, {real("slope")}},
      {{"log_softmax", "softmax"}, 1, 1, {axis}},
      {{"cumulative_product", "cumulative_sum"},
       1,
       1,
       {or_operand(axis), flag("exclusive"), flag("reverse"), expected}},
      {{"all", "any", "max", "mean", "min", "norm2", "prod", "sum", "variance"},
       1,
       1,
       {optional(or_operand(integers("axes"))), flag("keep_dims"), expected}},
      {{"argmax", "argmin"}, 1, 1, {integers("axes"), flag("keep_dims")}, check_one_axis},

      {{"iota"}, 0, 0, {or_operand(shape), axis, dtype, expected}},
      {{"reshape"}, 1, 1, {or_operand(shape), optional(flag("copy_zeros")), layout_tag, expected}},
      {{"strided_reshape"}, 1, 1, {shape, integers("offset"), integers("strides"), layout_tag}},
      {{"flatten"}, 1, 1, {integer("first"), integer("last")}},
      {{"squeeze"}, 1, 1, {or_operand(integers("axes")), expected}},
      {{"expand_dims"}, 1, 1, {or_operand(axis), expected}},
      {{"permute"}, 1, 1, {integers("order")}},
      {{"broadcast_to"}, 1, 1, {or_operand(shape), expected}},
      {{"slice"},
       1,
       1,
       {or_operand(axis), optional(or_operand(integer("start"))), optional(or_operand(integer("stop"))),
        or_operand(integer("step")), expected}},
      {{"chunk"}, 1, 1, {axis, integer("parts"), integer("part")}, check_chunk},
      {{"index"}, 1, 1, {axis, integer("index")}},
      {{"dynamic_slice"}, 2, 2, {axis, integer("length")}},
      {{"slice_update"}, 3, 3, {axis}},
      {{"concat"}, 1, many, {axis}},
      {{"pad"},
       2,
       2,
       {choice("mode", pad_modes), or_operand(integers("begin")), or_operand(integers("end")), expected},
       check_pad},
      {{"gather", "gather_along_axis", "softmax_cross_entropy"}, 2, 2, {axis}},
      {{"scatter"}, 3, 3, {axis, choice("mode", scatter_modes)}},
      {{"one_hot"}, 1, 1, {integer("depth"), dtype}},

      {{"layer_norm"}, 3, 3, {integers("axes"), real("epsilon")}},
      {{"batch_norm"}, 5, 5, joined(Fields{real("momentum"), real("epsilon")}, layout)},
      {{"dropout"}, 2, 2, {real("rate")}},
      {{"adam"}, 11},
      {{"adam_with_current_rate"}, 9},
      {{"convolution"}, 3, 3, joined(Fields{integer("groups")}, sliding, layout)},
      {{"max_pool_2d"}, 1, 1, joined(max_pooling, layout)},
      {{"max_pool_4d"}, 1, 1, max_pooling},
      {{"max_pool_2d_gradient"}, 2, 2, joined(max_pooling_gradient, layout)},
      {{"max_pool_4d_gradient"}, 2, 2, max_pooling_gradient},
      {{"average_pool_2d"}, 1, 1, joined(average_pooling, layout)},
      {{"average_pool_4d"}, 1, 1, average_pooling},
      {{"gru"}, 8, 8, gru, check_gru},
      {{"gru_gradients"}, 12, 12, gru, check_gru},
      {{"top_k"}, 1, 1, {or_operand(integer("k")), or_operand(axis), flag("largest"), index_dtype}},
      {{"hamming_distance"}, 2, 2, {dtype}},
  };
}

}  // namespace

const StoredOperation& stored_operation(std::string_view name) {
  static const auto& table = *new std::vector(make_table());
  for (const StoredOperation& row : table) {
    if (contains(row.names, name)) return row;
  }
  fail("this version of Plait stores no operation named {}", quote(name));
}

}  // namespace plait::detail
