#pragma once

#include <cstdint>

// Three builds of each vector kernel are enough: AVX-512, AVX2 and the baseline, which on Arm is NEON.
// Highway's versions differ in which of their NEON targets that is. This header must come before Highway's.
#ifdef PLAIT_WITHOUT_AVX512
#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_BASELINE_NEON | HWY_EMU128 | HWY_SCALAR))
#else
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX3_DL | HWY_AVX2 | HWY_BASELINE_NEON | HWY_EMU128 | HWY_SCALAR))
#endif

namespace plait::detail::cpu {

enum class InstructionSet : std::uint8_t { baseline, avx2, avx512 };

/// The best that the processor has, or the lesser one named by `PLAIT_CPU_TARGET`.
InstructionSet instruction_set();
/// Sums of products of bytes in one instruction: VNNI or Arm's `sdot` for `quads`, and `smmla` too for
/// `matrices`.
enum class DotInstruction : std::uint8_t { none, quads, matrices };
DotInstruction dot_instruction();
/// Whether it is AVX-512 with VNNI and BF16, on a processor of AMD's. Only there is the gain known.
bool has_fast_bf16();
/// Whether the instruction set is AVX-512 with VPOPCNT.
bool has_vector_popcount();
/// Bytes in one core's first- and second-level data caches.
std::int64_t l1_bytes();
std::int64_t l2_bytes();

template <class Function>
Function for_instruction_set(Function avx512, Function avx2, Function baseline) {
  if (avx512 != nullptr && instruction_set() == InstructionSet::avx512) return avx512;
  return avx2 != nullptr && instruction_set() >= InstructionSet::avx2 ? avx2 : baseline;
}

}  // namespace plait::detail::cpu

/// The build of a Highway function that suits this machine. Highway's own dispatch is not used, because its
/// choice is shared with the host application.
#define PLAIT_SIMD_CHOICE(name)                                                                           \
  for_instruction_set<decltype(&HWY_STATIC_DISPATCH(name))>(HWY_CHOOSE_AVX3(name), HWY_CHOOSE_AVX2(name), \
                                                            &HWY_STATIC_DISPATCH(name))
