// Turns a row-major matrix into panels, plain or compressed.
#pragma once

#include "runtime/thread_pool.h"
#include "weights/compressed.h"

namespace piton {

// [columns, depth], contiguous.
struct Matrix {
  int64_t panels() const { return ceil_div(columns, kPanel); }

  void* data;
  PitonType type;
  int64_t columns, depth;
};

// With `release`, the matrix's pages go back to the system as they are packed, so that a weight is
// never held twice. Its content is then lost.
void pack(ThreadPool& pool, const Matrix& matrix, void* panels, bool release);

// Fills a header for each panel of a bfloat16 matrix, and returns the length of its escape list.
int64_t plan_compression(ThreadPool& pool, const Matrix& matrix, PanelHeader* headers);

// Writes no escape beyond `escape_count`, whatever the headers say.
void compress(ThreadPool& pool, const Matrix& matrix, const PanelHeader* headers,
              CompressedStep* steps, Escape* escapes, int64_t escape_count, bool release);

}  // namespace piton
