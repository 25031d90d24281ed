// The GEMM that linear layers, MoE and MLA share: out [M, N] = x [M, K] W^T + bias, for a packed
// weight W [N, K] in any format.
//
// Its blocking, from the outside in: slabs of M (here), tasks of N and slices of K (slab.h), and
// tiles in registers (tile.h). weights/panel.h has the layout of W.
#pragma once

#include <span>

#include "runtime/runtime.h"

namespace piton::PITON_ISA {

// The largest M of a slab, sized so that a slice of x stays in the L2 cache. It is a multiple
// of every instruction set's kTileRows.
constexpr int64_t kSlabRows = 264;

// One GEMM with M = `rows`, by one matrix of a stack.
struct GemmProblem {
  int64_t matrix, rows;
  PitonTensor out, x, bias;    // With a `row_stride` of 0, all rows have the same bias.
  const int32_t* row_indices;  // The row of x for each row of out, or null for the same row.
};

// Computes the problems together, optionally through a gated activation. Their outputs must be
// equally wide. It uses the runtime's scratch.
void gemm(PitonRuntime& runtime, const PitonWeight& weight, std::span<const GemmProblem> problems,
          PitonGate gate = {});

// Multiplies each head of x [M, num_heads, K] with its own matrix of a stack, starting with matrix
// `first_head`.
void gemm_by_head(PitonRuntime& runtime, const PitonWeight& weight, int64_t first_head,
                  PitonTensor out, PitonTensor x, int64_t rows);

}  // namespace piton::PITON_ISA
