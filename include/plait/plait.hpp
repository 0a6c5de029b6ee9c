#pragma once

#include "plait/array.hpp"
#include "plait/device.hpp"
#include "plait/event.hpp"
#include "plait/executable.hpp"
#include "plait/graph.hpp"
#include "plait/nn.hpp"
#include "plait/onnx.hpp"
#include "plait/ops.hpp"
#include "plait/optim.hpp"
#include "plait/queue.hpp"
#include "plait/tensor.hpp"
