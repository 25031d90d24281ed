// The parts of paged attention that MLA and DSA call.
#pragma once

#include "kernels/kv_cache_rows.h"

namespace piton::PITON_ISA {

// Writes zeros and a log-sum-exp of -infinity for a request whose sequence length is 0.
void write_empty_result(const PitonBatch& batch, int64_t request, const PitonTensor& out,
                        PitonLogSumExp log_sum_exp);

// Paged attention over an MLA cache. A key is the latent, padded to whole panels, and then the RoPE
// part. A value is the latent. If `selected` is given, it lists each request's cache entries and
// replaces the block table.
void latent_paged_attention(PitonRuntime& runtime, const PitonAttention& args, int64_t num_tokens,
                            const CacheLocation* selected = nullptr);

}  // namespace piton::PITON_ISA
