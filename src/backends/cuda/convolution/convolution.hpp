#pragma once

#include "backends/cuda/vendor/library_call.hpp"
#include "backends/gpu/convolution.hpp"

namespace plait::detail::cuda {

/// For `Target::rewrite`, on a "convolution", its gradient or its transpose. `library` is null without a GPU.
std::optional<Tensors> rewrite_convolution(const Call& call, const Hardware& hardware,
                                           const LibraryContext* library);

/// The expression for `Patches`.
std::string patches(const Convolution& convolution, int buffer, DType dtype, KernelWriter& out);
bool has_narrow_groups(const Convolution& convolution);
KernelLaunch grouped_launch(const ContractionStep& step, const StepContext& context);
KernelLaunch depthwise_launch(const ContractionStep& step, const Convolution& convolution,
                              const StepContext& context);

/// Whether cuDNN is installed and has an engine that computes `unknown` from the other two.
bool library_convolves(const Convolution& convolution, Unknown unknown, DType dtype,
                       const LibraryContext& library);
std::optional<LibraryWork> library_convolution(const ContractionStep& step, const StepContext& context,
                                               const LibraryContext& library);
std::optional<LibraryWork> library_convolution_gradient(const CallStep& step, const StepContext& context,
                                                        const LibraryContext& library);

}  // namespace plait::detail::cuda
