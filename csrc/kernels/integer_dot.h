// Dot products of unsigned weights of up to 8 bits with int8 activations, by the best instructions
// that each instruction set has.
#pragma once

#include "kernels/simd.h"

namespace piton::PITON_ISA {

// In each word, the two products of signed 16-bit halves, summed.
PITON_INLINE Words dot_halves(Words a, Words b) {
#if defined(__AVX512F__)
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(PITON_NEON)
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return Words(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  return Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16)) +
         Words((Ints(a) >> 16) * (Ints(b) >> 16));
#endif
}

// In assembly, for the same reason as accumulated() in simd.h.
#if defined(__AVX2__)
#define PITON_ACCUMULATE(multiply, add, sum, a, b)          \
  Words product;                                            \
  asm volatile(multiply " %3, %2, %1\n\t" add " %1, %0, %0" \
               : "+v"(sum), "=&v"(product)                  \
               : "v"(a), "v"(b))
#endif

PITON_INLINE Words add_dot_halves(Words sum, Words a, Words b) {
#if defined(__AVX2__)
  PITON_ACCUMULATE("vpmaddwd", "vpaddd", sum, a, b);
#else
  sum += dot_halves(a, b);
#endif
  return sum;
}

// Adds two products of weights of up to 7 bits with signed bytes to each 16-bit half.
PITON_INLINE Words add_dot_bytes(Words sum, Words qweight, Words x) {
#if defined(__AVX2__)
  PITON_ACCUMULATE("vpmaddubsw", "vpaddw", sum, qweight, x);
#elif defined(PITON_NEON)
  const int8x16_t a = int8x16_t(qweight), b = int8x16_t(x);
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  sum = Words(Shorts(sum) + Shorts(pairs));
#else
  using Signed [[gnu::vector_size(4 * kLanes)]] = int16_t;
  sum = Words(Shorts(sum) + (Shorts(qweight) & 0xff) * Shorts(Signed(Shorts(x) << 8) >> 8) +
              (Shorts(qweight) >> 8) * Shorts(Signed(x) >> 8));
#endif
  return sum;
}

// x & kMask. With only 16 registers, a tile has none to spare for the mask.
template <uint32_t kMask>
PITON_INLINE Words masked(Words x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  static constexpr Words kMasks = kMask + Words{};
  asm volatile("vpand %1, %0, %0" : "+x"(x) : "m"(kMasks));
  return x;
#else
  return x & kMask;
#endif
}

// kHasByteDot: whether one instruction adds four products of bytes to a word. Arm's instruction
// takes only signed weights.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasByteDot = true, kSignedWeights = false;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasByteDot = true, kSignedWeights = true;
#else
constexpr bool kHasByteDot = false, kSignedWeights = false;
#endif

// 0, 2, 1, 3, 4, 6, ...
constexpr int evens_first(int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2; }

// A step's word of weights is split into parts, each of which multiplies one word of activations.
// The weights have kBits bits: 4, 7 or 8. Without a byte dot product, 8-bit weights take 16-bit
// activations, since AVX2's byte multiply would saturate, and 4-bit products are summed in 16-bit
// halves. The halves may wrap on the way, but end within their range.
template <int kBits>
struct IntegerDot {
  static constexpr bool kWidened = kBits == 8 && !kHasByteDot,
                        kInHalves = kBits == 4 && !kHasByteDot;
  static constexpr bool kFlipsSign = kBits == 8 && kSignedWeights;
  // Of a word of bytes, and of a word that is full of weights.
  static constexpr int kByteParts = kWidened ? 2 : 1, kParts = kBits == 4 ? 2 : kByteParts;
  using Element = std::conditional_t<kWidened, int16_t, int8_t>;

  PITON_INLINE static Words part(Words qweight, int index) {
    if (kBits == 4) return masked<0x0f0f0f0f>(Words(Shorts(qweight) >> 4 * index));
    return byte_part(qweight, index);
  }

  PITON_INLINE static Words byte_part(Words bytes, int index) {
    if (kWidened) return index == 0 ? masked<0x00ff00ff>(bytes) : Words(Shorts(bytes) >> 8);
    return kFlipsSign ? bytes ^ 0x80808080 : bytes;
  }

  // Stores activations in the order in which the parts multiply them.
  PITON_INLINE static void arrange(Element* to, Ints x) {
    store(to, kWidened ? permute<evens_first>(x) : x);
  }

  // Returns an accumulator's initial value, which cancels the `bias` that packing added to the
  // weights. `totals` holds the sums of the activations, lane by lane.
  PITON_INLINE static uint32_t start(Ints totals, uint32_t bias) {
    if (kFlipsSign) return 0;
    const uint32_t all = -bias * sum_of(totals);
    if (!kInHalves) return all;
    const uint32_t high = -bias * sum_of((lanes() & 2) ? totals : 0);
    return ((all - high) & 0xffff) | high << 16;
  }

  PITON_INLINE static Words add(Words sum, Words part, Words x) {
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(part), "v"(x));
    return sum;
#elif defined(__AVXVNNI__)
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(part), "x"(x));
    return sum;
#elif defined(__ARM_FEATURE_DOTPROD)
    return Words(vdotq_s32(int32x4_t(sum), int8x16_t(part), int8x16_t(x)));
#else
    if (kBits == 7)
      return add_dot_halves(sum, add_dot_bytes(Words{}, part, x), 0x00010001 + Words{});
    return kInHalves ? add_dot_bytes(sum, part, x) : add_dot_halves(sum, part, x);
#endif
  }

  PITON_INLINE static Floats total(Words sum) {
    return to_floats(Ints(kInHalves ? dot_halves(sum, 0x00010001 + Words{}) : sum));
  }
};

}  // namespace piton::PITON_ISA
