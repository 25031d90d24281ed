// The kernels that a token chain can hold, for one head of one token.
#pragma once

#include "piton.h"

namespace piton::PITON_ISA {

void compute_head(const PitonNorm& args, int64_t token, int64_t head);
void compute_head(const PitonActivate& args, int64_t token, int64_t head);
void compute_head(const PitonElementwise& args, int64_t token, int64_t head);

}  // namespace piton::PITON_ISA
