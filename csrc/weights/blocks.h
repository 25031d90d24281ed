// The panels of a weight of blocks [N, K], which is the one packed form of GGUF's integer types.
//
// A weight is level(code) * scale + offset. A block is a run of 16 to 128 k of one column, and has
// its own scale and offset. Those are its quantization group's, each times a small integer factor
// if the weight has factors. Without factors, a group is one block.
//
// Codes. A chunk of 32 k is eight steps, and a step gives each column a word with one code in each
// byte. A code's bits are cut into fields of 8, 4, 2 or 1 bits: 6 is 4 + 2, with the low bits
// first. A field of w bits takes w rows of 32 words in its chunk. Step s is in row s / (8 / w),
// from bit s % (8 / w) * w of each byte.
//
// Scales are [num_panels, num_groups, 1 or 2, 32], with any offsets after the scales. Factors are
// [num_panels, num_blocks, 1 or 2, 32] in int8. With 2-bit codes and offsets, both factors share
// one byte, the scale's in its low nibble.
#pragma once

#include <array>

#include "weights/quantized.h"

namespace piton {

// The GEMM takes K in pieces of this size, which is a multiple of every block size.
constexpr int64_t kPieceK = 256, kMinBlockSize = 16;

using Levels = std::array<int8_t, 16>;

// quant/levels.py has the same tables, and says where they are from.
constexpr Levels levels_of(PitonLevels levels) {
  if (levels == PITON_LEVELS_IQ4_NL)
    return {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  return {-64, -49, -38, -30, -23, -16, -10, -5, 1, 7, 12, 18, 25, 32, 41, 53};
}

constexpr int64_t num_blocks_of(const PitonWeight& weight) {
  return ceil_div(padded(weight.k), weight.blocks.block_size);
}

constexpr bool has_nibble_factors(const PitonBlocks& blocks) {
  return blocks.bits == 2 && blocks.has_offsets;
}

}  // namespace piton
