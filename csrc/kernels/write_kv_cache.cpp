// Scatters keys and values into their slots. It writes no byte that belongs to another slot.
#include "kernels/kernels.h"
#include "kernels/kv_cache.h"
#include "kernels/kv_cache_rows.h"
#include "kernels/rope.h"

namespace piton::PITON_ISA {
namespace {

template <class T>
void write_head(const PitonWriteCache& args, int64_t row, int64_t head, T* key) {
  const PitonCache& cache = args.cache;
  const int64_t block = args.slots[row] / cache.block_size;
  const int64_t offset = args.slots[row] % cache.block_size, token = offset % kPanel;
  const CachePanels<T> panels{cache};

  const Row given(args.key, row, head);
  if (args.rotation.positions) {
    rotate<T>(args.rotation, row, given, Row(key, cache.type, given.width));
  } else {
    std::memcpy(key, given.data, given.width * sizeof(T));
  }
  if (cache.layout != PITON_PANELS) {
    const CachedToken cached(cache, block, head, offset);
    cached.write(kKeys, Row(key, kTypeOf<T>, given.width));
    cached.write(kValues, Row(args.value, row, head));
    return;
  }
  // The padding is multiplied too, so it must not keep what the block held before.
  const int64_t depth = padded(given.width);
  std::fill(key + given.width, key + depth, T{});
  T* keys = panels.keys(block, head, offset) + panel_index<T>(token, 0);
  for (int64_t at = 0; at < depth; at += kStepDepth<T>) {
    std::memcpy(keys + at * kPanel, key + at, kStepDepth<T> * sizeof(T));
  }

  const T* value = static_cast<const T*>(Row(args.value, row, head).data);
  for (int64_t start = 0; start < cache.value_width; start += kPanel) {
    T* values = panels.values(block, head, offset) + panels.value_index(token, start);
    const int64_t count = std::min(kPanel, cache.value_width - start);
    for (int64_t at = 0; at < count; ++at) values[at * kStepDepth<T>] = value[start + at];
  }
}

}  // namespace

void write_kv_cache(PitonRuntime& runtime, const PitonWriteCache& args, int64_t rows) {
  with_type(args.cache.type, [&]<class T>() {
    // Neighbouring tokens share cache lines, so a task takes a run of rows of one head.
    constexpr int64_t kTaskRows = 64;
    const int64_t runs = ceil_div(rows, kTaskRows), depth = padded(args.cache.key_width);
    T* keys = runtime.scratch.take<T>(runtime.pool.threads() * depth);
    runtime.pool.run(args.cache.heads * runs, [&](int64_t task, int thread) {
      const Share run(rows, runs, task % runs);
      for (int64_t row = run.begin; row < run.end; ++row) {
        if (args.slots[row] >= 0) write_head(args, row, task / runs, keys + thread * depth);
      }
    });
  });
}

}  // namespace piton::PITON_ISA
