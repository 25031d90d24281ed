// Makes the low-bit copy of a packed float weight that a model drafts with.
//
// It does what quantize_blocks.cpp does to a checkpoint's rows. But a panel has an output channel
// in each lane, so no sum or butterfly crosses lanes, and the codes come out packed.
#include "kernels/compressed_reader.h"
#include "kernels/hadamard.h"
#include "kernels/kernels.h"
#include "kernels/level_grids.h"
#include "kernels/quantize.h"

namespace piton::PITON_ISA {
namespace {

template <class T, class Reader>
void decode(Reader reader, int64_t padded_k, Floats* to) {
  for (int64_t k = 0; k < padded_k; k += kStepK<T>) {
    Step step;
    reader.next(step);
    PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
      to[v * padded_k + k] = Floats(kStepK<T> == 2 ? step[v] << 16 : step[v]);
      if (kStepK<T> == 2) to[v * padded_k + k + 1] = Floats(step[v] & 0xffff0000);
    }
  }
}

// Writes a panel's weights as [kVectors][padded K].
void decode_panel(const PitonWeight& weight, int64_t panel, Floats* to) {
  if (weight.format == PITON_WEIGHT_BF16_12)
    return decode<BFloat16>(CompressedReader(weight, panel), padded(weight.k), to);
  with_dtype(weight.dtype,
             [&]<class T>() { decode<T>(PanelReader<T>(weight, panel), padded(weight.k), to); });
}

PITON_INLINE Floats ratio_or_zero(Floats x, Floats divisor) {
  return divisor == 0 ? Floats{} : x / divisor;
}

// Replaces a block of `size` values by their codes, and returns its scale.
template <class Grid>
Floats quantize_block(const Grid& grid, Floats* x, int64_t size) {
  Floats lowest{}, highest{}, energy{};
  for (int64_t k = 0; k < size; ++k) {
    lowest = min(lowest, x[k]);
    highest = max(highest, x[k]);
    energy = fma(x[k], x[k], energy);
  }
  const Floats peak = -lowest > highest ? lowest : highest;
  Floats best_multiplier{}, best_fit{};
  for (const float end : {grid.lowest, grid.highest}) {
    const Floats tried = ratio_or_zero(splat(end), peak);
    Floats products{}, squares{};
    for (int64_t k = 0; k < size; ++k) {
      const Floats level = grid.round(x[k] * tried).level;
      products = fma(level, x[k], products);
      squares = fma(level, level, squares);
    }
    const Floats fit = ratio_or_zero(products * products, squares);
    best_multiplier = fit > best_fit ? ratio_or_zero(squares, products) : best_multiplier;
    best_fit = max(fit, best_fit);
  }
  Floats products{};
  for (int64_t k = 0; k < size; ++k) {
    const Rounded rounded = grid.round(x[k] * best_multiplier);
    products = fma(rounded.level, x[k], products);
    x[k] = Floats(rounded.code);
  }
  return ratio_or_zero(energy, products);
}

// Packs kWidth bits of each of a chunk's 32 codes into rows of words, a panel's width apart.
template <int kWidth>
PITON_INLINE void pack_field(const Floats* codes, int bias, int first_bit, uint8_t* to) {
  for (int row = 0; row < kWidth; ++row, to += 4 * kPanel) {
    Words word{};
    PITON_UNROLL for (int nth = 0; nth < kPanel / kWidth; ++nth) {
      const Words field = Words(Ints(*codes++) + bias) >> first_bit & ((1 << kWidth) - 1);
      word |= field << (nth % 4 * 8 + nth / 4 * kWidth);
    }
    write(to, word);
  }
}

void pack_chunk(const Floats* codes, const PitonBlocks& blocks, uint8_t* to) {
  const int bias = blocks.levels ? 0 : 1 << (blocks.bits - 1);
  pack_field<4>(codes, bias, 0, to);
  if (blocks.bits == 5) pack_field<1>(codes, bias, 4, to + 16 * kPanel);
  if (blocks.bits == 6) pack_field<2>(codes, bias, 4, to + 16 * kPanel);
}

// Quantizes one vector of a panel's output channels. `scales` has room for each block.
void quantize_lanes(const PitonRequantize& args, int64_t panel, int64_t lane, Floats* x,
                    Floats* scales) {
  const int64_t k = args.weight.k, padded_k = padded(k), size = args.blocks.block_size;
  const int64_t count = ceil_div(padded_k, size), bits = args.blocks.bits;
  for (int64_t at = 0; at < k; ++at)
    x[at] = (x[at] - args.moments[at]) * (1 / args.moments[padded_k + at]);
  hadamard_rotate_lanes(x, k);
  Floats largest{};
  with_grid(args.blocks, [&](const auto& grid) {
    for (int64_t block = 0, at = 0; block < count; ++block, at += size) {
      scales[block] = quantize_block(grid, x + at, std::min(size, padded_k - at));
      largest = max(abs(scales[block]), largest);
    }
  });
  store(args.scales + panel * kPanel + lane, largest / 127);
  for (int64_t block = 0; block < count; ++block) {
    store(args.factors + (panel * count + block) * kPanel + lane,
          to_int8(ratio_or_zero(scales[block], largest / 127)));
  }
  for (int64_t at = 0; at < padded_k; at += kPanel) {
    pack_chunk(x + at, args.blocks,
               args.panels + (panel * padded_k + at) * kPanel * bits / 8 + 4 * lane);
  }
}

}  // namespace

void measure_channels(PitonRuntime& runtime, const PitonMeasureChannels& args, int64_t num_parts) {
  const int64_t padded_k = padded(args.weight.k), size = (kVectors + 3) * padded_k;
  Floats* scratch = runtime.scratch.take<Floats>(runtime.pool.threads() * size);
  runtime.pool.run(num_parts, [&](int64_t part, int thread) {
    Floats *weights = scratch + thread * size, *sums = weights + kVectors * padded_k;
    std::fill_n(sums, 3 * padded_k, Floats{});
    const Range panels(ceil_div(args.weight.n, kPanel), num_parts, part);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      decode_panel(args.weight, panel, weights);
      for (const Floats* x = weights; x != sums; x += padded_k) {
        Floats energy{};
        for (int64_t k = 0; k < padded_k; ++k) energy = fma(x[k], x[k], energy);
        const Floats share = ratio_or_zero(splat(1), energy);
        for (int64_t k = 0; k < padded_k; ++k) {
          sums[k] += x[k];
          sums[padded_k + k] += x[k] * x[k];
          sums[2 * padded_k + k] += x[k] * x[k] * share;
        }
      }
    }
    for (int64_t at = 0; at < 3 * padded_k; ++at)
      args.sums[part * 3 * padded_k + at] = sum_of(sums[at]);
  });
}

void requantize(PitonRuntime& runtime, const PitonRequantize& args, int64_t num_panels) {
  const int64_t padded_k = padded(args.weight.k), size = kVectors * padded_k + padded_k / kPanel;
  Floats* scratch = runtime.scratch.take<Floats>(runtime.pool.threads() * size);
  runtime.pool.run(num_panels, [&](int64_t panel, int thread) {
    Floats* weights = scratch + thread * size;
    decode_panel(args.weight, panel, weights);
    for (int v = 0; v < kVectors; ++v) {
      quantize_lanes(args, panel, v * kLanes, weights + v * padded_k,
                     weights + kVectors * padded_k);
    }
  });
}

}  // namespace piton::PITON_ISA
