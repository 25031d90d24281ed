// A stand-in for AMX, for a CPU that has only AVX-512 BF16. `make test-amx` includes it before each
// source file, so that Piton's AMX code runs unchanged.
//
// Each instruction follows its definition in Intel's Software Developer's Manual, and the system
// call follows Linux's Documentation/arch/x86/xstate.rst. What would fault there aborts here.
#pragma once

#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace amx_stand_in {

inline void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "AMX would fault: %s\n", fault);
  std::abort();
}

inline std::atomic<bool> is_permitted = false;

struct State {
  uint8_t config[64];  // All zeros until a configuration is loaded.
  alignas(64) uint8_t tiles[8][16][64];

  int rows(int tile) const { return config[48 + tile]; }
  int row_bytes(int tile) const { return config[16 + 2 * tile] | config[17 + 2 * tile] << 8; }

  void use(int tile) const {
    require(is_permitted, "the process has not asked Linux for the tiles");
    require(config[0] == 1 && rows(tile) > 0, "a tile is not configured");
    require(row_bytes(tile) % 4 == 0, "a tile's rows are not whole words");
  }
};
inline thread_local State state{};

inline void load_config(const void* from) {
  state = {};
  std::memcpy(state.config, from, sizeof state.config);
  require(state.config[0] == 1, "the palette is not 1");
  for (int at = 1; at < 64; ++at) {
    const bool is_field = (16 <= at && at < 32) || (48 <= at && at < 56);
    require(is_field || state.config[at] == 0, "a reserved byte or start_row is not zero");
  }
  for (int tile = 0; tile < 8; ++tile) {
    require(state.rows(tile) <= 16 && state.row_bytes(tile) <= 64, "a tile is too large");
    require(!state.rows(tile) == !state.row_bytes(tile), "a tile has only one of its sizes");
  }
}

inline void zero(int tile) {
  state.use(tile);
  std::memset(state.tiles[tile], 0, sizeof state.tiles[tile]);
}

inline void load(int tile, const void* from, int64_t stride) {
  zero(tile);
  for (int row = 0; row < state.rows(tile); ++row) {
    std::memcpy(state.tiles[tile][row], static_cast<const char*>(from) + row * stride,
                state.row_bytes(tile));
  }
}

inline void store(int tile, void* to, int64_t stride) {
  state.use(tile);
  for (int row = 0; row < state.rows(tile); ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, state.tiles[tile][row],
                state.row_bytes(tile));
  }
}

inline void check_product(int c, int a, int b) {
  for (int tile : {c, a, b}) state.use(tile);
  require(c != a && c != b && a != b, "a tile stands twice in a product");
  require(state.rows(c) == state.rows(a) && state.row_bytes(c) == state.row_bytes(b) &&
              state.row_bytes(a) / 4 == state.rows(b),
          "the sizes of a product do not agree");
}

#if defined(__AVX512F__)
// TDPBSUD: signed bytes of a times unsigned bytes of b.
inline void dot_bytes(int c, int a, int b) {
  check_product(c, a, b);
  auto& tiles = state.tiles;
  for (int m = 0; m < state.rows(c); ++m) {
    int32_t sums[16];
    std::memcpy(sums, tiles[c][m], 64);
    for (int k = 0; k < state.row_bytes(a); ++k) {
      for (int n = 0; n < 16; ++n)
        sums[n] += int8_t(tiles[a][m][k]) * tiles[b][k / 4][4 * n + k % 4];
    }
    std::memcpy(tiles[c][m], sums, state.row_bytes(c));
  }
}

// TDPBF16PS: the even and the odd products are summed apart from zero, and then added to each other
// and to c. Subnormal numbers count as zero, going in and coming out.
inline void dot_bfloat16(int c, int a, int b) {
  check_product(c, a, b);
  auto& tiles = state.tiles;
  const unsigned modes = _mm_getcsr();
  _mm_setcsr(0x1f80 | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  for (int m = 0; m < state.rows(c); ++m) {
    __m512 sums[2] = {};
    for (int k = 0; k < state.rows(b); ++k) {
      uint32_t pair;
      std::memcpy(&pair, tiles[a][m] + 4 * k, 4);
      const __m512i pairs = _mm512_load_si512(tiles[b][k]);
      sums[0] = _mm512_fmadd_ps(_mm512_set1_ps(std::bit_cast<float>(pair << 16)),
                                __m512(_mm512_slli_epi32(pairs, 16)), sums[0]);
      sums[1] = _mm512_fmadd_ps(_mm512_set1_ps(std::bit_cast<float>(pair & 0xffff0000)),
                                __m512(pairs & _mm512_set1_epi32(0xffff0000)), sums[1]);
    }
    _mm512_store_ps(tiles[c][m], _mm512_load_ps(tiles[c][m]) + (sums[0] + sums[1]));
  }
  _mm_setcsr(modes);
}
#endif

inline int cpuid(unsigned leaf, unsigned subleaf, unsigned* a, unsigned* b, unsigned* c,
                 unsigned* d) {
  const int is_known = __get_cpuid_count(leaf, subleaf, a, b, c, d);
  if (leaf == 7 && subleaf == 0) *d |= bit_AMX_BF16 | bit_AMX_TILE | bit_AMX_INT8;
  return is_known;
}

template <class... Args>
long system_call(long number, Args... args) {
  if constexpr (sizeof...(args) == 2) {
    const long given[] = {long(args)...};
    if (number == SYS_arch_prctl && given[0] == 0x1023 && given[1] == 18) {
      is_permitted = true;
      return 0;
    }
  }
  return syscall(number, args...);
}

}  // namespace amx_stand_in

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#undef _tile_dpbf16ps
#define _tile_loadconfig amx_stand_in::load_config
#define _tile_storeconfig(to) std::memcpy(static_cast<void*>(to), amx_stand_in::state.config, 64)
#define _tile_zero amx_stand_in::zero
#define _tile_loadd amx_stand_in::load
#define _tile_stored amx_stand_in::store
#define _tile_dpbsud amx_stand_in::dot_bytes
#define _tile_dpbf16ps amx_stand_in::dot_bfloat16
#define __get_cpuid_count amx_stand_in::cpuid
#define syscall amx_stand_in::system_call
