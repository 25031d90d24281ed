// multiply_matrices() of matrix_unit.h on AMX. A tile has up to 16 rows of 64 bytes.
//
// Tiles 0 to 3 hold the sums, as two by two. 4 and 5 hold the upper and the lower rows of x. 6 and
// 7 hold the left and the right half of a chunk of the panel, whose steps are already the rows that
// the instructions take.
#pragma once

#include <immintrin.h>

namespace piton::PITON_ISA {

// The operand of LDTILECFG, as Intel's manual lays it out. An unused tile has neither rows nor
// bytes.
struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// GCC 12 does not know that its tile intrinsics touch memory.
PITON_INLINE void order_memory(const void* pointer) {
  asm volatile("" : : "r"(pointer) : "memory");
}

// Loading a configuration is slow, and torch may have loaded another on this thread. So this asks
// the CPU which one it has.
PITON_INLINE void configure_tiles(int rows, int x_bytes) {
  TileConfig wanted, present;
  const auto set = [&](int tile, int tile_rows, int bytes) {
    wanted.rows[tile] = tile_rows;
    wanted.row_bytes[tile] = tile_rows ? bytes : 0;
  };
  for (int half = 0; half < 2; ++half) {
    const int half_rows = std::clamp(rows - 16 * half, 0, 16);
    set(2 * half, half_rows, 64);
    set(2 * half + 1, half_rows, 64);
    set(4 + half, half_rows, x_bytes);
    set(6 + half, x_bytes / 4, 64);
  }
  order_memory(&present);
  _tile_storeconfig(&present);
  order_memory(&wanted);
  if (std::memcmp(&wanted, &present, sizeof wanted) != 0) _tile_loadconfig(&wanted);
  order_memory(&wanted);
}

template <bool kFlipsSign, class Element, class StepsOf, class OnChunk>
void multiply_matrices(const Element* x, int64_t rows, int64_t chunks, const StepsOf& steps_of,
                       const OnChunk& on_chunk, void* sums) {
  static_assert(!kFlipsSign);
  constexpr int64_t kXBytes = kPanel * sizeof(Element);
  // The intrinsics take a tile's number only as a literal.
#define PITON_TILE_DOT(into, left, right)            \
  if constexpr (std::is_same_v<Element, BFloat16>) { \
    _tile_dpbf16ps(into, left, right);               \
  } else {                                           \
    _tile_dpbsud(into, left, right);                 \
  }
  const bool is_tall = rows > 16;
  configure_tiles(rows, kXBytes);
  _tile_zero(0);
  _tile_zero(1);
  if (is_tall) {
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int64_t chunk = 0; chunk < chunks; ++chunk, x += rows * kPanel) {
    const auto* steps = reinterpret_cast<const std::byte*>(steps_of(chunk));
    _tile_loadd(4, x, kXBytes);
    _tile_loadd(6, steps, kWordRowBytes);
    PITON_TILE_DOT(0, 4, 6)
    _tile_loadd(7, steps + 64, kWordRowBytes);
    PITON_TILE_DOT(1, 4, 7)
    if (is_tall) {
      _tile_loadd(5, x + 16 * kPanel, kXBytes);
      PITON_TILE_DOT(2, 5, 6)
      PITON_TILE_DOT(3, 5, 7)
    }
    on_chunk(chunk);
  }
#undef PITON_TILE_DOT
  auto* out = static_cast<std::byte*>(sums);
  _tile_stored(0, out, kWordRowBytes);
  _tile_stored(1, out + 64, kWordRowBytes);
  if (is_tall) {
    _tile_stored(2, out + 16 * kWordRowBytes, kWordRowBytes);
    _tile_stored(3, out + 16 * kWordRowBytes + 64, kWordRowBytes);
  }
  order_memory(out);
}

}  // namespace piton::PITON_ISA
