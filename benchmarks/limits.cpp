// Loops that measure one core's peak FLOP rate and memory read bandwidth. They share no code with
// Piton's kernels, and machine.py compiles them for the CPU that it runs on.
#include <cstdint>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64, kSums = 24;
#elif defined(__AVX__)
constexpr int kBytes = 32, kSums = 12;
#else
constexpr int kBytes = 16, kSums = 12;
#endif

using Floats [[gnu::vector_size(kBytes)]] = float;
using Words [[gnu::vector_size(kBytes)]] = uint64_t;

volatile float float_sink = 0.5f;
volatile uint64_t word_sink;

}  // namespace

// Runs multiply-adds in registers, and returns the number of floating-point operations.
extern "C" double multiply(int64_t rounds) {
  Floats sums[kSums], factor = Floats{} + float_sink;
  for (Floats& sum : sums) sum = Floats{} + float_sink;
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Floats& sum : sums) {
#if defined(__AVX512BF16__)
      sum = _mm512_dpbf16_ps(sum, __m512bh(factor), __m512bh(factor));
#else
      sum = sum * factor + factor;
#endif
    }
  }
  for (Floats sum : sums) factor += sum;
  float total = 0;
  for (int lane = 0; lane < kBytes / 4; ++lane) total += factor[lane];
  word_sink = total > 0;
#if defined(__AVX512BF16__)
  return 1.0 * rounds * kSums * kBytes;
#else
  return 0.5 * rounds * kSums * kBytes;
#endif
}

// Reads the buffer as `streams` interleaved streams. If `ahead` is not 0, each stream prefetches
// that many bytes ahead.
extern "C" void read_through(const char* bytes, int64_t size, int streams, int ahead) {
  constexpr int kStep = 256;
  const int64_t run = size / streams / kStep * kStep;
  Words seen{};
  for (int64_t at = 0; at < run; at += kStep) {
    for (const char* from = bytes + at; from < bytes + streams * run; from += run) {
      for (int line = 0; ahead && line < kStep; line += 64) __builtin_prefetch(from + ahead + line);
      for (int i = 0; i < kStep / kBytes; ++i) seen ^= reinterpret_cast<const Words*>(from)[i];
    }
  }
  for (int lane = 0; lane < kBytes / 8; ++lane) word_sink = seen[lane];
}
