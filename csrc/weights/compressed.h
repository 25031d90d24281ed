// Lossless 12-bit storage of bfloat16 weight panels.
//
// Nearly all weights of a panel share a few high bytes (the sign and seven exponent bits). A step
// keeps each weight's low byte, and four bits that select its high byte from the panel's palette. A
// step with a high byte outside the palette has an escape, which lists all 64 of its high bytes. So
// the GEMM sees exactly the bits that it would see in a plain panel.
#pragma once

#include "weights/panel.h"

namespace piton {

constexpr int kStepWeights = 2 * kPanel;

// Byte i belongs to weight stored_weight(i) of the step. Its index is in the low half of
// indices[i], or from 32 on in the high half of indices[i - 32].
struct CompressedStep {
  uint8_t low[kStepWeights];
  uint8_t indices[kStepWeights / 2];
};

// The order that interleaving low and high bytes within 16-byte lanes undoes.
constexpr int stored_weight(int byte) { return (byte & 8) * 4 + byte / 16 * 8 + byte % 8; }

struct PanelHeader {
  uint8_t palette[16];
  int32_t first_escape;
};

// Sorted by step, counted from the matrix's first. A last one with the step -1 ends the list.
struct Escape {
  int32_t step;
  uint8_t high[kStepWeights];
};

}  // namespace piton
