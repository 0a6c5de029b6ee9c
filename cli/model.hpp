#pragma once

#include <plait/files.hpp>

#include "options.hpp"

// From the options to an executable and what it is fed.
namespace plait::cli {

/// Every entry point, unless one was asked for. An ONNX model has one, "main".
EntryPoints open_all(const Options& options);
Executable open_one(const Options& options);

/// The files of `--input`.
NamedArrays read_inputs(const Options& options);
/// A shape for each input: its file's, that of `--shape`, or else its own with open lengths filled in.
InputShapes choose_shapes(const Executable& executable, const NamedArrays& files, const Options& options);
/// The files, and made-up values for the other inputs.
NamedArrays make_feeds(const Executable& executable, const Options& options);

}  // namespace plait::cli
