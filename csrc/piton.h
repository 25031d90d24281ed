// The C interface of the CPU kernels.
//
// An entry takes its arguments in one struct and its row count beside it, so that a recorded call
// can be repeated for any number of rows. The caller vouches for pointers, shapes and strides. An
// entry checks the indices that it reads from memory, and returns null or what is wrong with them.
//
// A row's result depends on that row alone: not on the other rows, nor on the number of threads.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct PitonRuntime PitonRuntime;

typedef enum { PITON_FLOAT32, PITON_FLOAT16, PITON_BFLOAT16 } PitonType;

typedef enum {
  PITON_IDENTITY,
  PITON_SILU,
  PITON_GELU,
  PITON_GELU_TANH,
  PITON_TANH,
} PitonActivation;

typedef enum { PITON_COPY, PITON_ADD, PITON_SUBTRACT, PITON_MULTIPLY, PITON_DIVIDE } PitonOperation;

// [rows, heads, width], contiguous along the width. Strides count elements. An optional tensor that
// is absent has null data.
typedef struct {
  void* data;
  PitonType type;
  int64_t heads, width;
  int64_t row_stride, head_stride;
} PitonTensor;

// A matrix [columns, depth] in the layout of weights/panel.h.
typedef struct {
  const void* panels;
  const void* headers;  // Null unless compressed.
  const void* escapes;
  PitonType type;
  int64_t columns, depth;
} PitonWeight;

// One layer's keys and values, each [blocks, heads, block_size / 32, padded width, 32]. The last
// two dimensions hold 32 tokens as panels: one of keys, whose columns are tokens, or one for each
// 32 elements of the values, whose depth is tokens.
typedef struct {
  void *keys, *values;
  PitonType type;
  int64_t blocks, block_size, heads;
  int64_t key_width, value_width;
  int64_t key_block_stride, value_block_stride;
} PitonCache;

// Row i turns by the angles in cos_sin[positions[i]]: cosines first, then as many sines.
typedef struct {
  const int64_t* positions;
  PitonTensor cos_sin;
  int64_t max_positions;
  bool interleaved;
} PitonRotation;

// With a gate, the weight holds the gate's columns and then as many that it scales.
typedef struct {
  PitonTensor out, x, bias;
  PitonWeight weight;
  PitonActivation gate;
} PitonLinear;

// `out` takes a row for each depth of a bfloat16 weight, from a panel's first column on.
typedef struct {
  PitonTensor out;
  PitonWeight weight;
  int64_t first_column;
} PitonUnpack;

// Rows of `table` if it is given, or else columns of `weight`.
typedef struct {
  PitonTensor out, table;
  PitonWeight weight;
  const int64_t* ids;
  int64_t vocabulary;
} PitonEmbedding;

// With a residual, x + residual is written to `sum` and normalised in the place of x.
typedef struct {
  PitonTensor out, sum, x, residual, weight, bias;
  float epsilon;
  bool centered;
} PitonNorm;

// With `up`, the activation of x scales it.
typedef struct {
  PitonTensor out, x, up;
  PitonActivation activation;
} PitonActivate;

// `scalar` stands in for an absent `right`. `out` may be `left`.
typedef struct {
  PitonTensor out, left, right;
  float scalar;
  PitonOperation operation;
} PitonElementwise;

typedef struct {
  PitonTensor out, x;
  PitonRotation rotation;
} PitonRotary;

// A row whose slot is negative is not written. Keys turn on the way if the rotation has positions.
typedef struct {
  PitonCache cache;
  PitonTensor key, value;
  PitonRotation rotation;
  const int64_t* slots;
} PitonWriteCache;

// Request r owns rows query_starts[r] to query_starts[r + 1], the last of its seq_lens[r] tokens.
// Requests after the one that ends at the row count are not read.
typedef struct {
  PitonTensor out, query;
  float* log_sum_exp;  // [rows, heads], or null.
  PitonCache cache;
  const int32_t *query_starts, *seq_lens, *block_table;
  int64_t requests, table_width;
  float scale, soft_cap;  // No cap if 0.
  int64_t window;         // No window if 0.
  PitonTensor sinks, alibi_slopes;
} PitonAttention;

// Row i's history is tokens[spans[i][0] : spans[i][2]], of which it generated those from
// spans[i][1] on. Its penalties are {repetition, frequency, presence}.
typedef struct {
  PitonTensor logits;
  const int32_t* tokens;
  int64_t token_count;
  const int32_t (*spans)[3];
  const float (*penalties)[3];
} PitonPenalize;

// Writes -1 for a row that holds a NaN or allows no token.
typedef struct {
  int64_t* tokens;
  PitonTensor logits;
  const float *temperature, *top_p, *min_p;
  const int64_t *top_k, *seeds, *positions;
} PitonSample;

#define PITON_KERNELS(X)           \
  X(linear, PitonLinear)           \
  X(unpack, PitonUnpack)           \
  X(embedding, PitonEmbedding)     \
  X(norm, PitonNorm)               \
  X(activate, PitonActivate)       \
  X(elementwise, PitonElementwise) \
  X(rotary, PitonRotary)           \
  X(write_cache, PitonWriteCache)  \
  X(attention, PitonAttention)     \
  X(penalize, PitonPenalize)       \
  X(sample, PitonSample)

#define PITON_DECLARE(name, Args) \
  const char* piton_##name(PitonRuntime* runtime, const Args* args, int64_t rows);
PITON_KERNELS(PITON_DECLARE)
#undef PITON_DECLARE

#ifdef __cplusplus
}
#endif
