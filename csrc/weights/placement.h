// How a packed weight is spread over NUMA nodes. It is cut into equal stripes, and each stripe is
// divided among the nodes in order, by their numbers of threads. devices/cpu/numa.py places the
// pages, and the GEMM gives each thread the panels of its own node.
#pragma once

#include <cstdint>

namespace piton {

// Whether each half of each matrix is a stripe, so that a gate's panels lie with the matching up
// panels. Otherwise the whole stack is one stripe, and a node holds whole matrices. That is for
// small experts, since a huge page lies on one node.
constexpr bool has_stripe_per_half(int64_t num_matrices, int64_t matrix_bytes, int64_t num_nodes) {
  constexpr int64_t kHugePage = 2 << 20;
  return num_matrices == 1 || matrix_bytes / 2 / num_nodes >= 2 * kHugePage;
}

}  // namespace piton
