#pragma once

#include "plait/array.hpp"
#include "plait/device.hpp"
#include "plait/executable.hpp"
#include "plait/graph.hpp"
#include "plait/ops.hpp"
#include "plait/tensor.hpp"
