// Quantizes a float weight [N, K] to 8 bits, for `--quantization int8` and `fp8`. Rows are
// independent, and every CPU and any number of threads gives the same bits.
#pragma once

#include "runtime/thread_pool.h"
#include "weights/panel.h"

namespace piton {

// Equal to the activation group size, so that the weight scales add no arithmetic to the GEMM.
constexpr int64_t kInt8Group = 128;

// Writes qweight [N, K] and scales [N, ceil(K / kInt8Group)], which fit bfloat16. Each row is first
// standardized by `moments` [2, K], unless that is null, and rotated as in quant/hadamard.py.
void quantize_int8(ThreadPool& pool, const PitonTensor& weight, int64_t n, const float* moments,
                   uint8_t* qweight, float* scales);

// Writes qweight [N, K] in E4M3, and scales [N].
void quantize_fp8(ThreadPool& pool, const PitonTensor& weight, int64_t n, uint8_t* qweight,
                  float* scales);

}  // namespace piton
