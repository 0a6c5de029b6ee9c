#include "backends/vulkan/kernels/shader.hpp"

#include "core/text.hpp"

namespace plait::detail::vulkan {
namespace {

constexpr Word status_word = {0, Word::status_buffer};

}  // namespace

Shader::Shader(const StepContext& context, int64_t largest_index, int subgroups)
    : Module(context.abilities,
             subgroups > 0 ? subgroups * context.abilities.subgroup_threads : group_threads, subgroups > 0),
      context_(context),
      index_type_(largest_index <= largest_narrow_index ? i32 : i64) {
  if (!context.guarded_buffers.empty()) has_failed_ = variable(!same(load(word(status_word), u32), 0));
}

Value Shader::word(const Word& given, DType type) {
  words_.push_back(given);
  return at_start([&] { return parameter().to(unsigned_type(type)).as(type); });
}

Shader::Unravel Shader::unraveller(std::span<const int64_t> lengths) {
  std::vector<std::pair<Value, Value>> divisors;
  for (std::size_t axis = 1; axis < lengths.size(); ++axis) {
    const Value length = index(lengths[axis]);
    divisors.emplace_back(length, word(Word::reciprocal(lengths[axis])));
  }
  return [divisors](Value position) {
    Coordinates at(divisors.size() + 1);
    for (std::size_t axis = divisors.size(); axis > 0; --axis) {
      const auto [length, reciprocal] = divisors[axis - 1];
      const auto by_multiplying = [&, reciprocal = reciprocal] {
        const Value high = position.as(u32).to(u64) * reciprocal.to(u32).to(u64) >> 32;
        return ((high.to(u32) + position) >> (reciprocal >> 32)).as(i32);
      };
      const Value outer = position.type == i32 ? by_multiplying() : position / length;
      at[axis] = position - outer * length;
      position = outer;
    }
    at[0] = position;
    return at;
  };
}

Shader::Stride Shader::strider(const Strides& strides) {
  std::vector<std::optional<Value>> steps;
  for (const int64_t stride : strides)
    steps.push_back(stride == 0 ? std::nullopt
                                : std::optional(stride == 1 ? constant(stride, index_type_) : index(stride)));
  return [steps](const Coordinates& at) {
    Value distance = at[0].like(0.0);
    for (std::size_t axis = 0; axis < at.size(); ++axis) {
      if (steps[axis]) distance = distance + at[axis] * *steps[axis];
    }
    return distance;
  };
}

std::function<Value(Value)> Shader::locator(const Window& window) {
  const Unravel unravel = unraveller(window.shape);
  return [unravel, stride = strider(window.strides)](Value position) { return stride(unravel(position)); };
}

Value Shader::address(Value origin, Value distance, DType dtype) {
  return origin + (distance.to(i64) * bytes_in(dtype)).as(u64);
}

void Shader::write(int buffer, Value origin, Value distance, const Values& values, DType dtype) {
  const Value place = address(origin, distance, dtype);
  const auto store = [&] { store_elements(place, values, dtype); };
  if (divert_) return divert_(buffer, place, values, store);
  contains(context_.guarded_buffers, buffer) ? when(!has_failed_->get(), store) : store();
}

void Shader::diverting_writes(Diversion divert, const std::function<void()>& body) {
  divert_ = std::move(divert);
  body();
  divert_ = {};
}

Value Shader::checked_index(Value index, int check) {
  const Value lowest = word({context_.checks[check].lowest}, i64),
              limit = word({context_.checks[check].limit}, i64);
  const Value is_inside = (index >= lowest) & (index < limit), status = word(status_word);
  when(!is_inside, [&] {
    if (has_failed_) has_failed_->set(1);
    when(claim(status), [&] {
      store(status + int64_t{offsetof(Status, check)}, word({check}, u32), u32);
      store(status + int64_t{offsetof(Status, index)}, index, i64);
    });
  });
  return pick(is_inside, pick(index < 0, index + limit, index), 0);
}

std::vector<Slot> Shader::zeros(int64_t count, DType type) {
  std::vector<Slot> slots;
  while (std::ssize(slots) < count) slots.push_back(variable(constant(0.0, type)));
  return slots;
}

Launch Shader::launch(int64_t groups, int64_t group_work) {
  if (groups > std::numeric_limits<std::int32_t>::max())
    throw Error(format("{} groups are too many for one launch", groups), ErrorKind::out_of_memory);
  return {finish(), uses_f64(), uses_matrices(), std::move(words_), groups, group_work};
}

Launch Shader::launch_each(int64_t count, int64_t work, const std::function<void(Value)>& body) {
  const Value own = global_thread();
  when(own < index(count), [&] { body(own); });
  return launch(ceil_div(count, group_threads), group_threads * work);
}

}  // namespace plait::detail::vulkan
