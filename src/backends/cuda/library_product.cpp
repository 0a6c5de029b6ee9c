#include "backends/cuda/library_product.hpp"

#include <limits>
#include <map>
#include <numeric>
#include <optional>

namespace plait::detail::cuda {
namespace {

/// A batch of strided matrices.
struct Matrix {
  int buffer;
  int64_t offset;
  int64_t batch_stride;
  int64_t rows;
  int64_t row_stride;
  int64_t columns;
  int64_t column_stride;

  Matrix transposed() const {
    return {buffer, offset, batch_stride, columns, column_stride, rows, row_stride};
  }
  int64_t leading_dimension() const { return columns == 1 ? rows : column_stride; }
  /// The only layout that cuBLASLt has fast kernels for.
  bool is_column_major() const {
    return (rows == 1 || row_stride == 1) && leading_dimension() >= rows && batch_stride >= 0 &&
           std::max(columns, leading_dimension()) <= std::numeric_limits<std::int32_t>::max();
  }
  bool is_plain() const { return is_column_major() || transposed().is_column_major(); }
};

/// Free axis by depth.
std::optional<Matrix> matrix_of(const ContractionStep::Factor& factor) {
  if (factor.batch.shape.size() > 1 || factor.free.shape.size() > 1 || factor.depth.shape.size() > 1)
    return {};
  const Matrix matrix = {factor.buffer,          factor.offset,          factor.batch.strides[0],
                         factor.free.size(),     factor.free.strides[0], factor.depth.size(),
                         factor.depth.strides[0]};
  return matrix.is_plain() ? std::optional(matrix) : std::nullopt;
}

/// The factors and the result of `result = first @ second`, transposed if need be to make the result
/// column-major.
std::optional<std::array<Matrix, 3>> matrices_of(const ContractionStep& step) {
  const std::vector<Instruction>& instructions = step.epilogue.instructions;
  const std::optional<Matrix> a = matrix_of(step.a);
  const std::optional<Matrix> b = matrix_of(step.b);
  if (!a || !b || instructions.size() != 2 || instructions[1].dtype != step.dtype) return {};
  const auto& [buffer, strides, offset] = step.epilogue.accesses[instructions[1].access];
  const Matrix result = {buffer, offset, strides[0], step.rows(), strides[1], step.columns(), strides[2]};
  if (result.transposed().is_column_major()) return {{*b, a->transposed(), result.transposed()}};
  if (result.is_column_major()) return {{*a, b->transposed(), result}};
  return {};
}

void check_library(int status) {
  if (status != 0) fail("cuBLASLt failed with status {}", status);
}

template <class Value>
void set(int (*setter)(Handle, int, const void*, std::size_t), const Owned& object, int attribute,
         Value value) {
  check_library(setter(object.get(), attribute, &value, sizeof value));
}

template <class Create, class... Arguments>
Owned create(Create function, int (*destroy)(Handle), Arguments... arguments) {
  Handle handle = nullptr;
  check_library(function(&handle, arguments...));
  return {handle, destroy};
}

/// One for each GPU, which must be current. Any thread may use it.
Handle library_handle(const Gpu& gpu) {
  static std::mutex mutex;
  static auto* const handles = new std::map<const Gpu*, Handle>;
  const std::scoped_lock lock(mutex);
  Handle& handle = (*handles)[&gpu];
  if (handle == nullptr) check_library(cublaslt_api().cublasLtCreate(&handle));
  return handle;
}

int element_code(DType dtype) {
  if (is_half(dtype)) return dtype == f16 ? code::real_f16 : code::real_bf16;
  return dtype == f32 ? code::real_f32 : code::real_f64;
}

int compute_code(DType dtype, bool allow_tf32) {
  if (dtype == f64) return code::compute_f64;
  return dtype == f32 && allow_tf32 ? code::compute_tf32 : code::compute_f32;
}

}  // namespace

bool suits_library(const ContractionStep& step) {
  // The library has tensor cores for the 16-bit types, so it wins sooner there.
  const double least_products = is_half(step.dtype) ? 0x1p24 : 0x1p26;
  constexpr int64_t max_batches = 65535;
  return static_cast<double>(step.epilogue.rows()) * static_cast<double>(step.depth()) >= least_products &&
         step.batches() <= max_batches && matrix_of(step.a) && matrix_of(step.b);
}

bool is_library_product(const ContractionStep& step) { return suits_library(step) && matrices_of(step); }

int64_t library_workspace_bytes(const ContractionStep& step) {
  // Room to split the depth, which only a deep product with few results needs.
  constexpr int64_t mebibyte = 1 << 20;
  const int64_t results = step.epilogue.rows();
  const int64_t parts = results > mebibyte ? 0 : std::min<int64_t>(step.depth() / 512, 16);
  return std::clamp(parts * results * bytes_in(f32), mebibyte, 16 * mebibyte);
}

LibraryProduct::LibraryProduct(const Gpu& gpu, const ContractionStep& step, int scratch, bool allow_tf32)
    : library_(library_handle(gpu)),
      dtype_(step.dtype),
      workspace_bytes_(scratch < 0 ? 0 : library_workspace_bytes(step)),
      operation_(create(cublaslt_api().cublasLtMatmulDescCreate, cublaslt_api().cublasLtMatmulDescDestroy,
                        compute_code(dtype_, allow_tf32), element_code(compute_type(dtype_)))) {
  const CublasLtApi& api = cublaslt_api();
  const Owned preference = create(api.cublasLtMatmulPreferenceCreate, api.cublasLtMatmulPreferenceDestroy);
  const auto prefer = [&](int attribute, auto value) {
    set(api.cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
  };
  prefer(code::max_workspace_bytes, workspace_bytes_);
  prefer(code::reduction_schemes, code::reduce_in_compute_type);

  const std::array<Matrix, 3> matrices = matrices_of(step).value();
  for (int operand = 0; operand < 3; ++operand) {
    const bool is_transposed = !matrices[operand].is_column_major();
    const Matrix stored = is_transposed ? matrices[operand].transposed() : matrices[operand];
    if (is_transposed) set(api.cublasLtMatmulDescSetAttribute, operation_, code::transpose_a + operand, 1);
    const Owned& layout = layouts_.emplace_back(
        create(api.cublasLtMatrixLayoutCreate, api.cublasLtMatrixLayoutDestroy, element_code(dtype_),
               stored.rows, stored.columns, stored.leading_dimension()));
    words_[operand] = Word::address(stored.buffer, dtype_, stored.offset);
    int64_t alignment = std::gcd(vector_bytes, words_[operand].value);
    if (step.batches() > 1) {
      set(api.cublasLtMatrixLayoutSetAttribute, layout, code::batch_count, static_cast<int>(step.batches()));
      set(api.cublasLtMatrixLayoutSetAttribute, layout, code::batch_stride, stored.batch_stride);
      alignment = std::gcd(alignment, stored.batch_stride * bytes_in(dtype_));
    }
    prefer(code::alignment_of_a + operand, static_cast<int>(alignment));
    if (operand == 2) prefer(code::alignment_of_d, static_cast<int>(alignment));
  }
  words_[3] = Word::address(scratch, u8);

  int found = 0;
  const int status = api.cublasLtMatmulAlgoGetHeuristic(
      library_, operation_.get(), layouts_[0].get(), layouts_[1].get(), layouts_[2].get(), layouts_[2].get(),
      preference.get(), 1, &choice_, &found);
  is_supported_ = status == 0 && found > 0;
}

void LibraryProduct::start(const Addresses& addresses, Handle stream) const {
  const auto pointer = [&](int word) { return std::bit_cast<void*>(words_[word].resolve(addresses)); };
  double one = 0;
  const double zero = 0;
  store_scalar(1.0, compute_type(dtype_), &one);
  check_library(cublaslt_api().cublasLtMatmul(
      library_, operation_.get(), &one, pointer(0), layouts_[0].get(), pointer(1), layouts_[1].get(), &zero,
      pointer(2), layouts_[2].get(), pointer(2), layouts_[2].get(), choice_.algorithm.data(), pointer(3),
      workspace_bytes_, stream));
}

}  // namespace plait::detail::cuda
