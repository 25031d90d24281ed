// Multi-head latent attention, in whichever of its two forms is cheaper for a request.
//
// Absorbed: each head's query is projected into the latent space, all heads attend to the cache as
// it is, and each result is projected to a value. Expanded: the request's latents are projected to
// keys and values, a few heads at a time, for plain attention.
#include <numeric>
#include <vector>

#include "kernels/attention.h"
#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "kernels/kv_cache_rows.h"

namespace piton::PITON_ISA {
namespace {

// What either form stages at a time, unless one row or one head alone is more.
constexpr int64_t kStagedBytes = 24 << 20;

template <class T>
class LatentAttention {
 public:
  LatentAttention(PitonRuntime& runtime, const PitonLatentAttention& args)
      : runtime_(runtime),
        args_(args),
        batch_(args.batch),
        heads_(args.query.heads),
        latent_(padded(args.cache.key_width)),
        rotary_(args.cache.value_width) {}

  void run(int64_t rows) const {
    int64_t first = 0, request = 0;
    for (; batch_.query_starts[request] < rows; ++request) {
      const int64_t count = batch_.query_starts[request + 1] - batch_.query_starts[request];
      // Single rows stay together, whatever they see: each projection reads all the weights.
      const bool empty = batch_.seq_lens[request] == 0 && count > 1;
      if (!empty && (args_.expand_from == 0 || count < args_.expand_from)) continue;
      absorb(first, request);
      if (batch_.seq_lens[request] == 0) {
        see_nothing(batch_, request, args_.out, args_.log_sum_exp);
      } else {
        expand(request);
      }
      first = request + 1;
    }
    absorb(first, request);
  }

 private:
  static constexpr PitonType kType = kTypeOf<T>;

  void absorb(int64_t first_request, int64_t end_request) const {
    const int64_t begin = batch_.query_starts[first_request],
                  end = batch_.query_starts[end_request];
    const int64_t row_bytes = heads_ * (2 * latent_ + rotary_) * sizeof(T);
    const int64_t most = std::clamp<int64_t>(kStagedBytes / row_bytes, 1, kSlabRows);
    for (int64_t row = begin, request = first_request; row < end; row += most) {
      while (batch_.query_starts[request + 1] <= row) ++request;
      absorb_rows(request, row, std::min(most, end - row));
    }
  }

  // The rows begin within `first_request`, and may end within a later one.
  void absorb_rows(int64_t first_request, int64_t first_row, int64_t rows) const {
    std::vector<int32_t> starts{0}, lengths;
    for (int64_t request = first_request; starts.back() < rows; ++request) {
      const int64_t end = batch_.query_starts[request + 1] - first_row;
      starts.push_back(std::min(end, rows));
      lengths.push_back(batch_.seq_lens[request] - (batch_.causal ? end - starts.back() : 0));
    }
    T* memory = runtime_.staging.take<T>(rows * heads_ * (2 * latent_ + rotary_));
    PitonTensor mixed = rows_at(memory, kType, heads_, latent_);
    const PitonTensor query =
        rows_at(memory + rows * heads_ * latent_, kType, heads_, latent_ + rotary_);
    mixed.width = args_.cache.key_width;

    multiply_heads(runtime_, args_.absorb, 0, query, starting_at(args_.query, first_row), rows);
    for_each_head(runtime_, query, rows, [&](int64_t row, int64_t head) {
      T* own = static_cast<T*>(Row(query, row, head).data);
      std::fill(own + mixed.width, own + latent_, T{});
      std::memcpy(own + latent_, Row(args_.rotary_query, first_row + row, head).data,
                  rotary_ * sizeof(T));
    });
    const PitonBatch batch{starts.data(),
                           lengths.data(),
                           batch_.block_table + first_request * batch_.table_width,
                           int64_t(lengths.size()),
                           batch_.table_width,
                           batch_.causal};
    attend_to_latents(runtime_,
                      {.out = mixed,
                       .query = query,
                       .log_sum_exp = starting_at(args_.log_sum_exp, first_row),
                       .cache = args_.cache,
                       .batch = batch,
                       .scale = args_.scale},
                      rows);
    multiply_heads(runtime_, args_.value_up, 0, starting_at(args_.out, first_row), mixed, rows);
  }

  void expand(int64_t request) const {
    const int64_t rows = batch_.query_starts[request + 1] - batch_.query_starts[request];
    const int64_t tokens = padded(batch_.seq_lens[request]);
    const int64_t key = padded(args_.query.width + rotary_), value = padded(args_.out.width);
    const int64_t per_head = (tokens + kSlabRows) * (key + value) + rows * key;
    const int64_t most = std::clamp<int64_t>(kStagedBytes / (per_head * sizeof(T)), 1, heads_);
    const int64_t parts = ceil_div(heads_, most);
    T* memory = runtime_.staging.take<T>(most * per_head + kSlabRows * (latent_ + padded(rotary_)));
    for (int64_t part = 0; part < parts; ++part)
      expand_heads(request, {heads_, parts, part}, memory);
  }

  void expand_heads(int64_t request, Share heads, T* memory) const {
    const int64_t first_row = batch_.query_starts[request];
    const int32_t rows = batch_.query_starts[request + 1] - first_row;
    const int32_t length = batch_.seq_lens[request];
    const int64_t plain = args_.query.width, key = plain + rotary_, value = args_.out.width;
    const auto take = [&](int64_t count) { return std::exchange(memory, memory + count); };

    const int64_t slots = heads.size() * padded(length);
    const PitonCache expanded{.keys = take(slots * padded(key)),
                              .values = take(slots * padded(value)),
                              .type = kType,
                              .blocks = 1,
                              .block_size = padded(length),
                              .heads = heads.size(),
                              .key_width = key,
                              .value_width = value};
    const PitonTensor query = rows_at(take(rows * heads.size() * key), kType, heads.size(), key);
    for (int64_t token = 0; token < length; token += kSlabRows) {
      expand_tokens(request, token, std::min(kSlabRows, length - token), heads, expanded, memory);
    }
    for_each_head(runtime_, query, rows, [&](int64_t row, int64_t head) {
      const Row own(query, row, head);
      copy(Row(args_.query, first_row + row, heads.begin + head), own.part(0, plain));
      copy(Row(args_.rotary_query, first_row + row, heads.begin + head), own.part(plain, rotary_));
    });
    const int32_t starts[] = {0, rows}, block = 0;
    attention(runtime_,
              {.out = starting_at(args_.out, first_row, heads.begin),
               .query = query,
               .log_sum_exp = starting_at(args_.log_sum_exp, first_row, heads.begin),
               .cache = expanded,
               .batch = {starts, &length, &block, 1, 1, batch_.causal},
               .scale = args_.scale},
              rows);
  }

  void expand_tokens(int64_t request, int64_t first, int64_t count, Share heads,
                     const PitonCache& expanded, T* memory) const {
    const auto take = [&](int64_t own_heads, int64_t width) {
      return rows_at(std::exchange(memory, memory + count * own_heads * width), kType, own_heads,
                     width);
    };
    PitonTensor cached = take(1, latent_ + padded(rotary_));
    const PitonTensor keys = take(heads.size(), expanded.key_width);
    const PitonTensor values = take(heads.size(), expanded.value_width);

    const int32_t* blocks = batch_.block_table + request * batch_.table_width;
    const int64_t block_size = args_.cache.block_size;
    for_each_head(runtime_, cached, count, [&](int64_t row, int64_t) {
      const CachedToken token(args_.cache, blocks[(first + row) / block_size], 0,
                              (first + row) % block_size);
      T* own = static_cast<T*>(Row(cached, row).data);
      token.read(kKeys, own);
      token.read(kValues, own + latent_);
      for (int64_t head = 0; head < keys.heads; ++head) {
        std::memcpy(Row(keys, row, head).address(args_.query.width), own + latent_,
                    rotary_ * sizeof(T));
      }
    });
    cached.head_stride = 0;
    multiply_heads(runtime_, args_.key_up, heads.begin, keys, cached, count);
    multiply_heads(runtime_, args_.value_up, heads.begin, values, cached, count);

    int64_t slots[kSlabRows];
    std::iota(slots, slots + count, first);
    write_kv_cache(runtime_, {.cache = expanded, .key = keys, .value = values, .slots = slots},
                   count);
  }

  PitonRuntime& runtime_;
  const PitonLatentAttention& args_;
  const PitonBatch& batch_;
  const int64_t heads_, latent_, rotary_;
};

}  // namespace

void latent_attention(PitonRuntime& runtime, const PitonLatentAttention& args, int64_t rows) {
  with_type(args.query.type, [&]<class T>() { LatentAttention<T>(runtime, args).run(rows); });
}

}  // namespace piton::PITON_ISA
