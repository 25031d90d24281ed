#pragma once

#include "kernels/kv_cache_rows.h"

namespace piton::PITON_ISA {

// The results of a request without tokens.
void see_nothing(const PitonBatch& batch, int64_t request, const PitonTensor& out,
                 PitonLogSumExp log_sum_exp);

// Attention over a latent cache. A query meets a token's latent, padded to whole panels, and then
// its rotary part. What it sums are the latents. With `picks`, those are each request's tokens, and
// stand for the batch's table.
void attend_to_latents(PitonRuntime& runtime, const PitonAttention& args, int64_t rows,
                       const Place* picks = nullptr);

}  // namespace piton::PITON_ISA
