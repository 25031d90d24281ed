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
typedef struct PitonLink PitonLink;

typedef enum { PITON_FLOAT32, PITON_FLOAT16, PITON_BFLOAT16 } PitonType;

typedef enum {
  PITON_IDENTITY,
  PITON_SILU,
  PITON_GELU,
  PITON_GELU_TANH,
  PITON_TANH,
  PITON_QUICK_GELU,
  PITON_SIGMOID,
  PITON_SOFTPLUS,
} PitonActivation;

// activation(min(gate, limit)) * (clamp(up, -limit, limit) + shift). No limit if it is 0.
typedef struct {
  PitonActivation activation;
  float limit, shift;
} PitonGate;

typedef enum {
  PITON_COPY,
  PITON_ADD,
  PITON_SUBTRACT,
  PITON_MULTIPLY,
  PITON_DIVIDE,
  PITON_MINIMUM,
  PITON_MAXIMUM,
} PitonOperation;

typedef enum { PITON_PLUS, PITON_AND, PITON_OR, PITON_LEFT, PITON_RIGHT } PitonIntegerOperation;

typedef enum { PITON_BY_SOFTMAX, PITON_BY_SIGMOID, PITON_BY_ROOT_OF_SOFTPLUS } PitonScoring;

// [rows, heads, width], contiguous along the width. Strides count elements. An optional tensor that
// is absent has null data.
typedef struct {
  void* data;
  PitonType type;
  int64_t heads, width;
  int64_t row_stride, head_stride;
} PitonTensor;

typedef enum { PITON_PLAIN, PITON_COMPRESSED, PITON_INT8, PITON_INT4, PITON_FLOAT8 } PitonStorage;

// How the rows that meet an integer weight are rounded to 8 bits.
typedef enum {
  PITON_UNROUNDED,
  PITON_BY_SPAN,
  PITON_BY_ROW,
  PITON_STATIC,
  PITON_ROTATED,  // By span, after the transform of kernels/hadamard.h, which the codes have had.
} PitonRounding;

// The rest of a weight whose panels hold codes. See weights/quantized.h.
typedef struct {
  const void *scales, *zeros;  // [panels, groups, 32]. Null zeros are all 0.
  int64_t group;               // The depth that shares a scale.
  const float* bias;           // [panels, 32], or null.
  const int32_t* order;  // [matrices, depth]: the element of x that each depth meets, or null.
  PitonRounding rounding;
  const float (*inputs)[2];  // Each matrix's scale and offset, if the rounding is static.
  // [matrices, 2, padded depth], or null: the mean and then the standard deviation of the weights
  // at each depth, if they were standardized before they were rotated.
  const float* moments;
} PitonQuantization;

// A stack of matrices [columns, depth] in the layout of weights/panel.h. Each starts a new panel.
typedef struct {
  const void* panels;
  PitonStorage storage;
  PitonType type;  // Of the weights, or of their scales and zeros.
  int64_t matrices, columns, depth;
  const void *headers, *escapes;  // If compressed.
  PitonQuantization quantization;
} PitonWeight;

typedef enum {
  // [blocks, heads, block_size / 32, padded width, 32]. The last two dimensions hold 32 tokens as
  // panels: one of keys, whose columns are tokens, or one for each 32 elements of the values, whose
  // depth is tokens.
  PITON_PANELS,
  // [blocks, heads, block_size, padded width].
  PITON_ROWS,
  // The same in int8, with scales of one kind.
  PITON_INT8_ROWS,
} PitonLayout;

// One layer's keys and values. A latent cache has its latents and their rotary parts there.
typedef struct {
  void *keys, *values;
  PitonLayout layout;
  PitonType type;  // Of what is written to it.
  int64_t blocks, block_size, heads;
  int64_t key_width, value_width;
  int64_t key_block_stride, value_block_stride;
  float* token_scales;  // [blocks, heads, block_size, 2]: a key's, then a value's.
  int64_t scale_block_stride;
  const float* channel_scales;  // [2, heads, key_width + value_width]: scales, then offsets.
} PitonCache;

// Request r owns rows query_starts[r] to query_starts[r + 1]. They see all its seq_lens[r] tokens,
// or if `causal` are the last of those. Requests after the one that ends at the row count are not
// read.
typedef struct {
  const int32_t *query_starts, *seq_lens, *block_table;
  int64_t requests, table_width;
  bool causal;
} PitonBatch;

// [rows, heads], or null. With it, a request may have no tokens: it gets zeros, and -infinity here.
typedef struct {
  float* data;
  int64_t row_stride;
} PitonLogSumExp;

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

// Chooses `top_k` experts for each row, from the best `top_groups` of `groups` equal groups.
typedef struct {
  float* shares;     // [rows, top_k]
  int32_t* experts;  // [rows, top_k]
  PitonTensor logits, correction;
  int64_t top_k, groups, top_groups;
  PitonScoring scoring;
  bool renormalize;
  float scale;
  const int32_t* given;  // [rows, top_k]: the experts, if they are not to be chosen.
} PitonRoute;

// Sums each row's experts, weighted by their shares. The expert -1 adds nothing. `gate_up` is laid
// out as for PitonLinear, each half padded to whole panels. The biases have a row for each expert.
typedef struct {
  PitonTensor out, x;
  const float* shares;
  const int32_t* experts;
  int64_t top_k;
  PitonWeight gate_up, down;
  PitonTensor gate_up_bias, down_bias;
  PitonGate gate;
} PitonExperts;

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
  // A part of a table starts at the id `first`, and gives zeros for the ids outside it.
  bool is_part;
  int64_t first;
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

// `scalar` stands in for an absent `right`, and one of width 1 is repeated. `out` may be `left`.
typedef struct {
  PitonTensor out, left, right;
  float scalar;
  PitonOperation operation;
} PitonElementwise;

// The same on one number for each row.
typedef struct {
  int64_t* out;
  const int64_t *left, *right;
  int64_t scalar;
  PitonIntegerOperation operation;
} PitonIntegers;

// Each head of x by its own matrix.
typedef struct {
  PitonTensor out, x;
  PitonWeight weight;
} PitonLinearByHead;

// out = base + x down^T up, with each row's adapter. Those below 0 add nothing. Part p of the
// columns goes from bounds[p] to bounds[p + 1], and has a `down` of its own.
typedef struct {
  PitonTensor out, base, x;
  PitonTensor down;         // [adapters, parts * most, depth]
  PitonTensor up;           // [adapters, most, columns]
  const int32_t* adapters;  // [rows]
  const int32_t* ranks;     // [adapters]: how many of the `most` are not zeros.
  const int32_t* bounds;
  int64_t count, parts;
} PitonLowRank;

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

typedef struct {
  PitonTensor out, query;
  PitonLogSumExp log_sum_exp;
  PitonCache cache;
  PitonBatch batch;
  float scale, soft_cap;  // No cap if 0.
  int64_t window;         // No window if 0.
  PitonTensor sinks, alibi_slopes;
  bool two_sided;  // Whether the window also bounds the later keys, where those are seen.
} PitonAttention;

// Each request's rows see one another, without a cache. Its batch has only `query_starts`.
typedef struct {
  PitonTensor out, query, key, value;
  PitonBatch batch;
  float scale;
  int64_t window;  // They see those that are nearer than this, or all if it is 0.
} PitonDenseAttention;

// A cache of rows, in which each row of a step looks by itself. Row i has the first lengths[i]
// entries of the blocks in row owners[i] of the table.
typedef struct {
  const int32_t *owners, *lengths, *block_table;
  int64_t requests, table_width;
} PitonEntries;

// Of each row's entries, the `top_k` with the highest sum of weight * relu(query . key) over the
// heads. They are in order, and followed by -1. The earlier wins a tie.
typedef struct {
  int32_t* chosen;
  int64_t top_k;
  PitonTensor query, weights;
  PitonCache cache;
  PitonEntries entries;
} PitonChooseKeys;

// Attention of all heads to one latent cache. A row sees its chosen entries, or else its last
// `window`, or else all. The cache has only those whose index / interleave % size is `rank`.
typedef struct {
  PitonTensor out, query, rotary_query, sinks;
  PitonLogSumExp log_sum_exp;
  PitonCache cache;
  PitonEntries entries;
  const int32_t* chosen;
  int64_t top_k, window;
  int64_t rank, size, interleave;
  float scale;
} PitonSparseAttention;

// A row whose entries are a multiple of `ratio` gets the last of them, pooled. Others get zeros. An
// entry is values, then as many scores. With twice the width of `out` in each, the first halves
// are pooled a turn later.
typedef struct {
  PitonTensor out, bias;  // The second is [ratio, values].
  PitonCache cache;
  PitonEntries entries;
  int64_t ratio;
} PitonCompress;

// A layer's states, one in each row of `blocks`. A request starts from the state in its first row's
// source, or from zeros if that is negative. That after a row is kept in its target, unless
// negative.
typedef struct {
  PitonTensor blocks;
  int64_t count;
  const int32_t *sources, *targets;
} PitonStates;

// Each channel by its own taps [taps, channels], the last of which meets the row itself. A state
// is the taps - 1 latest rows. A row of depth 0 begins a request.
typedef struct {
  PitonTensor out, x, taps, bias;
  PitonStates states;
  const int32_t* depths;
  PitonActivation activation;
} PitonConvolve;

// For each head's state S [key width, value width]: S *= exp(decay); S += key (x) update; out =
// scale * query S. The update is strength * value, and if it `corrects`, value less key S.
typedef struct {
  PitonTensor out, query, key, value, decays, strengths;
  PitonStates states;
  PitonBatch batch;  // It has only `query_starts`.
  float scale;
  bool corrects;
} PitonRecur;

// Hyper-connections. The heads of `streams` are mixed into a layer's input. `mixing` gets each
// stream's share of the layer's result, and then the matrix [from, to] that mixes the streams.
typedef struct {
  PitonTensor out, mixing, streams, weight;
  const float *scales, *offsets;
  float norm_epsilon, epsilon;
  int64_t iterations;
} PitonEnterStreams;

typedef struct {
  PitonTensor out, streams, x, mixing;
} PitonLeaveStreams;

// Each weight has a matrix for each head: `key_up` and `value_up` expand a latent, and `absorb` is
// the transpose of `key_up`. A request of `expand_from` rows or more is expanded, unless that is 0.
// This is the one entry in which a row's bits depend on how many others its request has.
typedef struct {
  PitonTensor out, query, rotary_query;
  PitonLogSumExp log_sum_exp;
  PitonCache cache;
  PitonBatch batch;
  PitonWeight absorb, key_up, value_up;
  float scale;
  int64_t expand_from;
} PitonLatentAttention;

typedef struct {
  PitonTensor out, results;  // The second has the heads of one part after those of another.
  PitonLogSumExp log_sum_exp;
  const float* sums;  // [rows, parts, heads]: each part's log-sum-exp.
  int64_t parts;
} PitonMerge;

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

// out = table[chosen, key % replicas] for each row's key. It is -1 where either is negative. `load`
// counts the others. Null keys are all 0.
typedef struct {
  int32_t* out;
  const int32_t *chosen, *table;
  const int64_t* keys;
  int64_t* load;
  int64_t top_k, experts, replicas, chosen_stride, key_stride;
} PitonAssign;

// [rows, ranks, width] of any type. Strides count bytes.
typedef struct {
  void* data;
  int64_t row_stride, rank_stride;
} PitonPieces;

// Of each row, a rank sends one piece to all ranks, or with `scatters` another one to each. It
// lines up the pieces that it gets, or with `sums` adds them, or in a `ring` takes only that of the
// rank before it.
typedef struct {
  PitonLink* link;
  PitonPieces in, out;
  int64_t bytes;  // Of a piece.
  bool scatters, sums, ring;
  PitonType type;  // Of what is added.
  // [rows, ranks, top_k], or null. With it, a rank's row passes only between that rank and the
  // ranks that own its experts.
  const int32_t* experts;
  int64_t top_k, experts_per_rank;
  PitonLinear product;  // If it has an x, this makes the rows in the place of `in`.
} PitonExchange;

// It takes no rows.
typedef struct {
  PitonLink* link;
  uint8_t* data;
  int64_t bytes, root;
} PitonBroadcast;

#define PITON_KERNELS(X)                      \
  X(linear, PitonLinear)                      \
  X(route, PitonRoute)                        \
  X(experts, PitonExperts)                    \
  X(assign, PitonAssign)                      \
  X(exchange, PitonExchange)                  \
  X(broadcast, PitonBroadcast)                \
  X(unpack, PitonUnpack)                      \
  X(embedding, PitonEmbedding)                \
  X(norm, PitonNorm)                          \
  X(activate, PitonActivate)                  \
  X(elementwise, PitonElementwise)            \
  X(integers, PitonIntegers)                  \
  X(linear_by_head, PitonLinearByHead)        \
  X(low_rank, PitonLowRank)                   \
  X(rotary, PitonRotary)                      \
  X(write_kv_cache, PitonWriteCache)          \
  X(attention, PitonAttention)                \
  X(latent_attention, PitonLatentAttention)   \
  X(dense_attention, PitonDenseAttention)     \
  X(indexer_topk, PitonChooseKeys)            \
  X(dsa_attention, PitonSparseAttention)      \
  X(compress, PitonCompress)                  \
  X(causal_conv1d, PitonConvolve)             \
  X(ssm_scan, PitonRecur)                     \
  X(hyper_connection_pre, PitonEnterStreams)  \
  X(hyper_connection_post, PitonLeaveStreams) \
  X(merge_attention, PitonMerge)              \
  X(penalize, PitonPenalize)                  \
  X(sample, PitonSample)

#define PITON_DECLARE(name, Args) \
  const char* piton_##name(PitonRuntime* runtime, const Args* args, int64_t rows);
PITON_KERNELS(PITON_DECLARE)
#undef PITON_DECLARE

#ifdef __cplusplus
}
#endif
