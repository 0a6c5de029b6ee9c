#include "backends/cpu/support/machine.hpp"

#include <hwy/targets.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <array>

#include "core/process/made_once.hpp"
#include "core/system/system.hpp"
#include "core/text.hpp"

namespace plait::detail::cpu {
namespace {

static_assert(!HWY_ARCH_ARM_A64 || (HWY_STATIC_TARGET & HWY_BASELINE_NEON) != 0, "the kernels must use NEON");

/// The most that each value of `PLAIT_CPU_TARGET` allows.
struct Ceiling {
  std::string_view name;
  InstructionSet vectors;
  DotInstruction dot;
};
constexpr auto ceilings = std::to_array<Ceiling>({
    {"avx512", InstructionSet::avx512, DotInstruction::matrices},
    {"avx512bw", InstructionSet::avx512, DotInstruction::none},
    {"avxvnni", InstructionSet::avx2, DotInstruction::quads},
    {"avx2", InstructionSet::avx2, DotInstruction::none},
    {"sdot", InstructionSet::baseline, DotInstruction::quads},
    {"baseline", InstructionSet::baseline, DotInstruction::none},
});

Ceiling chosen_ceiling() {
  const std::string name = system::environment("PLAIT_CPU_TARGET").value_or("avx512");
  const auto* found = std::ranges::find(ceilings, name, &Ceiling::name);
  if (found == ceilings.end())
    fail("PLAIT_CPU_TARGET is {}: expected avx512, avx512bw, avxvnni, avx2, sdot or baseline", quote(name));
  return *found;
}

InstructionSet best_instruction_set() {
  using enum InstructionSet;
  const std::int64_t supported = hwy::SupportedTargets() & ~HWY_DISABLED_TARGETS;
  return (supported & HWY_AVX3) != 0 ? avx512 : (supported & HWY_AVX2) != 0 ? avx2 : baseline;
}

DotInstruction best_dot_instruction() {
#if defined(__x86_64__)
  // VNNI has one flag for AVX-512, and another for AVX2.
  const bool is_wide = instruction_set() == InstructionSet::avx512;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, is_wide ? 0 : 1, &eax, &ebx, &ecx, &edx);
  if (instruction_set() != InstructionSet::baseline && ((is_wide ? ecx >> 11 : eax >> 4) & 1) != 0)
    return DotInstruction::quads;
#else
  if (const system::ArmFeatures arm = system::arm_features(); arm.has_sdot)
    return arm.has_i8mm ? DotInstruction::matrices : DotInstruction::quads;
#endif
  return DotInstruction::none;
}

}  // namespace

InstructionSet instruction_set() {
  return made_once([] { return std::min(best_instruction_set(), chosen_ceiling().vectors); });
}

DotInstruction dot_instruction() {
  return made_once([] { return std::min(best_dot_instruction(), chosen_ceiling().dot); });
}

bool has_fast_bf16() {
#if defined(__x86_64__)
  unsigned eax = 0, vendor = 0, unused = 0;
  __get_cpuid(0, &eax, &vendor, &unused, &unused);
  __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
  return instruction_set() == InstructionSet::avx512 && dot_instruction() != DotInstruction::none &&
         vendor == signature_AMD_ebx && (eax >> 5 & 1) != 0;
#else
  return false;
#endif
}

bool has_vector_popcount() {
  return made_once([] {
    return instruction_set() == InstructionSet::avx512 && (hwy::SupportedTargets() & HWY_AVX3_DL) != 0;
  });
}

std::int64_t l1_bytes() {
  return made_once([] { return std::clamp<std::int64_t>(system::cache_bytes(1), 32 << 10, 128 << 10); });
}

std::int64_t l2_bytes() {
  return made_once([] { return std::clamp<std::int64_t>(system::cache_bytes(2), 256 << 10, 2 << 20); });
}

}  // namespace plait::detail::cpu
