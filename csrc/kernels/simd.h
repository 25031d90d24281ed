// The SIMD vector types that the kernels are written over. Each source in this folder is compiled
// once for each instruction set, into the namespace PITON_ISA.
//
// The build forbids the compiler to contract arithmetic, so every fused multiply-add is an explicit
// fma() and all instantiations of a kernel round alike.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(PITON_NEON)
#include <arm_neon.h>
#endif

#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <utility>

#include "weights/panel.h"

#define PITON_INLINE [[gnu::always_inline]] inline
#define PITON_UNROLL _Pragma("GCC unroll 16")

namespace piton::PITON_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using Halves [[gnu::vector_size(2 * kLanes)]] = uint16_t;
using Shorts [[gnu::vector_size(4 * kLanes)]] = uint16_t;
using Quarters [[gnu::vector_size(kLanes)]] = int8_t;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Used instead of memcpy, which GCC treats as a move of integers. GCC would then keep a tile's
// accumulators in both types.
template <class Value>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  Value value;
};

template <class Value>
PITON_INLINE Value read(const void* from) {
  return static_cast<const Unaligned<Value>*>(from)->value;
}

template <class Value>
PITON_INLINE void write(void* to, Value value) {
  static_cast<Unaligned<Value>*>(to)->value = value;
}

// The address may lie outside any allocation.
PITON_INLINE void prefetch_at(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

// Prefetches `size` bytes from there, into the L1 cache or with a `kLocality` of 2 into the L2.
template <int kLocality = 3>
PITON_INLINE void prefetch_bytes(const void* base, int64_t offset, int64_t size) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(base) + offset;
  for (int64_t at = 0; at < size; at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, kLocality);
  }
}

// Subtracting zero keeps every value, -0 too, and so compiles to the broadcast alone.
PITON_INLINE Floats splat(float value) { return value - Floats{}; }

// 0, 1, 2, ...
PITON_INLINE Ints lanes() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Ints{kLane...};
  }(std::make_integer_sequence<int, kLanes>());
}

PITON_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

PITON_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(PITON_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// sum + a * b, in the register that holds the sum. With only 16 registers, the compiler's own
// choice of instruction moves the sums of a tile about, and spills some.
PITON_INLINE Floats accumulated(Floats sum, Floats a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return fma(a, b, sum);
#endif
}

// max() and min() return b if either operand is NaN.
PITON_INLINE Floats max(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
PITON_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

// Lane i takes x[from(i)].
template <auto kFrom, class Vector>
PITON_INLINE Vector permute(Vector x) {
  return [=]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(x, x, kFrom(kLane)...);
  }(std::make_integer_sequence<int, kLanes>());
}

template <int kDistance>
constexpr int partner(int lane) {
  return lane ^ kDistance;
}

template <int kDistance = kLanes / 2, class Vector, class Combine>
PITON_INLINE auto reduce(Vector x, Combine combine) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return reduce<kDistance / 2>(combine(x, permute<partner<kDistance>>(x)), combine);
  }
}

// Swaps rows and lanes, by exchanging ever smaller blocks.
template <int kBlock = kLanes / 2>
PITON_INLINE void transpose(Words (&rows)[kLanes]) {
  if constexpr (kBlock > 0) {
    PITON_UNROLL for (int row = 0; row < kLanes; ++row) {
      if (row & kBlock) continue;
      [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
        const Floats a = Floats(rows[row]), b = Floats(rows[row + kBlock]);
        rows[row] = Words(
            __builtin_shufflevector(a, b, kLane & kBlock ? kLanes + kLane - kBlock : kLane...));
        rows[row + kBlock] = Words(
            __builtin_shufflevector(a, b, kLane & kBlock ? kLanes + kLane : kLane + kBlock...));
      }(std::make_integer_sequence<int, kLanes>());
    }
    transpose<kBlock / 2>(rows);
  }
}

template <class Vector>
PITON_INLINE auto sum_of(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}
PITON_INLINE float max_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

PITON_INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#elif defined(PITON_NEON)
  return vmaxvq_u32(uint32x4_t(mask));
#else
  return sum_of(mask) != 0;
#endif
}

PITON_INLINE Words widen(Halves x) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(x)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#elif defined(PITON_NEON)
  return Words(vmovl_u16(uint16x4_t(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

// The nearest integer, ties to even, for |x| < 2^22. Adding 1.5 * 2^23 leaves it in the low bits.
PITON_INLINE Ints nearest(Floats x) { return Ints(Words(x + 0x1.8p23f) - Words(splat(0x1.8p23f))); }

PITON_INLINE Ints load_ints(const int8_t* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#elif defined(PITON_NEON)
  const int8x8_t bytes = vcreate_s8(read<uint32_t>(from));
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
#else
  return __builtin_convertvector(read<Quarters>(from), Ints);
#endif
}

PITON_INLINE Floats load(const int8_t* from) { return to_floats(load_ints(from)); }

// Replaces each byte, which must be below 16, by that entry of a table.
PITON_INLINE Words look_up_bytes(const std::array<uint8_t, 16>& table, Words indices) {
#if defined(__AVX512F__)
  const __m512i repeated = _mm512_broadcast_i32x4(read<__m128i>(table.data()));
  return Words(_mm512_shuffle_epi8(repeated, __m512i(indices)));
#elif defined(__AVX2__)
  const __m256i repeated = _mm256_broadcastsi128_si256(read<__m128i>(table.data()));
  return Words(_mm256_shuffle_epi8(repeated, __m256i(indices)));
#elif defined(PITON_NEON)
  return Words(vqtbl1q_u8(vld1q_u8(table.data()), uint8x16_t(indices)));
#else
  auto bytes = std::bit_cast<std::array<uint8_t, sizeof indices>>(indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return std::bit_cast<Words>(bytes);
#endif
}

// These two truncate each lane to its low bits.
PITON_INLINE void store(int16_t* to, Ints x) { write(to, __builtin_convertvector(x, Halves)); }
PITON_INLINE void store(int8_t* to, Ints x) {
  write(to, __builtin_convertvector(__builtin_convertvector(x, Halves), Quarters));
}

PITON_INLINE Floats load(const float* from) { return read<Floats>(from); }
PITON_INLINE void store(float* to, Floats x) { write(to, x); }

PITON_INLINE Floats load(const BFloat16* from) { return Floats(widen(read<Halves>(from)) << 16); }

PITON_INLINE void store(BFloat16* to, Floats x) {
#if defined(__AVX512BF16__)
  write(to, _mm512_cvtneps_pbh(x));
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  write(to, vreinterpret_u16_bf16(vcvt_bf16_f32(x)));
#else
  const Words bits = Words(x);
  const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(x == x ? nearest_even : 0x7fc0, Halves));
#endif
}

PITON_INLINE Floats from_float16(Halves bits) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(bits));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(bits));
#elif defined(PITON_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t(bits)));
#else
  const Words half = widen(bits);
  const Words shifted = (half & 0x7fff) << 13;
  const Words finite = Words(Floats(shifted) * 0x1p112f);
  const Words magnitude = (half & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : finite;
  return Floats(magnitude | (half & 0x8000) << 16);
#endif
}

// Loads a byte into the low half of each lane.
PITON_INLINE Halves load_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return Halves(_mm256_cvtepu8_epi16(read<__m128i>(from)));
#elif defined(__AVX2__)
  return Halves(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  return __builtin_convertvector(read<Quarters>(from), Halves) & 0xff;
#endif
}

// The FP8 (E4M3) value in each lane's high byte, divided by 256. With one more exponent bit it is a
// float16, subnormals included.
PITON_INLINE Floats from_fp8(Halves bits) {
  using Signed [[gnu::vector_size(sizeof bits)]] = int16_t;
  return from_float16(Halves(Signed(bits) >> 1) & 0xbf80);
}

PITON_INLINE Floats load(const Float16* from) { return from_float16(read<Halves>(from)); }

PITON_INLINE void store(Float16* to, Floats x) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(PITON_NEON)
  write(to, vreinterpret_u16_f16(vcvt_f16_f32(x)));
#else
  const Words bits = Words(x) & 0x7fffffff;
  const Floats magnitude = Floats(bits);
  // The last place of 0.5 is the smallest float16, so adding it rounds a subnormal.
  const Words subnormal = Words(magnitude + 0.5f) - Words(splat(0.5f));
  const Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  Words half = magnitude < 0x1p-14f ? subnormal : normal;
  half = magnitude < 0x1p16f ? half : 0x7c00;
  half = x == x ? half : 0x7e00;
  write(to, __builtin_convertvector(half | (Words(x) >> 16 & 0x8000), Halves));
#endif
}

// Rounds x to the precision of T.
template <class T>
PITON_INLINE Floats round_to(Floats x) {
  T stored[kLanes];
  store(stored, x);
  return load(stored);
}

}  // namespace piton::PITON_ISA
