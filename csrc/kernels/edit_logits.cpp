// Logit biases and bans on logits [num_logits, vocab_size]. A row costs one pass if it has a row of
// the table, and otherwise only its listed logits.
#include <bit>
#include <limits>

#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kWordBits = 32;

// Sets the first `count` logits to minus infinity where their bits are clear. It has no branch, so
// that the compiler vectorizes it: a grammar's bits are unpredictable.
inline void mask_word(float* logits, uint32_t word, int64_t count) {
  constexpr auto kBanned = std::bit_cast<uint32_t>(-std::numeric_limits<float>::infinity());
  for (int64_t bit = 0; bit < count; ++bit) {
    const uint32_t keep = -(word >> uint32_t(bit) & 1);
    logits[bit] =
        std::bit_cast<float>((std::bit_cast<uint32_t>(logits[bit]) & keep) | (kBanned & ~keep));
  }
}

void mask(float* logits, const int32_t* words, int64_t vocab_size) {
  const int64_t whole = vocab_size / kWordBits, rest = vocab_size % kWordBits;
  for (int64_t at = 0; at < whole; ++at) mask_word(logits + at * kWordBits, words[at], kWordBits);
  if (rest) mask_word(logits + whole * kWordBits, words[whole], rest);
}

}  // namespace

void edit_logits(PitonRuntime& runtime, const PitonEditLogits& args, int64_t num_logits) {
  const int64_t vocab_size = args.logits.width;
  const auto logits_of = [&](int64_t row) {
    return static_cast<float*>(Row(args.logits, row).data);
  };
  if (args.table_size) {
    runtime.pool.run(num_logits, [&](int64_t row, int) {
      const int64_t table_row = args.table_rows[row];
      if (table_row < 0) return;
      float* logits = logits_of(row);
      if (args.adds) {
        const float* biases = args.biases + table_row * vocab_size;
        for (int64_t token = 0; token < vocab_size; ++token) logits[token] += biases[token];
      } else {
        const int64_t num_words = (vocab_size + kWordBits - 1) / kWordBits;
        mask(logits, args.bitmasks + table_row * num_words, vocab_size);
      }
    });
  }
  for (int64_t at = 0; at < args.num_indices; ++at) {
    float& logit = logits_of(args.indices[at] / vocab_size)[args.indices[at] % vocab_size];
    logit = args.adds ? logit + args.values[at] : args.values[at];
  }
}

}  // namespace piton::PITON_ISA
