// A message becomes a JSON object, in which each field is a list of its values.
#include <algorithm>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "tree.hpp"

namespace plait::fuzz {
namespace {

struct Field {
  std::string_view message;
  unsigned number;
  std::string name;
  /// Another message, or "integer", "float", "text" or "bytes".
  std::string_view type;
};

const std::vector<Field> schema = {
    {"model", 7, "graph", "graph"},
    {"model", 8, "opset", "opset"},
    {"model", 25, "function", "function"},
    {"opset", 1, "domain", "text"},
    {"opset", 2, "version", "integer"},
    {"graph", 1, "node", "node"},
    {"graph", 5, "initializer", "tensor"},
    {"graph", 11, "inputs", "value"},
    {"graph", 12, "outputs", "value"},
    {"function", 1, "op_type", "text"},
    {"function", 4, "input", "text"},
    {"function", 5, "output", "text"},
    {"function", 7, "node", "node"},
    {"function", 9, "opset", "opset"},
    {"function", 10, "domain", "text"},
    {"function", 11, "attribute", "attribute"},
    {"node", 1, "input", "text"},
    {"node", 2, "output", "text"},
    {"node", 4, "op_type", "text"},
    {"node", 5, "attribute", "attribute"},
    {"node", 7, "domain", "text"},
    {"attribute", 1, "attribute_name", "text"},
    {"attribute", 2, "f", "float"},
    {"attribute", 3, "i", "integer"},
    {"attribute", 4, "s", "text"},
    {"attribute", 5, "t", "tensor"},
    {"attribute", 6, "g", "graph"},
    {"attribute", 7, "floats", "float"},
    {"attribute", 8, "ints", "integer"},
    {"attribute", 9, "strings", "text"},
    {"attribute", 21, "reference", "text"},
    {"tensor", 1, "length", "integer"},
    {"tensor", 2, "dtype", "integer"},
    {"tensor", 4, "float_data", "float"},
    {"tensor", 5, "int32_data", "integer"},
    {"tensor", 7, "int64_data", "integer"},
    {"tensor", 8, "name", "text"},
    {"tensor", 9, "raw_data", "bytes"},
    {"tensor", 13, "external", "entry"},
    {"tensor", 14, "is_external", "integer"},
    {"entry", 1, "key", "text"},
    {"entry", 2, "entry", "text"},
    {"value", 1, "name", "text"},
    {"value", 2, "type", "type"},
    {"type", 1, "of", "tensor_type"},
    {"tensor_type", 1, "dtype", "integer"},
    {"tensor_type", 2, "shape", "shape"},
    {"shape", 1, "dim", "dim"},
    {"dim", 1, "length", "integer"},
    {"dim", 2, "symbol", "text"},
};

Json decode(std::string_view bytes, std::string_view message) {
  using Wire = protozero::pbf_wire_type;
  Json object = Json::object();
  for (protozero::pbf_reader reader(bytes.data(), bytes.size()); reader.next();) {
    const auto field = std::ranges::find_if(
        schema, [&](const Field& known) { return known.message == message && known.number == reader.tag(); });
    const auto is = [&](std::string_view type, Wire wire) {
      return field != schema.end() && (type.empty() || field->type == type) && reader.wire_type() == wire;
    };
    if (is("integer", Wire::varint)) {
      object[field->name].push_back(reader.get_int64());
    } else if (is("integer", Wire::length_delimited)) {
      for (const std::int64_t number : reader.get_packed_int64()) object[field->name].push_back(number);
    } else if (is("float", Wire::fixed32)) {
      object[field->name].push_back(reader.get_float());
    } else if (is("float", Wire::length_delimited)) {
      for (const float number : reader.get_packed_float()) object[field->name].push_back(number);
    } else if (is("", Wire::length_delimited)) {
      const std::string text = reader.get_string();
      object[field->name].push_back(field->type == "text"    ? Json(text)
                                    : field->type == "bytes" ? Json::binary({text.begin(), text.end()})
                                                             : decode(text, field->type));
    } else {
      reader.skip();
    }
  }
  return object;
}

std::string encode(const Json& object, std::string_view message) {
  std::string bytes;
  protozero::pbf_writer writer(bytes);
  for (const Field& field : schema) {
    if (field.message != message || !object.contains(field.name)) continue;
    for (const Json& value : object[field.name]) {
      if (value.is_number_integer()) writer.add_int64(field.number, value);
      if (value.is_number_float()) writer.add_float(field.number, value);
      if (value.is_string()) writer.add_string(field.number, value.get<std::string>());
      if (value.is_object()) writer.add_message(field.number, encode(value, field.type));
      if (value.is_binary())
        writer.add_bytes(field.number, std::string(value.get_binary().begin(), value.get_binary().end()));
    }
  }
  return bytes;
}

/// The texts under `keys`, which name values.
std::vector<Json*> names_in(Json& tree, std::initializer_list<const char*> keys) {
  std::vector<Json*> names;
  for (const char* key : keys) {
    for (Json* list : find_all(tree, key)) {
      for (Json& name : *list) names.push_back(&name);
    }
  }
  return names;
}

/// Makes a node read another value, or none.
void rewire(Json& model, Dice& dice) {
  const std::vector<Json*> reads = names_in(model, {"input"}), values = names_in(model, {"name", "output"});
  if (!reads.empty() && !values.empty()) *dice.pick(reads) = dice.one_in(6) ? Json("") : *dice.pick(values);
}

/// Appends the nodes of `donor`, which read the first output of `graph` in place of their first input.
void graft(Json& graph, Json donor, Dice& dice) {
  const Json replaced = donor.at("inputs").at(0).at("name").at(0);
  donor["inputs"].erase(0);
  const std::string suffix = std::to_string(graph.at("node").size());
  for (Json* name : names_in(donor, {"name", "input", "output"})) {
    if (*name == replaced) {
      *name = graph.at("outputs").at(0).at("name").at(0);
    } else if (*name != "") {
      *name = name->get<std::string>() + suffix;
    }
  }
  if (dice.one_in(2)) graph["outputs"].clear();
  for (const auto& [key, items] : donor.items()) {
    for (const Json& item : items) graph[key].push_back(item);
  }
}

/// Gives small tensors the number of elements that their shapes need.
void fit_tensors(Json& model) {
  for (Json* tensor : names_in(model, {"initializer", "t"})) {
    const std::optional<std::size_t> count = small_count(tensor->value("length", Json::array()));
    for (const char* key : {"float_data", "int32_data", "int64_data"}) {
      if (count && tensor->contains(key))
        (*tensor)[key].get_ref<Json::array_t&>().resize(*count, Json(tensor->at(key).at(0)));
    }
  }
}

}  // namespace

std::string mutate_onnx(std::string_view file, std::string_view other, Dice& dice) {
  Json model = decode(file, "model");
  if (!other.empty()) {
    graft(model.at("graph").at(0), decode(other, "model").at("graph").at(0), dice);
  } else {
    dice.one_in(10) ? rewire(model, dice) : mutate_tree(model, dice);
  }
  if (!dice.one_in(20)) fit_tensors(model);
  return encode(model, "model");
}

}  // namespace plait::fuzz
