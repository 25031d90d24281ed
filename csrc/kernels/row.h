// Reading and writing tensors of any float type a vector at a time, and sharing out their rows.
#pragma once

#include <algorithm>
#include <cstddef>

#include "kernels/simd.h"
#include "runtime/runtime.h"

namespace piton::PITON_ISA {

// One head of one row. It reads as zeros past its width, and takes no writes there.
struct Row {
  constexpr Row(void* data, PitonType type, int64_t width) : data(data), type(type), width(width) {}

  explicit Row(const PitonTensor& tensor, int64_t row = 0, int64_t head = 0)
      : Row(tensor.data, tensor.type, tensor.width) {
    if (data) data = address(row * tensor.row_stride + head * tensor.head_stride);
  }

  explicit operator bool() const { return data != nullptr; }

  void* address(int64_t at) const { return static_cast<std::byte*>(data) + at * size_of(type); }
  Row part(int64_t at, int64_t count) const { return {address(at), type, count}; }

  // The same row, which must hold T. Telling the compiler so saves a branch on every access.
  template <class T>
  Row of() const {
    return {data, kTypeOf<T>, width};
  }

  PITON_INLINE Floats load(int64_t at) const {
    if (at + kLanes > width) [[unlikely]] {
      return load_edge(*this, at);
    }
    return with_type(type, [&]<class T>() { return PITON_ISA::load(static_cast<T*>(data) + at); });
  }

  PITON_INLINE void store(int64_t at, Floats x) const {
    if (at + kLanes > width) [[unlikely]] {
      return store_edge(*this, at, x);
    }
    with_type(type, [&]<class T>() { PITON_ISA::store(static_cast<T*>(data) + at, x); });
  }

  float element(int64_t at) const { return load(at)[0]; }

  // x as it would read back from this row.
  PITON_INLINE Floats round(Floats x) const {
    return with_type(type, [&]<class T>() { return round_to<T>(x); });
  }

  void* data;
  PitonType type;
  int64_t width;

 private:
  [[gnu::noinline]] static Floats load_edge(Row row, int64_t at) {
    if (at >= row.width) return Floats{};
    return with_type(row.type, [&]<class T>() {
      T whole[kLanes] = {};
      std::memcpy(whole, row.address(at), (row.width - at) * sizeof(T));
      return PITON_ISA::load(whole);
    });
  }

  [[gnu::noinline]] static void store_edge(Row row, int64_t at, Floats x) {
    if (at >= row.width) return;
    with_type(row.type, [&]<class T>() {
      T whole[kLanes];
      PITON_ISA::store(whole, x);
      std::memcpy(row.address(at), whole, (row.width - at) * sizeof(T));
    });
  }
};

constexpr Row kZeros(nullptr, PITON_FLOAT32, 0);

// `tensor` from this row and head on.
inline PitonTensor starting_at(PitonTensor tensor, int64_t row, int64_t head = 0) {
  tensor.data = Row(tensor, row, head).data;
  return tensor;
}

inline PitonLogSumExp starting_at(PitonLogSumExp sums, int64_t row, int64_t head = 0) {
  if (sums.data) sums.data += row * sums.row_stride + head;
  return sums;
}

// Contiguous rows [heads, width] at `data`.
inline PitonTensor rows_at(void* data, PitonType type, int64_t heads, int64_t width) {
  return {data, type, heads, width, heads * width, width};
}

// Fills `to`, with zeros past the width of `from`.
inline void copy(Row from, Row to) {
  for (int64_t at = 0; at < to.width; at += kLanes) to.store(at, from.load(at));
}

// Part `index` of [0, total) cut into `parts` nearly equal ones.
struct Share {
  Share(int64_t total, int64_t parts, int64_t index)
      : begin(total * index / parts), end(total * (index + 1) / parts) {}
  int64_t size() const { return end - begin; }

  int64_t begin, end;
};

// Calls body(row, head) for all of `tensor`. Work too small to repay a hand-over stays on this
// thread.
template <class Body>
void for_each_head(PitonRuntime& runtime, const PitonTensor& tensor, int64_t rows,
                   const Body& body) {
  constexpr int64_t kElementsPerTask = 8192;
  const int64_t elements = rows * tensor.heads * tensor.width;
  const int64_t tasks = std::min(rows, ceil_div(elements, kElementsPerTask));
  runtime.pool.run(tasks, [&](int64_t task, int) {
    const Share share(rows, tasks, task);
    for (int64_t row = share.begin; row < share.end; ++row) {
      for (int64_t head = 0; head < tensor.heads; ++head) body(row, head);
    }
  });
}

}  // namespace piton::PITON_ISA
