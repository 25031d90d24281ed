// Decodes the panels of FP8 (E4M3) and FP4 (E2M1) weights to bfloat16 in registers, exactly.
//
// A reader gives one run at a time: the four steps of eight consecutive k. weights/quantized.h has
// the layouts.
#pragma once

#include <array>

#include "kernels/tile.h"
#include "weights/quantized.h"

namespace piton::PITON_ISA {

constexpr int kRunSteps = kRunK / kStepK<BFloat16>;

// Reads runs that are already bfloat16.
struct DecodedReader {
  static constexpr int64_t kRunBytes = kRunK * kPanel * sizeof(BFloat16);

  PITON_INLINE Words vector(int step, int v) const {
    return read<Words>(at + (step * kVectors + v) * sizeof(Words));
  }

  const uint8_t* at;
};

// Its values are 256 times too small.
struct Fp8Reader {
  static constexpr int64_t kRunBytes = kRunK * kPanel;
  static constexpr float kScaleCorrection = 256;

  PITON_INLINE Words vector(int step, int v) const {
    const Halves pairs = read<Halves>(at + (step * kVectors + v) * sizeof(Halves));
#if defined(__AVX512F__)
    // A normal value only needs its fields moved and its exponent rebiased. For a subnormal one,
    // the bias comes from a table and normalizes the mantissa too.
    static constexpr uint16_t kBias = 112 << 7;
    static constexpr std::array<uint16_t, 32> kSubnormalBiases = [] {
      std::array<uint16_t, 32> biases{};
      for (uint32_t m = 1; m < 8; ++m)
        biases[m] = (std::bit_cast<uint32_t>(m * 0x1p-17f) >> 16) - (m << 4);
      return biases;
    }();
    const __m512i codes = _mm512_cvtepi8_epi16(__m256i(pairs));
    const __m512i bias = _mm512_mask_permutexvar_epi16(
        _mm512_set1_epi16(kBias), _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(0x78)), codes,
        read<__m512i>(kSubnormalBiases.data()));
    return Words(_mm512_add_epi16(__m512i(Shorts(codes) << 4 & 0x87f0), bias));
#else
    return Words(from_fp8(pairs << 8)) >> 16 | Words(from_fp8(pairs));
#endif
  }

  const uint8_t* at;
};

// The bfloat16 bits of each FP4 code, from bit `shift` up.
template <class Entry, int kSize>
constexpr std::array<Entry, kSize> fp4_table(int shift) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  std::array<Entry, kSize> entries{};
  for (int code = 0; code < kSize; ++code) {
    const uint32_t bits = std::bit_cast<uint32_t>(kMagnitudes[code & 7]) >> 16 | (code & 8) << 12;
    entries[code] = bits >> shift;
  }
  return entries;
}

struct Fp4Reader {
  static constexpr int64_t kRunBytes = kRunK * kPanel / 2;
  static constexpr float kScaleCorrection = 1;

  PITON_INLINE Words vector(int step, int v) const {
    const Shorts codes = read<Shorts>(at + v * sizeof(Words));
#if defined(__AVX512F__)
    // The instruction reads five bits of each index, so the table stands twice.
    static constexpr auto kValues = fp4_table<uint16_t, 32>(0);
    return Words(_mm512_permutexvar_epi16(__m512i(codes >> 4 * step), read<__m512i>(&kValues)));
#else
    static constexpr auto kLow = fp4_table<uint8_t, 16>(0), kHigh = fp4_table<uint8_t, 16>(8);
    // The high byte of each index is looked up too, and entry 0 is 0.
    const Words indices = Words(codes >> 4 * step & 15);
    return look_up_bytes(kLow, indices) | look_up_bytes(kHigh, indices) << 8;
#endif
  }

  const uint8_t* at;
};

}  // namespace piton::PITON_ISA
