// MLA (multi-head latent attention): the decode and prefill kernel. Each request takes the cheaper
// of two forms.
//
// Absorbed, for decode and short queries: a GEMM for each head takes the query into the latent
// space (M = tokens, N = kv_lora_rank, K = qk_nope_head_dim), all heads attend to the KV cache as
// it is, and a second GEMM takes each result to a value (N = v_head_dim, K = kv_lora_rank).
//
// Expanded, for long prefills: GEMMs take the request's latents to keys and values (M = sequence
// length, K = kv_lora_rank), a few heads at a time, for ordinary paged attention.
#include <numeric>
#include <vector>

#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "kernels/kv_cache_rows.h"
#include "kernels/paged_attention.h"

namespace piton::PITON_ISA {
namespace {

// Either form stages the larger of these at a time, unless one token or one head alone is more.
constexpr int64_t kStagedBytes = 24 << 20, kStagedBytesPerThread = 2 << 20;

template <class T>
class MlaAttention {
 public:
  MlaAttention(PitonRuntime& runtime, const PitonMlaAttention& args)
      : runtime_(runtime),
        args_(args),
        batch_(args.batch),
        num_heads_(args.query.num_heads),
        padded_latent_size_(padded(args.cache.key_head_size)),
        rope_size_(args.cache.value_head_size),
        staged_bytes_(std::max(kStagedBytes, runtime.pool.threads() * kStagedBytesPerThread)) {}

  void run(int64_t num_tokens) const {
    int64_t first = 0, request = 0;
    for (; batch_.query_start_loc[request] < num_tokens; ++request) {
      const int64_t query_len =
          batch_.query_start_loc[request + 1] - batch_.query_start_loc[request];
      // Decode tokens stay together even with empty sequences, since each GEMM reads all the
      // weights.
      const bool empty = batch_.seq_lens[request] == 0 && query_len > 1;
      if (!empty && (args_.expand_threshold == 0 || query_len < args_.expand_threshold)) continue;
      absorb(first, request);
      if (batch_.seq_lens[request] == 0) {
        write_empty_result(batch_, request, args_.out, args_.log_sum_exp);
      } else {
        expand(request);
      }
      first = request + 1;
    }
    absorb(first, request);
  }

 private:
  static constexpr PitonDtype kDtype = kDtypeOf<T>;

  void absorb(int64_t first_request, int64_t end_request) const {
    const int64_t begin = batch_.query_start_loc[first_request],
                  end = batch_.query_start_loc[end_request];
    const int64_t token_bytes = num_heads_ * (2 * padded_latent_size_ + rope_size_) * sizeof(T);
    const int64_t max_tokens = std::max<int64_t>(staged_bytes_ / token_bytes, 1);
    for (int64_t token = begin, request = first_request; token < end; token += max_tokens) {
      while (batch_.query_start_loc[request + 1] <= token) ++request;
      absorb_tokens(request, token, std::min(max_tokens, end - token));
    }
  }

  // The tokens begin within `first_request`, and may end within a later request.
  void absorb_tokens(int64_t first_request, int64_t first_token, int64_t num_tokens) const {
    std::vector<int32_t> starts{0}, lengths;
    for (int64_t request = first_request; starts.back() < num_tokens; ++request) {
      const int64_t end = batch_.query_start_loc[request + 1] - first_token;
      starts.push_back(std::min(end, num_tokens));
      lengths.push_back(batch_.seq_lens[request] - (batch_.causal ? end - starts.back() : 0));
    }
    T* memory =
        runtime_.staging.take<T>(num_tokens * num_heads_ * (2 * padded_latent_size_ + rope_size_));
    PitonTensor latent_out = rows_at(memory, kDtype, num_heads_, padded_latent_size_);
    const PitonTensor query = rows_at(memory + num_tokens * num_heads_ * padded_latent_size_,
                                      kDtype, num_heads_, padded_latent_size_ + rope_size_);
    latent_out.width = args_.cache.key_head_size;

    gemm_by_head(runtime_, args_.absorb, 0, query, starting_at(args_.query, first_token),
                 num_tokens);
    for_each_head(runtime_, query, num_tokens, [&](int64_t token, int64_t head) {
      T* staged = static_cast<T*>(Row(query, token, head).data);
      std::fill(staged + latent_out.width, staged + padded_latent_size_, T{});
      std::memcpy(staged + padded_latent_size_,
                  Row(args_.query_rope, first_token + token, head).data, rope_size_ * sizeof(T));
    });
    const PitonBatch batch{starts.data(),
                           lengths.data(),
                           batch_.block_table + first_request * batch_.block_table_stride,
                           int64_t(lengths.size()),
                           batch_.block_table_stride,
                           batch_.causal};
    latent_paged_attention(runtime_,
                           {.out = latent_out,
                            .query = query,
                            .log_sum_exp = starting_at(args_.log_sum_exp, first_token),
                            .cache = args_.cache,
                            .batch = batch,
                            .scale = args_.scale},
                           num_tokens);
    gemm_by_head(runtime_, args_.value_up, 0, starting_at(args_.out, first_token), latent_out,
                 num_tokens);
  }

  void expand(int64_t request) const {
    const int64_t num_tokens =
        batch_.query_start_loc[request + 1] - batch_.query_start_loc[request];
    const int64_t padded_seq_len = padded(batch_.seq_lens[request]);
    const int64_t key_size = padded(args_.query.width + rope_size_),
                  value_size = padded(args_.out.width);
    const int64_t per_head = padded_seq_len * (key_size + value_size) + num_tokens * key_size;
    const int64_t parts =
        ceil_div(num_heads_, std::max<int64_t>(staged_bytes_ / (per_head * sizeof(T)), 1));
    const int64_t max_heads = ceil_div(num_heads_, parts);
    // A round expands enough tokens to give each thread two slabs, also of a single head.
    const int64_t round_tokens =
        std::min(padded_seq_len, kSlabRows * ceil_div(2 * runtime_.pool.threads(), max_heads));
    const int64_t per_token =
        max_heads * (key_size + value_size) + padded_latent_size_ + padded(rope_size_);
    T* memory = runtime_.staging.take<T>(max_heads * per_head + round_tokens * per_token);
    for (int64_t part = 0; part < parts; ++part)
      expand_heads(request, {num_heads_, parts, part}, round_tokens, memory);
  }

  void expand_heads(int64_t request, Range heads, int64_t round_tokens, T* memory) const {
    const int64_t first_token = batch_.query_start_loc[request];
    const int32_t num_tokens = batch_.query_start_loc[request + 1] - first_token;
    const int32_t seq_len = batch_.seq_lens[request];
    const int64_t nope_size = args_.query.width, key_size = nope_size + rope_size_,
                  value_size = args_.out.width;
    const auto take = [&](int64_t count) { return std::exchange(memory, memory + count); };

    const int64_t slots = heads.size() * padded(seq_len);
    const PitonKVCache expanded{.keys = take(slots * padded(key_size)),
                                .values = take(slots * padded(value_size)),
                                .dtype = kDtype,
                                .num_blocks = 1,
                                .block_size = padded(seq_len),
                                .num_heads = heads.size(),
                                .key_head_size = key_size,
                                .value_head_size = value_size};
    const PitonTensor query =
        rows_at(take(num_tokens * heads.size() * key_size), kDtype, heads.size(), key_size);
    for (int64_t position = 0; position < seq_len; position += round_tokens) {
      expand_tokens(request, position, std::min(round_tokens, seq_len - position), heads, expanded,
                    memory);
    }
    for_each_head(runtime_, query, num_tokens, [&](int64_t token, int64_t head) {
      const Row full_query(query, token, head);
      copy(Row(args_.query, first_token + token, heads.begin + head),
           full_query.part(0, nope_size));
      copy(Row(args_.query_rope, first_token + token, heads.begin + head),
           full_query.part(nope_size, rope_size_));
    });
    const int32_t starts[] = {0, num_tokens}, block = 0;
    paged_attention(runtime_,
                    {.out = starting_at(args_.out, first_token, heads.begin),
                     .query = query,
                     .log_sum_exp = starting_at(args_.log_sum_exp, first_token, heads.begin),
                     .cache = expanded,
                     .batch = {starts, &seq_len, &block, 1, 1, batch_.causal},
                     .scale = args_.scale},
                    num_tokens);
  }

  void expand_tokens(int64_t request, int64_t first, int64_t count, Range heads,
                     const PitonKVCache& expanded, T* memory) const {
    const auto take = [&](int64_t num_heads, int64_t width) {
      return rows_at(std::exchange(memory, memory + count * num_heads * width), kDtype, num_heads,
                     width);
    };
    PitonTensor cached = take(1, padded_latent_size_ + padded(rope_size_));
    const PitonTensor keys = take(heads.size(), expanded.key_head_size);
    const PitonTensor values = take(heads.size(), expanded.value_head_size);

    const int32_t* blocks = batch_.block_table + request * batch_.block_table_stride;
    const int64_t block_size = args_.cache.block_size;
    for_each_index(runtime_, count, cached.width + 4 * heads.size() * rope_size_,
                   [&](int64_t token, int) {
                     const KVCacheEntry entry(args_.cache, blocks[(first + token) / block_size], 0,
                                              (first + token) % block_size);
                     T* staged = static_cast<T*>(Row(cached, token).data);
                     entry.read(kKeys, staged);
                     entry.read(kValues, staged + padded_latent_size_);
                     for (int64_t head = 0; head < keys.num_heads; ++head) {
                       std::memcpy(Row(keys, token, head).address(args_.query.width),
                                   staged + padded_latent_size_, rope_size_ * sizeof(T));
                     }
                   });
    cached.head_stride = 0;
    gemm_by_head(runtime_, args_.key_up, heads.begin, keys, cached, count);
    gemm_by_head(runtime_, args_.value_up, heads.begin, values, cached, count);

    std::vector<int64_t> slots(count);
    std::iota(slots.begin(), slots.end(), first);
    write_kv_cache(runtime_,
                   {.cache = expanded, .key = keys, .value = values, .slot_mapping = slots.data()},
                   count);
  }

  PitonRuntime& runtime_;
  const PitonMlaAttention& args_;
  const PitonBatch& batch_;
  const int64_t num_heads_, padded_latent_size_, rope_size_, staged_bytes_;
};

}  // namespace

void mla_attention(PitonRuntime& runtime, const PitonMlaAttention& args, int64_t num_tokens) {
  with_dtype(args.query.dtype, [&]<class T>() { MlaAttention<T>(runtime, args).run(num_tokens); });
}

}  // namespace piton::PITON_ISA
