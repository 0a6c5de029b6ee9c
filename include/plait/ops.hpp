#pragma once

#include "plait/ops/accumulate.hpp"
#include "plait/ops/activation.hpp"
#include "plait/ops/arrange.hpp"
#include "plait/ops/convolution.hpp"
#include "plait/ops/elementwise.hpp"
#include "plait/ops/linear_algebra.hpp"
#include "plait/ops/normalization.hpp"
#include "plait/ops/recurrent.hpp"
#include "plait/ops/scatter.hpp"
#include "plait/ops/search.hpp"
#include "plait/ops/training.hpp"
#include "plait/ops/transcendental.hpp"
