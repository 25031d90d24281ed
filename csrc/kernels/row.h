// Vector access to the rows of a tensor of any float dtype, and parallel loops over tokens.
#pragma once

#include <algorithm>
#include <cstddef>

#include "kernels/simd.h"
#include "runtime/runtime.h"

namespace piton::PITON_ISA {

// A view of one head of one row. Reads past its width give zeros, and writes there are dropped.
struct Row {
  constexpr Row(void* data, PitonDtype dtype, int64_t width)
      : data(data), dtype(dtype), width(width) {}

  explicit Row(const PitonTensor& tensor, int64_t row = 0, int64_t head = 0)
      : Row(tensor.data, tensor.dtype, tensor.width) {
    if (data) data = address(row * tensor.row_stride + head * tensor.head_stride);
  }

  explicit operator bool() const { return data != nullptr; }

  void* address(int64_t at) const { return static_cast<std::byte*>(data) + at * size_of(dtype); }
  Row part(int64_t at, int64_t count) const { return {address(at), dtype, count}; }

  // Returns this row with its dtype known at compile time, which saves a branch on every access.
  // The row must hold T.
  template <class T>
  Row of() const {
    return {data, kDtypeOf<T>, width};
  }

  PITON_INLINE Floats load(int64_t at) const {
    if (at + kLanes > width) [[unlikely]] {
      return load_edge(*this, at);
    }
    return with_dtype(dtype,
                      [&]<class T>() { return PITON_ISA::load(static_cast<T*>(data) + at); });
  }

  PITON_INLINE void store(int64_t at, Floats x) const {
    if (at + kLanes > width) [[unlikely]] {
      return store_edge(*this, at, x);
    }
    with_dtype(dtype, [&]<class T>() { PITON_ISA::store(static_cast<T*>(data) + at, x); });
  }

  // The row may lie outside any allocation.
  PITON_INLINE void prefetch(int64_t elements_later) const {
    prefetch_bytes(data, elements_later * size_of(dtype), width * size_of(dtype));
  }

  float element(int64_t at) const { return load(at)[0]; }

  // Rounds x to this row's dtype.
  PITON_INLINE Floats round(Floats x) const {
    return with_dtype(dtype, [&]<class T>() { return round_to<T>(x); });
  }

  void* data;
  PitonDtype dtype;
  int64_t width;

 private:
  [[gnu::noinline]] static Floats load_edge(Row row, int64_t at) {
    if (at >= row.width) return Floats{};
    return with_dtype(row.dtype, [&]<class T>() {
      T whole[kLanes] = {};
      std::memcpy(whole, row.address(at), (row.width - at) * sizeof(T));
      return PITON_ISA::load(whole);
    });
  }

  [[gnu::noinline]] static void store_edge(Row row, int64_t at, Floats x) {
    if (at >= row.width) return;
    with_dtype(row.dtype, [&]<class T>() {
      T whole[kLanes];
      PITON_ISA::store(whole, x);
      std::memcpy(row.address(at), whole, (row.width - at) * sizeof(T));
    });
  }
};

constexpr Row kZeros(nullptr, PITON_FLOAT32, 0);

// Returns the view of `tensor` that starts at this row and head.
inline PitonTensor starting_at(PitonTensor tensor, int64_t row, int64_t head = 0) {
  tensor.data = Row(tensor, row, head).data;
  return tensor;
}

inline PitonLogSumExp starting_at(PitonLogSumExp log_sum_exp, int64_t token, int64_t head = 0) {
  if (log_sum_exp.data) log_sum_exp.data += token * log_sum_exp.row_stride + head;
  return log_sum_exp;
}

// Describes contiguous rows [num_heads, width] at `data`.
inline PitonTensor rows_at(void* data, PitonDtype dtype, int64_t num_heads, int64_t width) {
  return {data, dtype, num_heads, width, num_heads * width, width};
}

// Fills `to`, with zeros past the width of `from`.
inline void copy(Row from, Row to) {
  for (int64_t at = 0; at < to.width; at += kLanes) to.store(at, from.load(at));
}

// Part `index` of [0, total), which is cut into `parts` nearly equal ranges.
struct Range {
  Range(int64_t total, int64_t parts, int64_t index)
      : begin(total * index / parts), end(total * (index + 1) / parts) {}
  int64_t size() const { return end - begin; }

  static Range between(int64_t begin, int64_t end) {
    Range range(end, 1, 0);
    range.begin = begin;
    return range;
  }

  int64_t begin, end;
};

// Returns how many tasks to make of `count` items that together are as much work as a pass over so
// many `elements`. Work that is too small to repay a barrier is one task, which stays on this
// thread. A barrier's time grows with the logarithm of the threads.
inline int64_t tasks_for(const ThreadPool& pool, int64_t count, int64_t elements) {
  constexpr int64_t kElementsPerTask = 8192, kMinElementsPerTask = 2048, kTasksPerThread = 16;
  const int64_t threads = pool.threads(), doublings = std::bit_width(uint64_t(threads - 1));
  if (elements < kElementsPerTask + doublings * kMinElementsPerTask / 2) return 1;
  const int64_t fewest = std::min(threads, elements / kMinElementsPerTask);
  return std::min(count,
                  std::clamp(elements / kElementsPerTask, fewest, kTasksPerThread * threads));
}

// Calls body(indices, thread) for ranges that cover `count` items, each a pass over so many
// `elements`.
template <class Body>
void for_each_range(PitonRuntime& runtime, int64_t count, int64_t elements, const Body& body) {
  // A row that is no whole vector takes as long as this.
  constexpr int64_t kMinElements = 64;
  const int64_t tasks = tasks_for(runtime.pool, count, count * std::max(elements, kMinElements));
  runtime.pool.run(tasks,
                   [&](int64_t task, int thread) { body(Range(count, tasks, task), thread); });
}

// Calls body(index, thread) for each of those items.
template <class Body>
void for_each_index(PitonRuntime& runtime, int64_t count, int64_t elements, const Body& body) {
  for_each_range(runtime, count, elements, [&](Range indices, int thread) {
    for (int64_t index = indices.begin; index < indices.end; ++index) body(index, thread);
  });
}

// Calls body(token, head) for all of `tensor`.
template <class Body>
void for_each_head(PitonRuntime& runtime, const PitonTensor& tensor, int64_t num_tokens,
                   const Body& body) {
  const int64_t num_heads = tensor.num_heads;
  if (num_heads == 0) return;
  for_each_range(runtime, num_tokens * num_heads, tensor.width, [&](Range rows, int) {
    int64_t token = rows.begin / num_heads, head = rows.begin % num_heads;
    for (int64_t left = rows.size(); left > 0; --left) {
      body(token, head);
      if (++head == num_heads) ++token, head = 0;
    }
  });
}

}  // namespace piton::PITON_ISA
