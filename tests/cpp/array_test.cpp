#include <random>

#include "support.hpp"

namespace plait::testing {
namespace {

/// A view of fresh storage with its axes permuted, and each stepped or reversed.
Array random_view(const Shape& shape, std::mt19937& random, const Device& where) {
  Ints order(shape.size());
  for (int axis = 0; axis < std::ssize(order); ++axis) order[axis] = axis;
  std::ranges::shuffle(order, random);
  Shape stored(shape.size());
  Ints steps;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    steps.push_back(Ints{1, 1, 2, -1}[random() % 4]);
    stored[order[axis]] = shape[axis] * std::abs(steps.back());
  }
  Array view = counting(stored).to(where).permute(order);
  for (int axis = 0; axis < view.rank(); ++axis) view = view.slice(axis, {.step = steps[axis]});
  return view;
}

/// What a view of `counting` storage holds, from its strides alone.
Floats positions_of(const Array& view) {
  Floats positions;
  for (std::int64_t flat = 0; flat < view.size(); ++flat) {
    std::int64_t position = view.offset();
    std::int64_t rest = flat;
    for (int axis = view.rank() - 1; axis >= 0; --axis) {
      position += rest % view.shape()[axis] * view.strides()[axis];
      rest /= view.shape()[axis];
    }
    positions.push_back(static_cast<float>(position));
  }
  return positions;
}

TEST(Arrays, DescriptorsReshapeInPlace) {
  ArrayDescriptor descriptor{f16, {4}};
  descriptor.reshape({2, -1});
  EXPECT_EQ(descriptor.shape, (Shape{2, 2}));
  EXPECT_EQ(descriptor.byte_size(), 8U);
  EXPECT_ERROR(descriptor.reshape({3}), "[2,2]", "[3]");
  EXPECT_EQ(descriptor.rank(), 2);
}

TEST(Arrays, ViewsShareStorage) {
  const Array matrix = counting({3, 4}).to(device());
  const Array corner = matrix.slice(0, {1}).slice(1, {.step = -2}).transpose(0, 1);
  EXPECT_EQ(values_of(corner), (Floats{7, 11, 5, 9}));
  EXPECT_EQ(corner.resource_size(), 48U);
  EXPECT_EQ(corner.copy().resource_size(), 16U);

  reshape_into(floats({-1, -2, -3, -4}), {2, 2}, corner);
  EXPECT_EQ(values_of(matrix), (Floats{0, 1, 2, 3, 4, -3, 6, -1, 8, -4, 10, -2}));
}

TEST(Arrays, ReshapeCopiesOnlyWhenItMust) {
  const Array matrix = counting({4, 6}).to(device());
  const Array columns = matrix.slice(1, {0, 4});
  EXPECT_EQ(columns.try_reshape({2, 2, 2, 2}).value_or(Array()).data(), matrix.data());
  EXPECT_FALSE(columns.try_reshape({16}));
  EXPECT_NE(columns.reshape({16}).data(), matrix.data());
  EXPECT_EQ(values_of(columns.reshape({16})), values_of(columns));
  EXPECT_ERROR(matrix.try_reshape({5, -1}), "cannot reshape");
}

TEST(Arrays, WrappingUsesTheCallersMemoryAndKeepsItsOwner) {
  auto memory = std::make_shared<Floats>(Floats{1, 2, 3, 4});
  const std::weak_ptr<Floats> watcher = memory;
  {
    const Array odd = Array::wrap(memory->data(), {f32, {4}}, {.owner = memory}).slice(0, {.step = 2});
    (*memory)[2] = 30;
    memory.reset();
    EXPECT_EQ(values_of(odd), (Floats{1, 30}));
  }
  EXPECT_TRUE(watcher.expired());
}

TEST(Arrays, CopiesFollowTheDestinationsStride) {
  const Array target = counting({12}).to(device());
  reshape_into(floats({-1, -2, -3}), {3}, target.view({3}, {4}, 1));
  EXPECT_EQ(values_of(target), (Floats{0, -1, 2, 3, 4, -2, 6, 7, 8, -3, 10, 11}));
}

TEST(Arrays, CopiesMayOverlapTheirSource) {
  const Array small = floats({10, 20, 30, 40}).to(device());
  reshape_into(small.slice(0, {0, 3}), {3}, small.slice(0, {1, 4}));
  EXPECT_EQ(values_of(small), (Floats{10, 10, 20, 30}));

  const Array large = counting({1 << 21}).to(device());
  Floats shifted = values_of(large);
  shifted.insert(shifted.begin(), 0);
  shifted.pop_back();
  reshape_into(large.slice(0, {0, -1}), {-1}, large.slice(0, {1}));
  EXPECT_TRUE(values_of(large) == shifted);

  const Array square = counting({2, 2}).to(device());
  reshape_into(square, {2, 2}, square.transpose(0, 1));
  EXPECT_EQ(values_of(square), (Floats{0, 2, 1, 3}));
}

TEST(Arrays, ReshapingKeepsRowMajorOrderForAnyStridesAndDevices) {
  const std::vector<Shape> shapes = {{24}, {4, 6}, {6, 4}, {2, 3, 4}, {4, 1, 3, 2}, {2, 2, 2, 3}};
  const std::vector<Device> places = {Device(), device()};
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const Array source = random_view(shapes[random() % shapes.size()], random, places[random() % 2]);
    const Array destination = random_view(shapes[random() % shapes.size()], random, places[random() % 2]);
    reshape_into(source, destination.shape(), destination);
    ASSERT_EQ(values_of(destination), positions_of(source)) << "trial " << trial;
    if (const std::optional<Array> view = source.try_reshape(destination.shape())) {
      ASSERT_EQ(positions_of(*view), positions_of(source)) << "trial " << trial;
    }
  }
}

TEST(Arrays, EmptyOnesWorkEverywhere) {
  const Array empty = Array::zeros({f32, {0, 3}}, device());
  EXPECT_EQ(empty.transpose(0, 1).reshape({5, 0}).shape(), (Shape{5, 0}));
  reshape_into(empty, {3, 0}, Array::empty({f32, {3, 0}}));
  EXPECT_TRUE(values_of(empty).empty());
}

TEST(Arrays, MistakesAreNamed) {
  const Array array = counting({2, 3});
  EXPECT_ERROR(reshape_into(array, {6}, counting({3, 2})), "f32[6]", "f32[3,2]");
  EXPECT_ERROR(reshape_into(array, {6}, Array::zeros({i32, {6}})), "f32[6]", "i32[6]");
  EXPECT_ERROR(reshape_into(array, {6}, array.view({6}, {0})), "repeats");
  EXPECT_ERROR(reshape_into(array, {6}, Array::wrap(array.data(), {f32, {6}}, {.read_only = true})),
               "read-only");
  EXPECT_THROW(array.view({4}, {2}), Error);
  EXPECT_ERROR(array.values<int>(), "f32[2,3]", "i32");
  EXPECT_ERROR(Array::empty({f32, {1LL << 40, 1LL << 40}}), "elements");
}

TEST(Devices, AreFoundByName) {
  EXPECT_EQ(Device("cpu"), Device());
  EXPECT_EQ(Device("reference").name(), "reference");
  EXPECT_EQ(devices().front(), Device());
  EXPECT_EQ(Device("auto"), devices().size() > 1 ? devices()[1] : Device());
  for (const char* name : {"", "gpu", "cuda:", "cuda:-1", "cuda:0x", "cuda:99999999999"}) {
    EXPECT_ERROR(Device{name}, "unknown device");
  }
  EXPECT_THROW(Device("cuda:999"), Error);
}

}  // namespace
}  // namespace plait::testing
