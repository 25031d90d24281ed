// Describes a layer's cache, and a step's requests, to the kernels.
#pragma once

#include "bindings/arrays.h"

namespace piton {

struct CacheArrays {
  const Array &keys, &values;
  const MaybeArray &token_scales, &channel_scales;
};

// For keys and values of `type`. The layout follows from the rank and the type of the arrays. A
// cache whose entries are `picked` has blocks of any size, and perhaps no values.
PitonCache cache(const CacheArrays& arrays, PitonType type, int64_t key_width, int64_t value_width,
                 bool picked = false);

PitonBatch batch(const Array& query_starts, const Array& seq_lens, const Array& block_table,
                 bool causal);
PitonBatch batch(const Array& query_starts);

// Its rows may lie apart.
PitonLogSumExp sums_of(const MaybeArray& array, int64_t rows, int64_t heads);

}  // namespace piton
