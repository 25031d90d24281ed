// Packs a row-major float matrix [N, K] into panels, plain or compressed to 12 bits.
#pragma once

#include "runtime/thread_pool.h"
#include "weights/compressed.h"

namespace piton {

// [N, K], contiguous.
struct Matrix {
  int64_t panels() const { return ceil_div(n, kPanel); }

  void* data;
  PitonDtype dtype;
  int64_t n, k;
};

// Writes the plain panels. With `release`, the matrix's pages go back to the OS as they are packed,
// so that a weight is never held twice. The matrix's content is then lost.
void pack(ThreadPool& pool, const Matrix& matrix, void* panels, bool release);

// Fills a header for each panel of a bfloat16 matrix, and returns the length of its escape list.
int64_t plan_compression(ThreadPool& pool, const Matrix& matrix, PanelHeader* headers);

// Writes the compressed panels. It writes no escape beyond `escape_count`, whatever the headers
// say.
void compress(ThreadPool& pool, const Matrix& matrix, const PanelHeader* headers,
              CompressedStep* steps, Escape* escapes, int64_t escape_count, bool release);

}  // namespace piton
