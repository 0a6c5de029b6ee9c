#pragma once

#include <string>
#include <vector>

#include "plait/nn/layer.hpp"
#include "plait/ops/convolution.hpp"
#include "plait/ops/pooling.hpp"
#include "plait/ops/resampling.hpp"

// Parameters take the input's type and start as PyTorch's do.
namespace plait::nn {

struct DenseOptions {
  bool bias = true;
  std::string name = "dense";
};

/// `x @ weight' + bias` over the last axis. "weight" is `[units, inputs]`.
class Dense : public Layer {
 public:
  explicit Dense(std::int64_t units, DenseOptions options = {});

 protected:
  Tensor forward(const Tensor& x) const override;

 private:
  std::int64_t units_;
  DenseOptions options_;
};

/// See `plait::ConvolutionOptions`.
struct ConvolutionOptions {
  std::vector<std::int64_t> kernel = {3};
  std::vector<std::int64_t> strides = {1};
  std::vector<std::int64_t> dilations = {1};
  std::vector<std::int64_t> padding = {0};
  std::vector<std::int64_t> padding_end = {};
  PaddingStyle padding_style = PaddingStyle::explicit_padding;
  std::int64_t groups = 1;
  std::optional<Layout> layout = {};
  bool bias = true;
  std::string name = "convolution";
};

/// Convolves over as many spatial axes as the input has. "weight" is `[channels, inputs / groups,
/// kernel...]`.
class Convolution : public Layer {
 public:
  explicit Convolution(std::int64_t channels, ConvolutionOptions options = {});

 protected:
  Tensor forward(const Tensor& x) const override;

 private:
  std::int64_t channels_;
  ConvolutionOptions options_;
};

/// See `plait::ConvolutionTransposeOptions`.
struct ConvolutionTransposeOptions {
  std::vector<std::int64_t> kernel = {3};
  std::vector<std::int64_t> strides = {1};
  std::vector<std::int64_t> dilations = {1};
  std::vector<std::int64_t> padding = {0};
  std::vector<std::int64_t> padding_end = {};
  PaddingStyle padding_style = PaddingStyle::explicit_padding;
  std::int64_t groups = 1;
  std::optional<Layout> layout = {};
  std::vector<std::int64_t> output_padding = {0};
  bool bias = true;
  std::string name = "convolution_transpose";
};

/// `convolution_transpose`. "weight" is `[inputs, channels / groups, kernel...]`.
class ConvolutionTranspose : public Layer {
 public:
  explicit ConvolutionTranspose(std::int64_t channels, ConvolutionTransposeOptions options = {});

 protected:
  Tensor forward(const Tensor& x) const override;

 private:
  std::int64_t channels_;
  ConvolutionTransposeOptions options_;
};

struct EmbeddingOptions {
  DType dtype = f32;
  std::string name = "embedding";
};

/// The rows of "weight", `[count, width]`, that the input's integers name.
class Embedding : public Layer {
 public:
  Embedding(std::int64_t count, std::int64_t width, EmbeddingOptions options = {});

 protected:
  Tensor forward(const Tensor& x) const override;

 private:
  ArrayDescriptor table_;
};

struct LayerNormOptions {
  double epsilon = 1e-5;
  /// Whether it has "scale" and "bias".
  bool affine = true;
  std::string name = "layer_norm";
};

/// `layer_norm` over the last axis.
class LayerNorm : public Layer {
 public:
  explicit LayerNorm(LayerNormOptions options = {});

 protected:
  Tensor forward(const Tensor& x) const override;

 private:
  LayerNormOptions options_;
};

struct RmsNormOptions {
  double epsilon = 1e-5;
  /// Whether it has a "scale".
  bool affine = true;
  std::string name = "rms_norm";
};

/// `rms_norm` over the last axis.
class RmsNorm : public Layer {
 public:
  explicit RmsNorm(RmsNormOptions options = {});

 protected:
  Tensor forward(const Tensor& x) const override;

 private:
  RmsNormOptions options_;
};

struct GroupNormOptions {
  double epsilon = 1e-5;
  /// Whether it has "scale" and "bias".
  bool affine = true;
  std::optional<Layout> layout = {};
  std::string name = "group_norm";
};

/// `group_norm`.
class GroupNorm : public Layer {
 public:
  explicit GroupNorm(std::int64_t groups, GroupNormOptions options = {});

 protected:
  Tensor forward(const Tensor& x) const override;

 private:
  std::int64_t groups_;
  GroupNormOptions options_;
};

struct BatchNormOptions {
  double momentum = 0.1;
  double epsilon = 1e-5;
  /// Whether it has "scale" and "bias".
  bool affine = true;
  std::optional<Layout> layout = {};
  std::string name = "batch_norm";
};

/// `batch_norm`, with the state "running_mean" and "running_variance".
class BatchNorm : public Layer {
 public:
  explicit BatchNorm(BatchNormOptions options = {});

 protected:
  Tensor forward(const Tensor& x) const override;

 private:
  BatchNormOptions options_;
};

/// `dropout`: active only in executables compiled for training.
class Dropout : public Model {
 public:
  explicit Dropout(double rate = 0.5);
};

/// `max_pool_2d`.
class MaxPool : public Model {
 public:
  explicit MaxPool(const PoolOptions& options = {});
};

/// `average_pool_2d`.
class AveragePool : public Model {
 public:
  explicit AveragePool(const PoolOptions& options = {});
};

/// `l2_pool_2d`.
class L2Pool : public Model {
 public:
  explicit L2Pool(const PoolOptions& options = {});
};

/// `resize_by`.
class Upsample : public Model {
 public:
  explicit Upsample(const std::vector<double>& scales, const ResizeOptions& options = {});
};

struct AttentionOptions {
  /// How many heads the keys and values have; by default as many as the queries.
  std::optional<std::int64_t> key_heads = {};
  bool causal = false;
  bool bias = true;
  std::string name = "attention";
};

/// The optional inputs of one application of an `Attention`.
struct AttentionInputs {
  /// What the keys and values are made from, `[...,N,features]`; by default the input itself.
  Tensor source = {};
  /// See `plait::AttentionOptions`.
  Tensor mask = {};
  Tensor key_length = {};
};

/// Multi-head attention from `[...,M,features]` to `[...,M,units]`. Its parts are the `Dense` layers "query",
/// "key", "value" and "output".
class Attention : public Layer {
 public:
  Attention(std::int64_t units, std::int64_t heads, const AttentionOptions& options = {});

  Tensor operator()(const Tensor& x, const AttentionInputs& inputs = {}, Site = {}) const;

 protected:
  Tensor forward(const Tensor& x) const override;

 private:
  Tensor attend(const Tensor& x, const AttentionInputs& inputs) const;

  std::int64_t head_width_;
  bool is_causal_;
  Dense query_, key_, value_, output_;
};

/// Merges every axis but the first.
class Flatten : public Model {
 public:
  Flatten();
};

}  // namespace plait::nn
