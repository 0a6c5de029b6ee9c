#pragma once

#include "backends/cuda/vendor/library_call.hpp"
#include "backends/gpu/attention.hpp"

namespace plait::detail::cuda {

/// For `Target::rewrite`, on an "attention" or an "attention_gradient".
std::optional<Tensors> rewrite_attention(const Call& call);

Launches attention_launches(const CallStep& step, const StepContext& context);
Launches attention_gradient_launches(const CallStep& step, const StepContext& context);
/// Nothing if the sequences are short or masked, or cuDNN is not installed or has no engine for the step.
std::optional<LibraryWork> library_attention(const CallStep& step, const StepContext& context,
                                             const LibraryContext& library);

/// Whether a block takes one query of a head, rather than a tile of them.
inline bool attends_by_row(DType dtype, const Length& queries) { return dtype == f32 || queries == 1; }

}  // namespace plait::detail::cuda
