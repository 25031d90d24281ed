// Decodes the 12-bit panels of weights/compressed.h.
#pragma once

#include "kernels/tile.h"
#include "weights/compressed.h"

namespace piton::PITON_ISA {

// Reads the steps of a compressed panel, and restores their bfloat16 bits in registers.
class CompressedReader {
 public:
  static constexpr int64_t kStepBytes = sizeof(CompressedStep);

  CompressedReader() = default;
  CompressedReader(const PitonWeight& weight, int64_t panel, int64_t k = 0)
      : steps_(static_cast<const CompressedStep*>(weight.panels)),
        header_(static_cast<const PanelHeader*>(weight.headers) + panel),
        escape_(static_cast<const Escape*>(weight.escapes) + header_->first_escape),
        step_((panel * padded(weight.k) + k) / 2) {
    if (k == 0) return;
    const bool is_last = panel + 1 == weight.num_matrices * ceil_div(weight.n, kPanel);
    const int64_t end = is_last ? weight.num_escapes : header_[1].first_escape;
    const int64_t count = std::max<int64_t>(end - header_->first_escape, 0);
    escape_ = std::ranges::lower_bound(escape_, escape_ + count, step_, {}, &Escape::step);
  }

  PITON_INLINE void next(Step& step) {
    const CompressedStep& stored = steps_[step_];
    Bytes high[kParts];
    look_up(stored.indices, high);
    if (step_++ == escape_->step) [[unlikely]] {
      PITON_UNROLL for (int part = 0; part < kParts; ++part) {
        high[part] = read<Bytes>(escape_->high + part * kBytes);
      }
      __builtin_prefetch(++escape_ + 3);
    }
    PITON_UNROLL for (int part = 0; part < kParts; ++part) {
      const Bytes low = read<Bytes>(stored.low + part * kBytes);
      step[part] = interleave<0>(low, high[part]);
      step[kParts + part] = interleave<8>(low, high[part]);
    }
  }

 private:
  static constexpr int kBytes = sizeof(Words);
  static constexpr int kParts = kStepWeights / kBytes;
  using Bytes [[gnu::vector_size(kBytes)]] = uint8_t;

  PITON_INLINE void look_up(const uint8_t* indices, Bytes (&high)[kParts]) const {
#if defined(__AVX512F__)
    const __m512i palette = _mm512_broadcast_i32x4(read<__m128i>(header_->palette));
    const Words twice = Words(_mm512_broadcast_i64x4(read<__m256i>(indices)));
    const Words nibbles = twice >> (Words(lanes()) >> 3 << 2) & 0x0f0f0f0f;
    high[0] = Bytes(_mm512_shuffle_epi8(palette, __m512i(nibbles)));
#elif defined(__AVX2__)
    const __m256i palette = _mm256_broadcastsi128_si256(read<__m128i>(header_->palette));
    PITON_UNROLL for (int part = 0; part < kParts; ++part) {
      const Words nibbles = read<Words>(indices) >> 4 * part & 0x0f0f0f0f;
      high[part] = Bytes(_mm256_shuffle_epi8(palette, __m256i(nibbles)));
    }
#elif defined(PITON_NEON)
    const uint8x16_t palette = vld1q_u8(header_->palette);
    PITON_UNROLL for (int part = 0; part < kParts; ++part) {
      const Bytes pairs = read<Bytes>(indices + part % 2 * kBytes);
      high[part] = vqtbl1q_u8(palette, part < 2 ? pairs & 15 : pairs >> 4);
    }
#else
    for (int i = 0; i < kStepWeights; ++i) {
      high[i / kBytes][i % kBytes] = header_->palette[indices[i % 32] >> i / 32 * 4 & 15];
    }
#endif
  }

  // Pairs up eight bytes of each 16-byte lane, from byte kFirst on.
  template <int kFirst>
  PITON_INLINE static Words interleave(Bytes low, Bytes high) {
    return [=]<int... kByte>(std::integer_sequence<int, kByte...>) {
      return Words(__builtin_shufflevector(
          low, high, kByte % 2 * kBytes + kByte / 16 * 16 + kFirst + kByte % 16 / 2 ...));
    }(std::make_integer_sequence<int, kBytes>());
  }

  const CompressedStep* steps_;
  const PanelHeader* header_;
  const Escape* escape_;
  int64_t step_;
};

}  // namespace piton::PITON_ISA
