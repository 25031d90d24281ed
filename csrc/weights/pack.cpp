#include "weights/pack.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

namespace piton {
namespace {

template <class T>
void pack_panel(const Matrix& matrix, int64_t panel, T* out) {
  const int64_t columns = std::min(kPanel, matrix.n - panel * kPanel), k = matrix.k;
  const T* source = static_cast<const T*>(matrix.data) + panel * kPanel * k;
  if (columns < kPanel || k < padded(k)) std::fill_n(out, kPanel * padded(k), T{});
  // 32 k at a time, so that both sides of the transposition stay in the L1 cache.
  for (int64_t start = 0; start < k; start += kPanel) {
    const int64_t end = std::min(k, start + kPanel);
    for (int64_t column = 0; column < columns; ++column) {
      const T* from = source + column * k;
      T* to = out + column * kStepK<T>;
      int64_t at = start;
      for (; at + kStepK<T> <= end; at += kStepK<T>) {
        std::memcpy(to + at * kPanel, from + at, kStepK<T> * sizeof(T));
      }
      if (at < end) to[at * kPanel] = from[at];
    }
  }
}

void release_panel(const Matrix& matrix, int64_t panel) {
  const uintptr_t page = sysconf(_SC_PAGESIZE), column_bytes = matrix.k * size_of(matrix.dtype);
  const uintptr_t base = reinterpret_cast<uintptr_t>(matrix.data);
  const uintptr_t begin = (base + panel * kPanel * column_bytes + page - 1) / page * page;
  const uintptr_t end =
      (base + std::min(matrix.n, (panel + 1) * kPanel) * column_bytes) / page * page;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
}

uint8_t high_byte(BFloat16 weight) { return static_cast<uint16_t>(weight) >> 8; }

// Calls body(panel, its plain form, its number of steps) for each panel.
template <class Body>
void for_each_plain_panel(ThreadPool& pool, const Matrix& matrix, const Body& body) {
  const int64_t size = kPanel * padded(matrix.k);
  std::vector<BFloat16> scratch(pool.threads() * size);
  pool.run(matrix.panels(), [&](int64_t panel, int thread) {
    BFloat16* plain = scratch.data() + thread * size;
    pack_panel(matrix, panel, plain);
    body(panel, plain, size / kStepWeights);
  });
}

class Palette {
 public:
  explicit Palette(const PanelHeader& header) {
    indices_.fill(kAbsent);
    for (uint8_t index = 0; index < 16; ++index) indices_[header.palette[index]] = index;
  }

  uint8_t index_of(BFloat16 weight) const { return indices_[high_byte(weight)] & 15; }

  bool covers(const BFloat16* step) const {
    uint8_t seen = 0;
    for (int i = 0; i < kStepWeights; ++i) seen |= indices_[high_byte(step[i])];
    return !(seen & kAbsent);
  }

 private:
  static constexpr uint8_t kAbsent = 16;
  std::array<uint8_t, 256> indices_;
};

void choose_palette(const BFloat16* weights, int64_t count, PanelHeader& header) {
  // Four tallies, because runs of one byte would wait on a single counter.
  int32_t tallies[4][256] = {};
  for (int64_t i = 0; i < count; ++i) ++tallies[i % 4][high_byte(weights[i])];
  const auto uses = [&](uint8_t byte) {
    return tallies[0][byte] + tallies[1][byte] + tallies[2][byte] + tallies[3][byte];
  };
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  std::partial_sort_copy(bytes.begin(), bytes.end(), header.palette, header.palette + 16,
                         [&](uint8_t a, uint8_t b) { return uses(a) > uses(b); });
}

void compress_step(const BFloat16* weights, const Palette& palette, CompressedStep& step) {
  for (int byte = 0; byte < kStepWeights; byte += 8) {
    const BFloat16* run = weights + stored_weight(byte);
    for (int i = 0; i < 8; ++i) step.low[byte + i] = static_cast<uint16_t>(run[i]) & 0xff;
  }
  for (int byte = 0; byte < kStepWeights / 2; byte += 8) {
    const BFloat16 *low = weights + stored_weight(byte), *high = weights + stored_weight(byte + 32);
    for (int i = 0; i < 8; ++i) {
      step.indices[byte + i] = palette.index_of(low[i]) | palette.index_of(high[i]) << 4;
    }
  }
}

}  // namespace

void pack(ThreadPool& pool, const Matrix& matrix, void* panels, bool release) {
  with_dtype(matrix.dtype, [&]<class T>() {
    pool.run(matrix.panels(), [&](int64_t panel, int) {
      pack_panel(matrix, panel, static_cast<T*>(panels) + panel * kPanel * padded(matrix.k));
      if (release) release_panel(matrix, panel);
    });
  });
}

int64_t plan_compression(ThreadPool& pool, const Matrix& matrix, PanelHeader* headers) {
  std::vector<int32_t> escapes(matrix.panels());
  for_each_plain_panel(pool, matrix, [&](int64_t panel, const BFloat16* plain, int64_t steps) {
    choose_palette(plain, steps * kStepWeights, headers[panel]);
    const Palette palette(headers[panel]);
    int32_t count = 0;
    for (int64_t step = 0; step < steps; ++step) {
      count += !palette.covers(plain + step * kStepWeights);
    }
    escapes[panel] = count;
  });
  int32_t total = 0;
  for (int64_t panel = 0; panel < matrix.panels(); ++panel) {
    headers[panel].first_escape = std::exchange(total, total + escapes[panel]);
  }
  return total + 1;
}

void compress(ThreadPool& pool, const Matrix& matrix, const PanelHeader* headers,
              CompressedStep* steps, Escape* escapes, int64_t escape_count, bool release) {
  Escape* const last = escapes + escape_count - 1;
  *last = {.step = -1, .high = {}};
  for_each_plain_panel(pool, matrix, [&](int64_t panel, const BFloat16* plain, int64_t count) {
    if (release) release_panel(matrix, panel);
    const Palette palette(headers[panel]);
    Escape* escape = escapes + headers[panel].first_escape;
    for (int64_t step = panel * count; step < (panel + 1) * count; ++step, plain += kStepWeights) {
      compress_step(plain, palette, steps[step]);
      if (palette.covers(plain) || escape == last) continue;
      escape->step = step;
      for (int i = 0; i < kStepWeights; ++i) escape->high[i] = high_byte(plain[stored_weight(i)]);
      ++escape;
    }
  });
}

}  // namespace piton
