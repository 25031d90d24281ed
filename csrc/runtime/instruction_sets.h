// Detects the CPU's instruction sets, both at run time and for the build's `native` choice.
#pragma once

#include <sys/auxv.h>

#include <string>
#include <vector>

namespace piton {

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
  if (vnni && __builtin_cpu_supports("avx512bf16")) sets.push_back("avx512_bf16");
  if (vnni) sets.push_back("avx512_vnni");
  if (avx512) sets.push_back("avx512");
  if (avx2) sets.push_back("avx2");
#elif defined(__aarch64__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (dot && getauxval(AT_HWCAP2) & HWCAP2_BF16) sets.push_back("neon_bf16");
  if (dot) sets.push_back("neon_dot");
  sets.push_back("neon");
#endif
  sets.push_back("portable");
  return sets;
}

}  // namespace piton
