// multiply_matrices() of matrix_unit.h on Arm's smmla and bfmmla.
//
// Either takes two words of each of two rows and of two columns, and adds to their four sums. Two
// steps of the panel are zipped into that form. The registers hold the sums of a block of up to
// eight rows and eight columns.
#pragma once

#include <arm_neon.h>

namespace piton::PITON_ISA {

template <class Element>
PITON_INLINE Words add_products(Words sums, Words rows, Words columns) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return Words(vbfmmlaq_f32(float32x4_t(sums), vreinterpretq_bf16_u32(rows),
                              vreinterpretq_bf16_u32(columns)));
  } else {
    return Words(vmmlaq_s32(int32x4_t(sums), int8x16_t(rows), int8x16_t(columns)));
  }
}

// Returns the first or the second half of a, and then that of b.
PITON_INLINE Words halves_of(Words a, Words b, int half) {
  return Words(half ? vzip2q_u64(uint64x2_t(a), uint64x2_t(b))
                    : vzip1q_u64(uint64x2_t(a), uint64x2_t(b)));
}

// Computes all columns of kPairs pairs of rows, from `first_row` on. An odd last row is its own
// partner.
template <int kPairs, bool kFlipsSign, class Element, class StepsOf, class OnChunk>
[[gnu::noinline, gnu::flatten]] void multiply_row_pairs(const Element* x, int64_t rows,
                                                        int64_t first_row, int64_t chunks,
                                                        const StepsOf& steps_of,
                                                        const OnChunk& on_chunk, void* sums) {
  constexpr int kBlocks = kPanel / 8, kPerWord = 4 / sizeof(Element);
  const auto row_of = [&](int pair, int nth) {
    return std::min(first_row + 2 * pair + nth, rows - 1);
  };
  for (int64_t block = 0, visits = 0; block < kBlocks; ++block) {
    Words totals[kPairs][4] = {};
    for (int64_t chunk = 0; chunk < chunks; ++chunk, ++visits) {
      if (first_row == 0 && visits % kBlocks == 0) on_chunk(visits / kBlocks);
      const Words* steps = reinterpret_cast<const Words*>(steps_of(chunk)) + 2 * block;
      for (int at = 0; at < kPanel; at += 4 * kPerWord, steps += 4 * kVectors) {
        Words columns[2][4];
        PITON_UNROLL for (int i = 0; i < 4; ++i) {
          const Words* from = steps + i / 2 * 2 * kVectors + i % 2;
          const Words flip = (kFlipsSign ? 0x80808080u : 0u) + Words{};
          const Words earlier = read<Words>(from) ^ flip,
                      later = read<Words>(from + kVectors) ^ flip;
          columns[i / 2][i % 2 * 2] = vzip1q_u32(earlier, later);
          columns[i / 2][i % 2 * 2 + 1] = vzip2q_u32(earlier, later);
        }
        const Element* elements = x + chunk * rows * kPanel + at;
        PITON_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
          const Words upper = read<Words>(elements + row_of(pair, 0) * kPanel);
          const Words lower = read<Words>(elements + row_of(pair, 1) * kPanel);
          PITON_UNROLL for (int i = 0; i < 8; ++i) {
            totals[pair][i % 4] = add_products<Element>(
                totals[pair][i % 4], halves_of(upper, lower, i / 4), columns[i / 4][i % 4]);
          }
        }
      }
    }
    PITON_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      PITON_UNROLL for (int i = 0; i < 4; ++i) {
        Words* to = static_cast<Words*>(sums) + row_of(pair, i / 2) * kVectors + 2 * block + i % 2;
        write(to, halves_of(totals[pair][i % 2 * 2], totals[pair][i % 2 * 2 + 1], i / 2));
      }
    }
  }
}

template <bool kFlipsSign, class Element, class StepsOf, class OnChunk>
void multiply_matrices(const Element* x, int64_t rows, int64_t chunks, const StepsOf& steps_of,
                       const OnChunk& on_chunk, void* sums) {
  for (int64_t row = 0; row < rows; row += 8) {
    const auto run = [&]<int kPairs>() {
      multiply_row_pairs<kPairs, kFlipsSign>(x, rows, row, chunks, steps_of, on_chunk, sums);
    };
    const int64_t left = rows - row;
    if (left <= 2) return run.template operator()<1>();
    if (left <= 4) return run.template operator()<2>();
    run.template operator()<4>();
  }
}

}  // namespace piton::PITON_ISA
