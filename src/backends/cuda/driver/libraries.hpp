#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

// The few entry points of NVIDIA's libraries that Plait calls, declared here so that it builds with no
// toolkit. Each returns 0 on success. A test compares them with the real headers.
namespace plait::detail::cuda {

/// Any of NVIDIA's opaque objects.
using Handle = void*;

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
struct KernelNode {
  Handle function = nullptr;
  std::array<unsigned, 3> grid = {1, 1, 1};
  std::array<unsigned, 3> block = {1, 1, 1};
  unsigned shared_bytes = 0;
  void** parameters = nullptr;
  void** extra = nullptr;
  Handle kernel = nullptr;
  Handle context = nullptr;
};

/// `CUlaunchAttributeValue`.
struct alignas(8) LaunchAttribute {
  int value = 0;
  std::array<int, 15> padding = {};
};

/// `CUgraphEdgeData`.
struct GraphEdge {
  unsigned char from_port = 0;
  unsigned char to_port = 0;
  unsigned char type = 0;
  std::array<unsigned char, 5> reserved = {};
};

/// `cublasLtMatmulHeuristicResult_t`.
struct MatmulChoice {
  std::array<std::uint64_t, 8> algorithm;
  std::size_t workspace_bytes;
  int state;
  float waves;
  std::array<int, 4> reserved;
};

// X(our name, NVIDIA's name, value)
#define PLAIT_CUDA_CONSTANTS(X)                                                    \
  X(out_of_memory, CUDA_ERROR_OUT_OF_MEMORY, 2)                                    \
  X(processor_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                 \
  X(capability_major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)            \
  X(capability_minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)            \
  X(block_shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97) \
  X(shared_memory_share, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 9)    \
  X(max_dynamic_shared_bytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)  \
  X(cooperative_launch, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 2)                        \
  X(non_blocking_stream, CU_STREAM_NON_BLOCKING, 1)                                \
  X(relaxed_capture, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                            \
  X(mapped_host_memory, CU_MEMHOSTALLOC_DEVICEMAP, 2)                              \
  X(portable_host_memory, CU_MEMHOSTALLOC_PORTABLE, 1)                             \
  X(memory_type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                              \
  X(early_port, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 1)                         \
  X(early_edge, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, 1)                          \
  X(tile_of_u16, CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                \
  X(tile_swizzle, CU_TENSOR_MAP_SWIZZLE_128B, 3)                                   \
  X(tile_promotion, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, 3)                         \
  X(real_f32, CUDA_R_32F, 0)                                                       \
  X(real_f64, CUDA_R_64F, 1)                                                       \
  X(real_f16, CUDA_R_16F, 2)                                                       \
  X(real_bf16, CUDA_R_16BF, 14)                                                    \
  X(compute_f32, CUBLAS_COMPUTE_32F, 68)                                           \
  X(compute_f64, CUBLAS_COMPUTE_64F, 70)                                           \
  X(compute_tf32, CUBLAS_COMPUTE_32F_FAST_TF32, 77)                                \
  X(transpose_a, CUBLASLT_MATMUL_DESC_TRANSA, 3)                                   \
  X(transpose_b, CUBLASLT_MATMUL_DESC_TRANSB, 4)                                   \
  X(epilogue, CUBLASLT_MATMUL_DESC_EPILOGUE, 7)                                    \
  X(bias_address, CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8)                            \
  X(no_epilogue, CUBLASLT_EPILOGUE_DEFAULT, 1)                                     \
  X(relu_epilogue, CUBLASLT_EPILOGUE_RELU, 2)                                      \
  X(bias_epilogue, CUBLASLT_EPILOGUE_BIAS, 4)                                      \
  X(gelu_epilogue, CUBLASLT_EPILOGUE_GELU, 32)                                     \
  X(batch_count, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5)                            \
  X(batch_stride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6)                  \
  X(max_workspace_bytes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1)              \
  X(reduction_schemes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3)              \
  X(alignment_of_a, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5)                 \
  X(alignment_of_b, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6)                 \
  X(alignment_of_c, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7)                 \
  X(alignment_of_d, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)                 \
  X(reduce_in_result_type, CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE, 4)               \
  X(reduce_in_compute_type, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2)             \
  X(fft_forward, CUFFT_FORWARD, -1)                                                \
  X(fft_inverse, CUFFT_INVERSE, 1)                                                 \
  X(fft_of_f32, CUFFT_C2C, 0x29)                                                   \
  X(fft_from_f32, CUFFT_R2C, 0x2a)                                                 \
  X(fft_to_f32, CUFFT_C2R, 0x2c)                                                   \
  X(fft_of_f64, CUFFT_Z2Z, 0x69)                                                   \
  X(fft_from_f64, CUFFT_D2Z, 0x6a)                                                 \
  X(fft_to_f64, CUFFT_Z2D, 0x6c)

// X(symbol, parameter types...)
#define PLAIT_CUDA_DRIVER_FUNCTIONS(X)                                                                    \
  X(cuInit, unsigned)                                                                                     \
  X(cuDriverGetVersion, int*)                                                                             \
  X(cuGetErrorString, int, const char**)                                                                  \
  X(cuDeviceGetCount, int*)                                                                               \
  X(cuDeviceGet, int*, int)                                                                               \
  X(cuDeviceGetName, char*, int, int)                                                                     \
  X(cuDeviceGetAttribute, int*, int, int)                                                                 \
  X(cuDeviceTotalMem_v2, std::size_t*, int)                                                               \
  X(cuDevicePrimaryCtxRetain, Handle*, int)                                                               \
  X(cuCtxPushCurrent_v2, Handle)                                                                          \
  X(cuCtxPopCurrent_v2, Handle*)                                                                          \
  X(cuMemAlloc_v2, std::byte**, std::size_t)                                                              \
  X(cuMemFree_v2, std::byte*)                                                                             \
  X(cuMemHostAlloc, void**, std::size_t, unsigned)                                                        \
  X(cuMemFreeHost, void*)                                                                                 \
  X(cuPointerGetAttributes, unsigned, int*, void**, const void*)                                          \
  X(cuMemcpyAsync, void*, const void*, std::size_t, Handle)                                               \
  X(cuMemsetD8Async, void*, unsigned char, std::size_t, Handle)                                           \
  X(cuMemsetD2D8Async, void*, std::size_t, unsigned char, std::size_t, std::size_t, Handle)               \
  X(cuModuleLoadData, Handle*, const void*)                                                               \
  X(cuModuleGetFunction, Handle*, Handle, const char*)                                                    \
  X(cuFuncSetAttribute, Handle, int, int)                                                                 \
  X(cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, \
    void**, void**)                                                                                       \
  X(cuTensorMapEncodeTiled, void*, int, unsigned, void*, const std::int64_t*, const std::int64_t*,        \
    const unsigned*, const unsigned*, int, int, int, int)                                                 \
  X(cuStreamCreate, Handle*, unsigned)                                                                    \
  X(cuStreamDestroy_v2, Handle)                                                                           \
  X(cuStreamSynchronize, Handle)                                                                          \
  X(cuStreamBeginCapture_v2, Handle, int)                                                                 \
  X(cuStreamEndCapture, Handle, Handle*)                                                                  \
  X(cuGraphCreate, Handle*, unsigned)                                                                     \
  X(cuGraphDestroy, Handle)                                                                               \
  X(cuGraphAddKernelNode_v2, Handle*, Handle, const Handle*, std::size_t, const KernelNode*)              \
  X(cuGraphAddChildGraphNode, Handle*, Handle, const Handle*, std::size_t, Handle)                        \
  X(cuGraphAddDependencies_v2, Handle, const Handle*, const Handle*, const GraphEdge*, std::size_t)       \
  X(cuGraphKernelNodeSetAttribute, Handle, int, const LaunchAttribute*)                                   \
  X(cuGraphInstantiateWithFlags, Handle*, Handle, unsigned long long)                                     \
  X(cuGraphExecKernelNodeSetParams_v2, Handle, Handle, const KernelNode*)                                 \
  X(cuGraphExecChildGraphNodeSetParams, Handle, Handle, Handle)                                           \
  X(cuGraphExecDestroy, Handle)                                                                           \
  X(cuGraphLaunch, Handle, Handle)

#define PLAIT_NVRTC_FUNCTIONS(X)                                                                        \
  X(nvrtcVersion, int*, int*)                                                                           \
  X(nvrtcCreateProgram, Handle*, const char*, const char*, int, const char* const*, const char* const*) \
  X(nvrtcDestroyProgram, Handle*)                                                                       \
  X(nvrtcCompileProgram, Handle, int, const char* const*)                                               \
  X(nvrtcGetProgramLogSize, Handle, std::size_t*)                                                       \
  X(nvrtcGetProgramLog, Handle, char*)                                                                  \
  X(nvrtcGetCUBINSize, Handle, std::size_t*)                                                            \
  X(nvrtcGetCUBIN, Handle, char*)

#define PLAIT_CUBLASLT_FUNCTIONS(X)                                                                     \
  X(cublasLtCreate, Handle*)                                                                            \
  X(cublasLtMatmulDescCreate, Handle*, int, int)                                                        \
  X(cublasLtMatmulDescDestroy, Handle)                                                                  \
  X(cublasLtMatmulDescSetAttribute, Handle, int, const void*, std::size_t)                              \
  X(cublasLtMatrixLayoutCreate, Handle*, int, std::uint64_t, std::uint64_t, std::int64_t)               \
  X(cublasLtMatrixLayoutDestroy, Handle)                                                                \
  X(cublasLtMatrixLayoutSetAttribute, Handle, int, const void*, std::size_t)                            \
  X(cublasLtMatmulPreferenceCreate, Handle*)                                                            \
  X(cublasLtMatmulPreferenceDestroy, Handle)                                                            \
  X(cublasLtMatmulPreferenceSetAttribute, Handle, int, const void*, std::size_t)                        \
  X(cublasLtMatmulAlgoGetHeuristic, Handle, Handle, Handle, Handle, Handle, Handle, Handle, int,        \
    MatmulChoice*, int*)                                                                                \
  X(cublasLtMatmul, Handle, Handle, const void*, const void*, Handle, const void*, Handle, const void*, \
    const void*, Handle, void*, Handle, const void*, void*, std::size_t, Handle)

#define PLAIT_CUFFT_FUNCTIONS(X)                                                                            \
  X(cufftCreate, int*)                                                                                      \
  X(cufftDestroy, int)                                                                                      \
  X(cufftSetAutoAllocation, int, int)                                                                       \
  X(cufftMakePlanMany64, int, int, std::int64_t*, std::int64_t*, std::int64_t, std::int64_t, std::int64_t*, \
    std::int64_t, std::int64_t, int, std::int64_t, std::size_t*)                                            \
  X(cufftSetStream, int, Handle)                                                                            \
  X(cufftSetWorkArea, int, void*)                                                                           \
  X(cufftXtExec, int, void*, void*, int)

#define PLAIT_DEFINE_CONSTANT(name, original, value) inline constexpr int name = value;
#define PLAIT_DECLARE_FUNCTION(symbol, ...) int (*symbol)(__VA_ARGS__) = nullptr;

namespace code {
PLAIT_CUDA_CONSTANTS(PLAIT_DEFINE_CONSTANT)
}

struct DriverApi {
  PLAIT_CUDA_DRIVER_FUNCTIONS(PLAIT_DECLARE_FUNCTION)
};
struct NvrtcApi {
  PLAIT_NVRTC_FUNCTIONS(PLAIT_DECLARE_FUNCTION)
};
struct CublasLtApi {
  PLAIT_CUBLASLT_FUNCTIONS(PLAIT_DECLARE_FUNCTION)
};
struct CufftApi {
  PLAIT_CUFFT_FUNCTIONS(PLAIT_DECLARE_FUNCTION)
};

/// The places to look for a library: the loader's path, and then the toolkit's usual folder.
std::vector<std::string> places_of(std::string_view library, int version);

/// Each loads its library on first use, or throws an error that says why it cannot.
const DriverApi& driver_api();
const NvrtcApi& nvrtc_api();
const CublasLtApi& cublaslt_api();
/// Null if cuFFT is not installed.
const CufftApi* cufft_api();

/// Throws the driver's description of `status`, unless it is 0. `action` completes "could not".
void check(int status, const char* action);

}  // namespace plait::detail::cuda
