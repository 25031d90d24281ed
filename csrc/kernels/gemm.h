// The matrix multiply that linear layers, experts and latent attention share.
#pragma once

#include <span>

#include "runtime/runtime.h"

namespace piton::PITON_ISA {

// A product has at most this many rows, so that a slice of them stays in the L2 cache.
constexpr int64_t kSlabRows = 264;

// out = x W^T + bias, for one matrix W of a stack.
struct Product {
  int64_t matrix, rows;
  PitonTensor out, x, bias;
  const int32_t* picks;  // The row of x for each row of out, or null for the same row.
};

// Computes the products side by side, optionally through a gate. It takes the runtime's scratch.
void multiply(PitonRuntime& runtime, const PitonWeight& weight, std::span<const Product> products,
              PitonGate gate = {});

// Multiplies each head of x with its own matrix of a stack, beginning with that of `first_head`.
// It takes up to kSlabRows rows.
void multiply_heads(PitonRuntime& runtime, const PitonWeight& weight, int64_t first_head,
                    PitonTensor out, PitonTensor x, int64_t rows);

}  // namespace piton::PITON_ISA
