#include "weights/pack_fields.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "weights/panel.h"

namespace piton {
namespace {

// A task goes through 32 rows in blocks of so many words, which keeps both sides of the
// transposition in the L1 cache.
constexpr int64_t kBlockWords = 16, kTaskWords = 1024;

// Exchanges the bits in `mask` with those `distance` above them.
uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t changed = (word ^ word >> distance) & mask;
  return word ^ changed ^ changed << distance;
}

// Exchanges nibble j of word i with nibble i of word j, in ever smaller blocks.
void transpose_nibbles(uint32_t (&words)[8]) {
  _Pragma("GCC unroll 3") for (int size = 4; size > 0; size /= 2) {
    const uint32_t mask = size == 4 ? 0x0000ffff : size == 2 ? 0x00ff00ff : 0x0f0f0f0f;
    _Pragma("GCC unroll 8") for (int i = 0; i < 8; ++i) {
      if (i & size) continue;
      const uint32_t changed = (words[i] >> 4 * size ^ words[i + size]) & mask;
      words[i] ^= changed << 4 * size;
      words[i + size] ^= changed;
    }
  }
}

// Where a file stores the weights by k, every task reads a little of every page, so all threads
// would take the same page faults. This gives each thread a range of k to fault in first.
void fault_in(ThreadPool& pool, const StoredFields& stored) {
  constexpr int64_t kColumnStep = 8, kRowStep = 2048;
  const auto rows = stored.row_offsets, columns = stored.column_offsets;
  if (columns.back() - columns.front() <= rows.back() - rows.front()) return;
  pool.run(ceil_div(columns.size(), kColumnStep), [&](int64_t task, int) {
    const volatile uint8_t* bytes = stored.bytes;
    for (size_t row = 0; row < rows.size(); row += kRowStep) {
      bytes[(rows[row] + columns[task * kColumnStep]) * stored.field_bits / 8];
    }
  });
}

template <int kBits, bool kMinifloat>
class FieldPacker {
 public:
  FieldPacker(const StoredFields& stored, const int64_t* targets, void* panels)
      : stored_(stored),
        targets_(targets),
        panels_(static_cast<Word*>(panels)),
        k_(stored.column_offsets.size()),
        num_words_(padded(k_) / kPerWord),
        flip_(stored.is_signed && !kMinifloat ? kMiddles : 0) {
    const auto starts_word = [](int64_t offset) { return offset % 8 == 0; };
    is_transposed_ = kBits == 4 && stored.field_bits == 4 && k_ % kPanel == 0 &&
                     std::ranges::all_of(stored.column_offsets, starts_word);
    const auto starts_byte = [&](int64_t offset) { return offset * kBits % 8 == 0; };
    if (stored.field_bits != kBits || !std::ranges::all_of(stored.row_offsets, starts_byte)) return;
    const int64_t* columns = stored.column_offsets.data();
    for (int64_t k = 0; k + kPerWord <= k_ && starts_byte(columns[k]); k += kPerWord) {
      for (int i = 1; i < kPerWord; ++i) {
        if (columns[k + i] != columns[k] + i) return;
      }
      word_bytes_.push_back(columns[k] * kBits / 8);
    }
  }

  void run(ThreadPool& pool) const {
    const int64_t rows = stored_.row_offsets.size(), parts = ceil_div(num_words_, kTaskWords);
    pool.run(ceil_div(rows, kPanel) * parts, [&](int64_t task, int) {
      const int64_t first_row = task / parts * kPanel, first_word = task % parts * kTaskWords;
      const int64_t end = std::min(first_word + kTaskWords, num_words_);
      for (int64_t word = first_word; word < end; word += kBlockWords) {
        const int64_t block_end = std::min(word + kBlockWords, end);
        for (int64_t row = first_row; row < std::min(first_row + kPanel, rows);) {
          if (share_words(row)) {
            transpose_block(std::exchange(row, row + 8), word, block_end);
          } else {
            pack_block(row++, word, block_end);
          }
        }
      }
    });
  }

 private:
  using Word = std::conditional_t<kMinifloat && kBits == 8, uint16_t, uint32_t>;
  static constexpr int kPerWord = 8 * sizeof(Word) / kBits;
  static constexpr uint32_t kMask = (1 << kBits) - 1,
                            kMiddles = kBits == 4 ? 0x88888888 : 0x80808080;

  Word* column_of(int64_t row) const {
    return panels_ + targets_[row] / kPanel * num_words_ * kPanel + targets_[row] % kPanel;
  }

  // Whether the eight rows from `row` on fill one stored word at each k, as in AWQ's layout.
  bool share_words(int64_t row) const {
    if (!is_transposed_ || row + 8 > std::ssize(stored_.row_offsets)) return false;
    const int64_t first = stored_.row_offsets[row] / 8 * 8;
    uint32_t fields = 0;
    for (const int64_t offset : stored_.row_offsets.subspan(row, 8)) {
      if (offset / 8 * 8 == first) fields |= 1 << offset % 8;
    }
    return fields == 0xff;
  }

  void transpose_block(int64_t row, int64_t begin, int64_t end) const {
    const int64_t *offsets = &stored_.row_offsets[row], *columns = stored_.column_offsets.data();
    const uint8_t* bytes = stored_.bytes + offsets[0] / 8 * 4;
    Word* outs[8];
    for (int i = 0; i < 8; ++i) outs[offsets[i] % 8] = column_of(row + i);
    for (int64_t word = begin; word < end; ++word) {
      uint32_t words[8];
      for (int i = 0; i < 8; ++i) std::memcpy(words + i, bytes + columns[8 * word + i] / 2, 4);
      transpose_nibbles(words);
      for (int i = 0; i < 8; ++i) outs[i][word * kPanel] = reordered(words[i] ^ flip_);
    }
  }

  void pack_block(int64_t row, int64_t begin, int64_t end) const {
    const int64_t offset = stored_.row_offsets[row];
    Word* out = column_of(row);
    const int64_t num_whole = word_bytes_.size(), *word_bytes = word_bytes_.data();
    const uint8_t* bytes = stored_.bytes + offset * stored_.field_bits / 8;
    // The rows, or in GPTQ's layout the words, are too many streams for the hardware's prefetcher.
    if (const int64_t later = begin + 4 * kBlockWords + row % kBlockWords; later < num_whole) {
      __builtin_prefetch(bytes + word_bytes[later]);
    }
    const uint32_t flip = flip_;
    int64_t word = begin;
    for (; word < std::min(end, num_whole); ++word) {
      Word fields;
      std::memcpy(&fields, bytes + word_bytes[word], sizeof fields);
      out[word * kPanel] = reordered(fields ^ flip);
    }
    for (; word < end; ++word) out[word * kPanel] = reordered(gathered(offset, word * kPerWord));
  }

  // Returns the weights from `k` on, which are zeros past the row's end.
  uint32_t gathered(int64_t offset, int64_t k) const {
    const int64_t* columns = stored_.column_offsets.data() + std::min(k, k_);
    const int halves = stored_.field_bits == 4;
    const auto field = [&](int i) -> uint32_t {
      const int64_t at = offset + columns[i];
      return ((stored_.bytes[at >> halves] >> (at & halves) * 4 ^ flip_) & kMask) << i * kBits;
    };
    uint32_t fields = 0;
    if (k + kPerWord <= k_) {
      for (int i = 0; i < kPerWord; ++i) fields |= field(i);
      return fields;
    }
    const uint32_t zeros = kMinifloat ? 0 : kMiddles;
    for (int i = 0; i < kPerWord; ++i) fields |= k + i < k_ ? field(i) : zeros & kMask << i * kBits;
    return fields;
  }

  // Takes fields in the order of k to the order of a panel's word.
  static Word reordered(uint32_t fields) {
    if (kBits == 8) return fields;
    return kMinifloat ? swap_bits(swap_bits(fields, 0x00f000f0, 4), 0x0000ff00, 8)
                      : swap_bits(swap_bits(fields, 0x0000ff00, 8), 0x00f000f0, 4);
  }

  const StoredFields& stored_;
  const int64_t* const targets_;
  Word* const panels_;
  const int64_t k_, num_words_;
  const uint32_t flip_;
  // Whether a stored word may hold one k of several rows.
  bool is_transposed_;
  // Where the leading words start in a row, as far as each has its fields together and in order.
  std::vector<int64_t> word_bytes_;
};

}  // namespace

void pack_fields(ThreadPool& pool, const StoredFields& stored, const int64_t* targets, int64_t bits,
                 bool is_minifloat, void* panels) {
  fault_in(pool, stored);
  if (bits == 4 && is_minifloat) return FieldPacker<4, true>(stored, targets, panels).run(pool);
  if (bits == 4) return FieldPacker<4, false>(stored, targets, panels).run(pool);
  if (is_minifloat) return FieldPacker<8, true>(stored, targets, panels).run(pool);
  FieldPacker<8, false>(stored, targets, panels).run(pool);
}

}  // namespace piton
