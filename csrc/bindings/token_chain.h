// Finds the recorded calls that may run as one `token_chain`.
#pragma once

#include <optional>
#include <span>

#include "piton.h"

namespace piton {

// Returns a call as an op of a chain, if its kernel is one.
template <class Args>
std::optional<PitonTokenOp> as_token_op(const Args&) {
  return std::nullopt;
}
inline std::optional<PitonTokenOp> as_token_op(const PitonNorm& args) {
  return PitonTokenOp{.kind = PITON_OP_NORM, .norm = args};
}
inline std::optional<PitonTokenOp> as_token_op(const PitonActivate& args) {
  return PitonTokenOp{.kind = PITON_OP_ACTIVATE, .activate = args};
}
inline std::optional<PitonTokenOp> as_token_op(const PitonElementwise& args) {
  return PitonTokenOp{.kind = PITON_OP_ELEMENTWISE, .elementwise = args};
}

// Returns whether `op` may follow `chain` in steps of up to `capacity` tokens. It may not if one
// token's rows overlap another's, as when the arena reuses a buffer for rows of another width.
bool may_extend(std::span<const PitonTokenOp> chain, const PitonTokenOp& op, int64_t capacity);

}  // namespace piton
