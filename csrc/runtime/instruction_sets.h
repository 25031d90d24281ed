// Detects the CPU's instruction sets, both at run time and for the build's `native` choice.
#pragma once

#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <array>
#include <string>
#include <vector>

namespace piton {

#if defined(__x86_64__)
// Returns CPUID's leaf 7, which has features that older compilers have no name for.
inline std::array<unsigned, 4> extended_features(unsigned subleaf) {
  std::array<unsigned, 4> r{};
  __get_cpuid_count(7, subleaf, &r[0], &r[1], &r[2], &r[3]);
  return r;
}

// Linux ends a process that uses the tiles without having asked for their state to be saved. It
// refuses before 5.16, and if a signal stack is too small for that state. All threads get the
// permission, and a fork inherits it. See Linux's Documentation/arch/x86/xstate.rst.
inline bool has_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return (extended_features(0)[3] & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// The instruction sets that this CPU can run, fastest first, whether or not they were built.
inline std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> sets;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("f16c");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  if (bf16 && has_amx()) sets.push_back("amx");
  if (bf16) sets.push_back("avx512_bf16");
  if (vnni) sets.push_back("avx512_vnni");
  if (avx512) sets.push_back("avx512");
  if (avx2 && extended_features(1)[0] & 1 << 4) sets.push_back("avx_vnni");
  if (avx2) sets.push_back("avx2");
#elif defined(__aarch64__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  const bool bf16 = dot && getauxval(AT_HWCAP2) & HWCAP2_BF16;
  if (bf16 && getauxval(AT_HWCAP2) & HWCAP2_I8MM) sets.push_back("neon_i8mm");
  if (bf16) sets.push_back("neon_bf16");
  if (dot) sets.push_back("neon_dot");
  sets.push_back("neon");
#endif
  sets.push_back("portable");
  return sets;
}

}  // namespace piton
