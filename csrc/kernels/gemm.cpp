#include "kernels/gemm.h"

#include <vector>

#include "kernels/float_format.h"
#include "kernels/integer_format.h"
#include "kernels/slab.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kTasksPerThread = 16;

// Runs body(slab, index, thread) for each index below count(slab), as one job for all the slabs.
template <class Slabs, class Count, class Body>
void run_all(ThreadPool& pool, const Slabs& slabs, Count count, const Body& body) {
  std::vector<int64_t> starts(slabs.size() + 1);
  for (size_t i = 0; i < slabs.size(); ++i) starts[i + 1] = starts[i] + (slabs[i].*count)();
  pool.run(starts.back(), [&](int64_t task, int thread) {
    const int64_t i = std::ranges::upper_bound(starts, task) - starts.begin() - 1;
    body(slabs[i], task - starts[i], thread);
  });
}

template <class Format>
void multiply_as(PitonRuntime& runtime, const PitonWeight& weight,
                 std::span<const Product> products, PitonGate gate) {
  const Format format(weight, products[0].x.type);
  const int64_t threads = runtime.pool.threads();
  std::vector<Slab<Format>> slabs;
  slabs.reserve(products.size());
  int64_t floats = 0, thread_floats = 0;
  for (const Product& product : products) {
    slabs.emplace_back(format, weight, product, gate, threads,
                       ceil_div(kTasksPerThread, products.size()));
    floats += slabs.back().floats();
    thread_floats = std::max(thread_floats, slabs.back().thread_floats());
  }
  float* scratch = runtime.scratch.take<float>(floats + threads * thread_floats);
  for (auto& slab : slabs) slab.place(std::exchange(scratch, scratch + slab.floats()));

  run_all(runtime.pool, slabs, &Slab<Format>::tiles, [&](auto& slab, int64_t tile, int thread) {
    slab.gather(tile, scratch + thread * thread_floats);
  });
  run_all(runtime.pool, slabs, &Slab<Format>::tasks, [&](auto& slab, int64_t task, int thread) {
    slab.multiply(task, scratch + thread * thread_floats);
  });
}

}  // namespace

void multiply(PitonRuntime& runtime, const PitonWeight& weight, std::span<const Product> products,
              PitonGate gate) {
  const auto as = [&]<class Format>(std::type_identity<Format>) {
    multiply_as<Format>(runtime, weight, products, gate);
  };
  using std::type_identity;
  switch (weight.storage) {
    case PITON_PLAIN:
      return with_type(weight.type,
                       [&]<class T>() { as(type_identity<FloatFormat<T, PanelReader<T>>>()); });
    case PITON_COMPRESSED:
      return as(type_identity<FloatFormat<BFloat16, CompressedReader>>());
    case PITON_INT8:
      return as(type_identity<IntegerFormat<8>>());
    case PITON_INT4:
      return as(type_identity<IntegerFormat<4>>());
    case PITON_FLOAT8:
      return with_type(products[0].x.type, [&]<class T>() {
        as(type_identity<FloatFormat<BFloat16, Float8Reader, Operand<T>>>());
      });
  }
}

void multiply_heads(PitonRuntime& runtime, const PitonWeight& weight, int64_t first_head,
                    PitonTensor out, PitonTensor x, int64_t rows) {
  out.width = weight.columns;
  x.width = weight.depth;
  std::vector<Product> products;
  for (int64_t head = 0; head < out.heads; ++head) {
    products.push_back(
        {first_head + head, rows, starting_at(out, 0, head), starting_at(x, 0, head)});
    // A bound on the rows that the multiply copies at a time.
    if (head + 1 < out.heads && int64_t(products.size()) * rows < 4 * kSlabRows) continue;
    multiply(runtime, weight, products);
    products.clear();
  }
}

}  // namespace piton::PITON_ISA
