#pragma once

#include "runtime/runtime.h"

namespace piton::PITON_ISA {

// Attention over a latent cache. A query meets a token's latent, padded to whole panels, and then
// its rotary part. What it sums are the latents.
void attend_to_latents(PitonRuntime& runtime, const PitonAttention& args, int64_t rows);

}  // namespace piton::PITON_ISA
