// The C interface of the CPU kernels.
//
// An entry point takes its arguments in one struct and `num_tokens` beside it, so that a recorded
// call can be replayed for any number of tokens. The caller vouches for pointers, shapes and
// strides. The entry point checks the indices that it reads from memory, and returns null or an
// error message.
//
// The kernels are batch invariant: a token's result depends neither on the other tokens nor on the
// number of threads. PitonMlaAttention has the one exception.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct PitonRuntime PitonRuntime;
typedef struct PitonLink PitonLink;

typedef enum { PITON_FLOAT32, PITON_FLOAT16, PITON_BFLOAT16 } PitonDtype;

typedef enum {
  PITON_IDENTITY,
  PITON_SILU,
  PITON_GELU,
  PITON_GELU_TANH,
  PITON_TANH,
  PITON_QUICK_GELU,
  PITON_SIGMOID,
  PITON_SOFTPLUS,
  PITON_RELU,
  PITON_RELU2,
} PitonActivation;

// How a gated activation bounds its two halves, and what it then computes.
typedef enum {
  PITON_GATE_CLAMP_INPUT,   // activation(min(gate, limit)) * (clamp(up, up_limit) + shift)
  PITON_GATE_CLAMP_OUTPUT,  // min(activation(gate), limit) * (clamp(up, up_limit) + shift)
  PITON_GATE_SOFT_CAP,      // soft_cap(gate, limit) * activation(gate) * soft_cap(up, up_limit)
  PITON_GATE_NONE,          // activation(up). There is no gate projection.
} PitonGateForm;

// The activation between an MLP's two GEMMs. A limit of 0 means no limit.
typedef struct {
  PitonActivation activation;
  PitonGateForm form;
  float limit, up_limit, shift;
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

typedef enum {
  PITON_INT_ADD,
  PITON_INT_AND,
  PITON_INT_OR,
  PITON_INT_SHIFT_LEFT,
  PITON_INT_SHIFT_RIGHT,
} PitonIntegerOperation;

// How the MoE router turns its logits into scores.
typedef enum { PITON_SCORE_SOFTMAX, PITON_SCORE_SIGMOID, PITON_SCORE_SQRT_SOFTPLUS } PitonScoring;

// [rows, num_heads, width], contiguous in the last dimension. A row is a token unless a field says
// otherwise, and a matrix has one head. Strides count elements. An absent tensor has null data.
typedef struct {
  void* data;
  PitonDtype dtype;
  int64_t num_heads, width;
  int64_t row_stride, head_stride;
} PitonTensor;

// The one table of weight formats. Its columns are:
//   the enumerator;
//   the `format` tag of the PackedWeight that Python passes;
//   the tensors that the PackedWeight holds, which bindings/weights.cpp checks;
//   the bits per weight of a quantized format;
//   the GEMM kernel: a template on the activations' type, which gives a `Format`
//   (kernels/format.h), or a type whose `with_format` chooses one for a weight.
#define PITON_WEIGHT_FORMATS(X)                                     \
  X(PITON_WEIGHT_FLOAT, "float", plain, 0, PlainGemm)               \
  X(PITON_WEIGHT_BF16_12, "bf16_12", compressed, 0, CompressedGemm) \
  X(PITON_WEIGHT_INT8, "int8", quantized, 8, Int8Gemm)              \
  X(PITON_WEIGHT_INT4, "int4", quantized, 4, Int4Gemm)              \
  X(PITON_WEIGHT_FP8, "fp8", quantized, 8, Fp8Gemm)                 \
  X(PITON_WEIGHT_FP4, "fp4", quantized, 4, Fp4Gemm)                 \
  X(PITON_WEIGHT_BLOCKS, "blocks", blocks, 0, BlockGemm)

#define PITON_ENUMERATOR(enumerator, tag, tensors, bits, Kernel) enumerator,
typedef enum { PITON_WEIGHT_FORMATS(PITON_ENUMERATOR) } PitonWeightFormat;
#undef PITON_ENUMERATOR

// How activations are quantized to int8 for an integer weight. The values are those of
// `ActivationQuant` in quant/matrix.py.
typedef enum {
  PITON_ACT_NONE,
  PITON_ACT_PER_GROUP,
  PITON_ACT_PER_TOKEN,
  PITON_ACT_STATIC,
  PITON_ACT_HADAMARD,  // Per group, after the rotation of kernels/hadamard.h, as the weights were.
} PitonActQuant;

// What a 4-bit code stands for in a weight of blocks. The values are those of `Levels` in
// quant/levels.py, and weights/blocks.h has the tables.
typedef enum { PITON_LEVELS_UNIFORM, PITON_LEVELS_IQ4_NL, PITON_LEVELS_NORMAL } PitonLevels;

// What a weight of blocks holds beside its `PitonQuantization`. See weights/blocks.h.
typedef struct {
  int64_t bits;
  PitonLevels levels;
  bool has_offsets;
  int64_t block_size;
  const int8_t* factors;  // Or null.
} PitonBlocks;

// What a quantized weight holds beside its panels. See weights/quantized.h.
typedef struct {
  const void *scales, *zeros;  // [num_panels, num_groups, 32]. Null zeros are all 0.
  // Whether a scale is one byte: a float16 without its sign and the last 7 bits of its mantissa.
  bool byte_scales;
  const float* channel_scales;  // [num_panels, 32], or null: one more factor for each column.
  int64_t group_size;           // How much of K shares a scale.
  const float* bias;            // [num_panels, 32], or null.
  const int32_t* perm;          // [num_matrices, K], or null: the input channel at each k.
  PitonActQuant act_quant;
  const float (*input_scale_offset)[2];  // [num_matrices], for PITON_ACT_STATIC.
  // [num_matrices, 2, padded K], or null: the mean and then the standard deviation of the weights
  // at each k, if they were standardized. That comes before any Hadamard rotation.
  const float* moments;
} PitonQuantization;

// A packed weight: a stack of matrices [N, K] in the layout of weights/panel.h. Each matrix starts
// a new panel.
typedef struct {
  const void* panels;
  PitonWeightFormat format;
  PitonDtype dtype;  // Of the weights, or of the scales and zeros if they are quantized.
  int64_t num_matrices, n, k;
  const void *headers, *escapes;  // For PITON_WEIGHT_BF16_12. See weights/compressed.h.
  int64_t num_escapes;
  PitonQuantization quantization;
  PitonBlocks blocks;
} PitonWeight;

typedef enum {
  // [num_blocks, num_heads, block_size / 32, padded head size, 32]. The last two dimensions hold 32
  // tokens as GEMM panels. Keys are one panel, in which N is tokens. Values are one panel for each
  // 32 channels, in which K is tokens.
  PITON_KV_PANELS,
  // [num_blocks, num_heads, block_size, padded head size].
  PITON_KV_ROWS,
  // As PITON_KV_ROWS in int8, with either per-token or per-channel scales.
  PITON_KV_INT8_ROWS,
  // As PITON_KV_ROWS in FP8 (E4M3), with per-token scales that are powers of two.
  PITON_KV_FP8_ROWS,
} PitonKVLayout;

// One layer's KV cache. For MLA, `keys` holds the latents and `values` the RoPE part of the keys.
typedef struct {
  void *keys, *values;
  PitonKVLayout layout;
  PitonDtype dtype;  // Of the keys and values before any quantization.
  int64_t num_blocks, block_size, num_heads;
  int64_t key_head_size, value_head_size;
  int64_t key_block_stride, value_block_stride;
  float* token_scales;  // [num_blocks, num_heads, block_size, 2]: the key's, then the value's.
  int64_t scale_block_stride;
  // [2, num_heads, key_head_size + value_head_size]: scales, then offsets.
  const float* channel_scales;
} PitonKVCache;

// The requests of a step. Request r owns the tokens from query_start_loc[r] to
// query_start_loc[r + 1]. They attend to all of its seq_lens[r] tokens, or if `causal` are the last
// of them. Requests after the one that ends at `num_tokens` are not read.
typedef struct {
  const int32_t *query_start_loc, *seq_lens, *block_table;
  int64_t num_reqs, block_table_stride;
  bool causal;
  // Between the block tables of a request's KV heads, or 0 if they have the same.
  int64_t kv_head_stride;
} PitonBatch;

// [num_tokens, num_heads], or null. A request may have a sequence length of 0: its output is then
// zeros, and its log-sum-exp is -infinity.
typedef struct {
  float* data;
  int64_t row_stride;
} PitonLogSumExp;

// RoPE angles. Token i takes row positions[i] of `cos_sin`: cosines, then as many sines.
typedef struct {
  const int64_t* positions;
  PitonTensor cos_sin;
  int64_t max_positions;
  bool interleaved;
} PitonRope;

// GEMM: out [M, N] = x [M, K] W^T + bias, where M is `num_tokens`. With a gate, W holds the gate
// projection and then the up projection, and `out` is [M, N / 2].
typedef struct {
  PitonTensor out, x, bias;
  PitonWeight weight;
  PitonActivation gate;
} PitonLinear;

// MoE routing: picks each token's `top_k` experts from the best `topk_groups` of `num_groups` equal
// groups of experts.
typedef struct {
  float* topk_weights;  // [num_tokens, top_k]
  int32_t* topk_ids;    // [num_tokens, top_k]
  PitonTensor logits, correction_bias;
  int64_t top_k, num_groups, topk_groups;
  PitonScoring scoring;
  bool renormalize;
  float scale;
  const int32_t* fixed_ids;  // [num_tokens, top_k], or null: experts that are already chosen.
} PitonMoeRoute;

// LoRA: out [M, N] = base + x A^T B, with each token's adapter. Slice s of N goes from
// slice_bounds[s] to slice_bounds[s + 1], and has an A of its own. `out` may be `base`.
typedef struct {
  PitonTensor out, base, x;
  PitonTensor lora_a;           // [num_adapters, num_slices * max_rank, K]
  PitonTensor lora_b;           // [num_adapters, max_rank, N]
  const int32_t* lora_indices;  // [num_tokens]. -1 is no adapter.
  const int32_t* lora_ranks;    // [num_adapters]. Beyond its rank, an adapter holds zeros.
  const int32_t* slice_bounds;  // [num_slices + 1]
  int64_t num_adapters, num_slices;
} PitonLora;

// The LoRA adapters of an MoE layer. Each tensor is as in PitonLora, with the matrices of adapter a
// for expert e at a * num_experts + e. The gate and the up projection are one slice each.
typedef struct {
  PitonTensor gate_up_a, gate_up_b, down_a, down_b;
  const int32_t *lora_indices, *lora_ranks;
  int64_t num_adapters;
} PitonExpertLora;

// MoE: the weighted sum of each token's experts. The expert -1 adds nothing. `gate_up` is laid out
// as in PitonLinear, with each half padded to whole panels. The biases have a row for each expert.
typedef struct {
  PitonTensor out, x;
  const float* topk_weights;
  const int32_t* topk_ids;
  int64_t top_k;
  PitonWeight gate_up, down;
  PitonTensor gate_up_bias, down_bias;
  PitonGate gate;
  PitonExpertLora lora;  // Optional.
} PitonMoeExperts;

// Quantizes a weight [N, K] to blocks with factors and one group, for PITON_ACT_HADAMARD. Each row
// is standardized and rotated first. N is passed as `num_tokens`.
typedef struct {
  int8_t *qweight, *factors;  // [N, K] and [N, num_blocks].
  float* scales;              // [N].
  PitonTensor weight;
  const float* moments;  // [2, padded K].
  PitonBlocks blocks;    // Its `bits`, `levels` and `block_size`.
} PitonQuantizeBlocks;

// Measures the input channels of a packed float weight [N, K], for each of `num_parts` equal runs
// of its panels. That number is passed as `num_tokens`.
typedef struct {
  // [num_parts, 3, padded K]. For each k, the sums over the part's output channels of: the weights,
  // their squares, and each square's share of its output channel's sum of squares.
  float* sums;
  PitonWeight weight;
} PitonMeasureChannels;

// Quantizes a packed float weight as PitonQuantizeBlocks does, straight into the panels, factors
// and scales of weights/blocks.h. The number of panels is passed as `num_tokens`.
typedef struct {
  uint8_t* panels;
  int8_t* factors;
  float* scales;
  PitonWeight weight;
  const float* moments;
  PitonBlocks blocks;
} PitonRequantize;

// Embedding lookup: in `table` [vocab_size, hidden_size] if it is given, or else in `weight`.
typedef struct {
  PitonTensor out, table;
  PitonWeight weight;
  const int64_t* ids;
  int64_t vocab_size;
  // A TP shard of the vocabulary starts at `vocab_start`, and gives zeros for the ids outside it.
  bool is_shard;
  int64_t vocab_start;
} PitonEmbedding;

// RMSNorm, or LayerNorm if `centered`. With a residual, x + residual is written to `sum` and
// normalized in place of x.
typedef struct {
  PitonTensor out, sum, x, residual, weight, bias;
  float epsilon;
  bool centered;
} PitonNorm;

// out = activation(x), times `up` if that is given.
typedef struct {
  PitonTensor out, x, up;
  PitonActivation activation;
} PitonActivate;

// out = left (operation) right. `scalar` replaces an absent `right`, and a `right` of width 1 is
// broadcast. `out` may be `left`.
typedef struct {
  PitonTensor out, left, right;
  float scalar;
  PitonOperation operation;
} PitonElementwise;

typedef enum { PITON_OP_NORM, PITON_OP_ACTIVATE, PITON_OP_ELEMENTWISE } PitonTokenOpKind;

// A call in which each token reads and writes only its own rows.
typedef struct {
  PitonTokenOpKind kind;
  union {
    PitonNorm norm;
    PitonActivate activate;
    PitonElementwise elementwise;
  };
} PitonTokenOp;

// Takes each token through all of `ops`, as one job. No op may write what another op reads or
// writes for another token.
typedef struct {
  const PitonTokenOp* ops;
  int64_t num_ops;
} PitonTokenChain;

// As PitonElementwise, on one int64 for each token.
typedef struct {
  int64_t* out;
  const int64_t *left, *right;
  int64_t scalar;
  PitonIntegerOperation operation;
} PitonIntegerElementwise;

// Batched GEMM: out [M, num_heads, N] from x [M, num_heads, K], with one matrix for each head.
typedef struct {
  PitonTensor out, x;
  PitonWeight weight;
} PitonLinearByHead;

// Applies RoPE to each head of x.
typedef struct {
  PitonTensor out, x;
  PitonRope rope;
} PitonRotary;

// Writes each token's key and value to its slot of the KV cache, unless the slot is -1. If `rope`
// has positions, it is applied to the keys on the way.
typedef struct {
  PitonKVCache cache;
  PitonTensor key, value;
  PitonRope rope;
  const int64_t* slot_mapping;
} PitonWriteKVCache;

// Reads each token's key and value from its slot of a KV cache with the layout PITON_KV_PANELS.
typedef struct {
  PitonKVCache cache;
  PitonTensor key, value;
  const int64_t* slot_mapping;
} PitonReadKVCache;

// Paged attention (MHA and GQA), for prefill and decode.
typedef struct {
  PitonTensor out, query;
  PitonLogSumExp log_sum_exp;
  PitonKVCache cache;
  PitonBatch batch;
  float scale, soft_cap;  // A soft cap of 0 is none.
  int64_t window;         // The sliding window. 0 is none.
  PitonTensor sinks, alibi_slopes;
  bool two_sided;  // Whether the window also bounds the later keys, in bidirectional attention.
} PitonAttention;

// Bidirectional attention within each request, without a KV cache, as in encoders.
typedef struct {
  PitonTensor out, query, key, value;
  PitonBatch batch;  // Only `query_start_loc` is read.
  float scale;
  int64_t window;  // A token attends to the tokens nearer than this, or to all if it is 0.
} PitonDenseAttention;

// Each token's context in a KV cache of rows, for DSA. Token i has the first context_lens[i]
// entries of the blocks in row req_indices[i] of the block table.
typedef struct {
  const int32_t *req_indices, *context_lens, *block_table;
  int64_t num_reqs, block_table_stride;
} PitonTokenContexts;

// DSA's indexer: picks the `top_k` entries of each token's context with the highest sum of
// weight * relu(query . key) over the heads. The earlier entry wins a tie.
typedef struct {
  int32_t* topk_indices;  // [num_tokens, top_k]: ascending, then padded with -1.
  int64_t top_k;
  PitonTensor query, weights;
  PitonKVCache cache;
  PitonTokenContexts contexts;
} PitonIndexerTopk;

// GLM-5.3's pooled indexer: lists the entries of each token's selected pools, and then those of its
// context's incomplete last pool. Pool p has the `pool_size` entries from p * pool_size.
typedef struct {
  int32_t* topk_indices;        // [num_tokens, (num_pools + 1) * pool_size - 1], padded with -1.
  const int32_t* pool_indices;  // [num_tokens, num_pools]
  const int32_t* context_lens;
  int64_t num_pools, pool_size;
} PitonExpandPools;

// DSA: all heads attend to one MLA cache. A token attends to its `topk_indices`, or else to its
// last `window` entries, or else to all. Under context parallelism the cache holds only the entries
// for which index / cp_interleave % cp_size is `cp_rank`.
typedef struct {
  PitonTensor out, query, query_rope, sinks;
  PitonLogSumExp log_sum_exp;
  PitonKVCache cache;
  PitonTokenContexts contexts;
  const int32_t* topk_indices;
  int64_t top_k, window;
  int64_t cp_rank, cp_size, cp_interleave;
  float scale;
} PitonDsaAttention;

// The indexer of block-sparse attention. Each head of a token picks `top_k` blocks of `block_size`
// entries: the last `num_local_blocks` of its context, and the others with the highest
// query . key. The earlier block wins a tie.
typedef struct {
  int32_t* topk_blocks;  // [num_tokens, num_heads, top_k]: ascending, then padded with -1.
  int64_t block_size, num_local_blocks, top_k;
  PitonTensor query;
  PitonKVCache cache;
  PitonTokenContexts contexts;
} PitonBlockTopk;

// Block-sparse GQA. For each KV head, token i attends to the first num_keys[i] keys of the blocks
// in `topk_blocks`. These have `block_size` keys, a multiple of the KV cache's, and are counted in
// row req_indices[i] of the block table.
typedef struct {
  PitonTensor out, query;
  PitonKVCache cache;
  const int32_t *req_indices, *num_keys, *block_table;
  int64_t num_reqs, block_table_stride;
  const int32_t* topk_blocks;  // [num_tokens, num_kv_heads, top_k]
  int64_t block_size, top_k;
  float scale;
} PitonBlockSparseAttention;

// DeepSeek V4's KV compression. A token whose context length is a multiple of `ratio` gets its last
// `ratio` entries pooled into one, and other tokens get zeros. An entry holds values, then as many
// scores. If each is twice as wide as `out`, its first half is pooled with the next `ratio`
// entries.
typedef struct {
  PitonTensor out, bias;  // `bias` is [ratio, values].
  PitonKVCache cache;
  PitonTokenContexts contexts;
  int64_t ratio;
} PitonCompressKV;

// One layer's SSM or convolution states, one in each row of `blocks`. A request starts from the
// state in its first token's `src_blocks`, or from zeros if that is -1. The state after a token is
// stored in its `dst_blocks`, unless that is -1.
typedef struct {
  PitonTensor blocks;
  int64_t num_blocks;
  const int32_t *src_blocks, *dst_blocks;
} PitonStateCache;

// Depthwise causal convolution with `weight` [kernel_size, channels], whose last row multiplies the
// current token. A state is the latest kernel_size - 1 inputs.
typedef struct {
  PitonTensor out, x, weight, bias;
  PitonStateCache state_cache;
  const int32_t* query_offsets;  // Each token's index among its request's tokens in this step.
  PitonActivation activation;
} PitonCausalConv1d;

// The SSM scan. For each head's state S [key head size, value head size] and each token:
//   S *= exp(log_decay); S += key (x) update; out = scale * query S.
// The update is beta * value, or under the `delta_rule` beta * (value - key S). `log_decay` has a
// value for each head, or for each row of S.
typedef struct {
  PitonTensor out, query, key, value, log_decay, beta;
  PitonStateCache state_cache;
  PitonBatch batch;  // Only `query_start_loc` is read.
  float scale;
  bool delta_rule;
} PitonSsmScan;

// Hyper-connections, before a layer: mixes the residual `streams` [num_tokens, num_streams,
// hidden_size] into the layer's input. `mixing` gets each stream's weight for the layer's output,
// and then the matrix [from, to] that mixes the streams.
typedef struct {
  PitonTensor out, mixing, streams, weight;
  const float *scales, *offsets;
  float norm_epsilon, epsilon;
  int64_t iterations;
} PitonHyperConnectionPre;

// Hyper-connections, after a layer: mixes the streams, and adds the layer's output x to each.
typedef struct {
  PitonTensor out, streams, x, mixing;
} PitonHyperConnectionPost;

// MLA, for prefill and decode. Each weight has a matrix for each head: `key_up` and `value_up`
// expand a latent, and `absorb` is the transpose of `key_up`. A request with `expand_threshold`
// query tokens or more takes the expanded form, unless that is 0. So a token's bits depend on its
// request's query length, which holds for no other kernel.
typedef struct {
  PitonTensor out, query, query_rope;
  PitonLogSumExp log_sum_exp;
  PitonKVCache cache;
  PitonBatch batch;
  PitonWeight absorb, key_up, value_up;
  float scale;
  int64_t expand_threshold;
} PitonMlaAttention;

// Merges attention over disjoint sets of keys by their log-sum-exps.
typedef struct {
  PitonTensor out, partial_out;  // `partial_out` is [num_tokens, num_parts * num_heads, head size].
  PitonLogSumExp log_sum_exp;
  const float* partial_lse;  // [num_tokens, num_parts, num_heads]
  int64_t num_parts;
} PitonMergeAttention;

// Applies sampling penalties to `logits` in place. Each row of logits has three `history_offsets`
// into `token_ids`: where its prompt starts, where its output starts, and where that ends. Its
// `penalties` are {repetition, frequency, presence}.
typedef struct {
  PitonTensor logits;
  const int32_t* token_ids;
  int64_t num_token_ids;
  const int32_t (*history_offsets)[3];
  const float (*penalties)[3];
} PitonPenalize;

// Edits `logits` in place, with a part for whole rows and then a part for single logits. Row r
// takes row `table_rows[r]` of the table, unless that is -1. An index is row * vocab_size + token.
// With `biases` as the table, both parts add. With `bitmasks`, a clear bit sets its token's logit
// to minus infinity, and `values` replace the logits at `indices`.
typedef struct {
  PitonTensor logits;
  const int32_t* table_rows;
  const float* biases;      // [table_size, vocab_size], or null.
  const int32_t* bitmasks;  // [table_size, vocab_size / 32 rounded up], or null.
  int64_t table_size;
  const int64_t* indices;
  const float* values;
  int64_t num_indices;
  bool adds;
} PitonEditLogits;

// Samples a token from each row of logits, with temperature, min-p, top-k and top-p. Writes -1 for
// a row that holds a NaN or allows no token.
typedef struct {
  int64_t* token_ids;
  PitonTensor logits;
  const float *temperature, *top_p, *min_p;
  const int64_t *top_k, *seeds, *positions;
  // Optional: by how much each sampled token's logit could fall before another token would win.
  float* margins;
} PitonSample;

// Maps expert ids for EP and EPLB: out = table[topk_ids, replica_key % num_replicas], or -1 where
// the id or the token's key is negative. `load` counts the other ids. Null keys are all 0.
typedef struct {
  int32_t* out;
  const int32_t *topk_ids, *table;
  const int64_t* replica_keys;
  int64_t* load;
  int64_t top_k, num_experts, num_replicas, ids_stride, key_stride;
} PitonMapExperts;

// [num_tokens, world_size, width] of any dtype. Strides count bytes. A piece is one token's row for
// one rank.
typedef struct {
  void* data;
  int64_t row_stride, rank_stride;
} PitonPieces;

// All-reduce, all-gather, reduce-scatter, all-to-all or a ring shift, in shared memory. For each
// token a rank sends one piece to all ranks, or if it `scatters` a different piece to each. It
// gathers the pieces that it receives, or `sums` them, or in a `ring` takes the previous rank's.
typedef struct {
  PitonLink* link;
  PitonPieces in, out;
  int64_t bytes;  // Of a piece.
  bool scatters, sums, ring;
  PitonDtype dtype;  // Of what is summed.
  // [num_tokens, world_size, top_k], or null. For MoE dispatch and combine: a token then passes
  // only between its own rank and the ranks that hold its experts.
  const int32_t* topk_ids;
  int64_t top_k, experts_per_rank;
  PitonLinear gemm;  // If it has an x, its output takes the place of `in`.
} PitonExchange;

// Broadcasts bytes from the rank `root`. It does not depend on `num_tokens`.
typedef struct {
  PitonLink* link;
  uint8_t* data;
  int64_t bytes, root;
} PitonBroadcast;

// The table of kernels: X(name, Args) declares piton_<name>, and the kernel <name> in kernels/.
#define PITON_KERNELS(X)                               \
  X(linear, PitonLinear)                               \
  X(moe_route, PitonMoeRoute)                          \
  X(moe_experts, PitonMoeExperts)                      \
  X(map_experts, PitonMapExperts)                      \
  X(exchange, PitonExchange)                           \
  X(broadcast, PitonBroadcast)                         \
  X(quantize_blocks, PitonQuantizeBlocks)              \
  X(measure_channels, PitonMeasureChannels)            \
  X(requantize, PitonRequantize)                       \
  X(embedding, PitonEmbedding)                         \
  X(norm, PitonNorm)                                   \
  X(activate, PitonActivate)                           \
  X(elementwise, PitonElementwise)                     \
  X(token_chain, PitonTokenChain)                      \
  X(integer_elementwise, PitonIntegerElementwise)      \
  X(linear_by_head, PitonLinearByHead)                 \
  X(apply_lora, PitonLora)                             \
  X(rotary, PitonRotary)                               \
  X(write_kv_cache, PitonWriteKVCache)                 \
  X(read_kv_cache, PitonReadKVCache)                   \
  X(paged_attention, PitonAttention)                   \
  X(mla_attention, PitonMlaAttention)                  \
  X(dense_attention, PitonDenseAttention)              \
  X(indexer_topk, PitonIndexerTopk)                    \
  X(expand_pools, PitonExpandPools)                    \
  X(dsa_attention, PitonDsaAttention)                  \
  X(compress_kv, PitonCompressKV)                      \
  X(block_topk, PitonBlockTopk)                        \
  X(block_sparse_attention, PitonBlockSparseAttention) \
  X(causal_conv1d, PitonCausalConv1d)                  \
  X(ssm_scan, PitonSsmScan)                            \
  X(hyper_connection_pre, PitonHyperConnectionPre)     \
  X(hyper_connection_post, PitonHyperConnectionPost)   \
  X(merge_attention, PitonMergeAttention)              \
  X(edit_logits, PitonEditLogits)                      \
  X(penalize, PitonPenalize)                           \
  X(sample, PitonSample)

#define PITON_DECLARE(name, Args) \
  const char* piton_##name(PitonRuntime* runtime, const Args* args, int64_t num_tokens);
PITON_KERNELS(PITON_DECLARE)
#undef PITON_DECLARE

#ifdef __cplusplus
}
#endif
