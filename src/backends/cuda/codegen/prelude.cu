// What every kernel starts with. NVRTC has no standard headers, so the types are our own.
// The kernel defines `Index`, as a signed integer of 32 or 64 bits.
#pragma once

#include "numbers.cu"
#include "scalar_ops.cu"

#define UNROLL _Pragma("unroll")

constexpr int warp_size = 32;
constexpr u32 all_lanes = 0xffffffffu;

template <class T>
constexpr T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T greatest(T a, T b) {
  return a > b ? a : b;
}

/// A brief kernel calls this before its wait, or the next would not be ready when it ends.
inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// From Hopper on, a kernel may start before those that it depends on have ended, which hides its launch. It
/// must call this before it touches what they do, and that lets the next kernel start in turn.
inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  let_next_kernel_start();
}

/// A length that is divided by often, with the multiplier that stands in for the division.
struct Divisor {
  i64 length;
  u32 multiplier;
  u32 shift;

  /// Returns the remainder and leaves the quotient in `value`, which is not negative.
  Index split(Index& value) const {
    const Index whole = value;
    if constexpr (sizeof(Index) == 4) {
      value = (__umulhi(whole, multiplier) + u32(whole)) >> shift;
    } else {
      value = u64(whole) / u64(length);
    }
    return whole - value * Index(length);
  }
};

/// Neighbouring elements that move as vectors.
template <class T, int count>
struct alignas(sizeof(T) * count < 16 ? sizeof(T) * count : 16) Pack {
  T lanes[count];
};

/// Copying as built-in vectors keeps the compiler from splitting a pack into its elements.
template <class T, int count>
using Vectors = Choose<sizeof(T) * count >= 16, Pack<uint4, (sizeof(T) * count + 15) / 16>,
                       Unsigned<least<int>(sizeof(T) * count, 8)>>;

template <int count, class T>
Pack<T, count> load(const T* first) {
  return bit_cast<Pack<T, count>>(*reinterpret_cast<const Vectors<T, count>*>(first));
}

template <int count, class T>
Pack<T, count> load(const T* first, Index stride) {
  Pack<T, count> pack;
  UNROLL for (int lane = 0; lane < count; ++lane) pack.lanes[lane] = first[lane * stride];
  return pack;
}

template <class T, int count>
void store(T* first, const Pack<T, count>& pack) {
  *reinterpret_cast<Vectors<T, count>*>(first) = bit_cast<Vectors<T, count>>(pack);
}

/// Two neighbouring 16-bit elements, which one instruction handles. It rounds as `f32` and a conversion
/// would.
template <class Half>
struct Pair {
  u32 bits;

  Pair add(Pair other) const { return fma(bits, one, other.bits); }
  Pair subtract(Pair other) const { return fma(other.bits, one | signs, bits); }
  Pair multiply(Pair other) const { return fma(bits, other.bits, signs); }
  Pair maximum(Pair other) const {
    if constexpr (is_same<Half, f16>) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(other.bits) : "r"(bits));
    if constexpr (is_same<Half, bf16>) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(other.bits) : "r"(bits));
    return other;
  }

 private:
  static constexpr u32 one = is_same<Half, f16> ? 0x3c003c00 : 0x3f803f80, signs = 0x80008000;

  static Pair fma(u32 a, u32 b, u32 c) {
    if constexpr (is_same<Half, f16>) asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    if constexpr (is_same<Half, bf16>) asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return {c};
  }
};

template <class Half, int count>
Pair<Half> pair_at(const Pack<Half, count>& pack, int lane) {
  return {bit_cast<Pack<u32, count / 2>>(pack).lanes[lane / 2]};
}

template <class Half, int count>
void set_pair(Pack<Half, count>& pack, int lane, Pair<Half> pair) {
  pack.lanes[lane] = {u16(pair.bits)};
  pack.lanes[lane + 1] = {u16(pair.bits >> 16)};
}

template <int count>
struct Words {
  i64 words[count];
};

template <class T>
T* global_pointer(i64 address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

/// The last position whose entry is at most `value`, in a sorted list whose length is a power of two.
template <int length>
int last_not_above(const i64* sorted, u32 value) {
  int position = 0;
  UNROLL for (int step = length / 2; step > 0; step /= 2) {
    if (u32(sorted[position + step]) <= value) position += step;
  }
  return position;
}

/// The first check of a run to fail. It is in host memory, so that a good run copies nothing back.
struct Failure {
  i64 check;
  i64 index;
};

/// In device memory, where later kernels can test it cheaply.
struct Status {
  Failure* failure;
  u32 failed;

  void report(i64 check, i64 index) {
    if (atomicExch(&failed, 1u) == 0) *failure = {check, index};
  }
};

inline i64 checked_index(i64 index, Status* status, i64 check, i64 lowest, i64 limit, bool& failed) {
  if (index >= lowest && index < limit) return index < 0 ? index + limit : index;
  status->report(check, index);
  failed = true;
  return 0;
}

/// A barrier for the block's first `threads`.
template <int threads>
void meet_threads() {
  asm volatile("bar.sync 0, %0;" ::"n"(threads) : "memory");
}

/// Folds the values of `count` threads that are `stride` apart, and gives each of them the result. Every one
/// of the block's first `threads` must call it.
template <int stride, int count, int threads, class T, class Fold>
T fold_threads(T value, Fold fold) {
  constexpr int span = stride * count;
  UNROLL for (int distance = stride; distance < least(span, warp_size); distance *= 2) {
    value = fold(value, __shfl_xor_sync(all_lanes, value, distance));
  }
  constexpr int step = greatest(stride, warp_size);
  if constexpr (span > step) {
    __shared__ T partial[threads];
    partial[threadIdx.x] = value;
    meet_threads<threads>();
    const T* own = partial + threadIdx.x / span * span + threadIdx.x % stride;
    value = own[0];
    UNROLL for (int other = step; other < span; other += step) value = fold(value, own[other]);
    meet_threads<threads>();
  }
  return value;
}

/// The same for each of several values, in a block of `stride * count` threads.
template <int stride, int count, class T, int lanes, class Fold>
void fold_lanes(T (&values)[lanes], Fold fold) {
  constexpr int step = greatest(stride, warp_size), groups = stride * count / step;
  UNROLL for (T& value : values) value = fold_threads<stride, step / stride, step>(value, fold);
  if constexpr (groups > 1) {
    __shared__ T partial[groups][lanes][stride];
    const int slot = threadIdx.x % stride;
    UNROLL for (int lane = 0; lane < lanes; ++lane) {
      if (threadIdx.x % step < stride) partial[threadIdx.x / step][lane][slot] = values[lane];
    }
    __syncthreads();
    UNROLL for (int lane = 0; lane < lanes; ++lane) {
      values[lane] = partial[0][lane][slot];
      UNROLL for (int i = 1; i < groups; ++i) values[lane] = fold(values[lane], partial[i][lane][slot]);
    }
    __syncthreads();
  }
}

/// Keeps the compiler from putting off the loads of a weight until after a wait.
template <class T>
const T* in_order(const T* weight) {
  asm volatile("" : "+l"(weight));
  return weight;
}

/// Starts to bring a line into the second-level cache. Earlier kernels may still write it.
inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// The same place in the shared memory of another block of the cluster.
template <class T>
T* in_block(T* own, int block) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
  return own;
}

inline void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/// Folds one value from each block of a cluster, and gives every thread the result.
template <int blocks, class T, class Fold>
T fold_cluster(T value, Fold fold) {
  __shared__ T own;
  if (threadIdx.x == 0) own = value;
  meet_cluster();
  UNROLL for (int block = 0; block < blocks; ++block) {
    const T* const theirs = in_block(&own, block);
    value = block == 0 ? *theirs : fold(value, *theirs);
  }
  meet_cluster();
  return value;
}
