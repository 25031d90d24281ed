// Packs int8, int4, FP8 and FP4 weights into the panels of quantized.h, straight from the bytes in
// which a checkpoint stores them. It reads only the weights that it is asked for.
#pragma once

#include <span>

#include "runtime/thread_pool.h"

namespace piton {

// Weights in an array of 4- or 8-bit fields, whose first is in the low bits of a byte. Weight
// [n, k] is the field row_offsets[n] + column_offsets[k].
struct StoredFields {
  const uint8_t* bytes;
  int64_t field_bits;
  bool is_signed;  // Two's complement. Otherwise an integer has half of its range added.
  std::span<const int64_t> row_offsets, column_offsets;
};

// Writes row n to the column targets[n] of a stack's panels, whose weights have `bits` bits.
void pack_fields(ThreadPool& pool, const StoredFields& stored, const int64_t* targets, int64_t bits,
                 bool is_minifloat, void* panels);

}  // namespace piton
