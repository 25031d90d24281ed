// The quantizer of `--quantization int4`: searches each block of a weight for its best scale.
#include "kernels/hadamard.h"
#include "kernels/kernels.h"
#include "kernels/level_grids.h"
#include "kernels/quantize.h"
#include "runtime/runtime.h"
#include "weights/blocks.h"

namespace piton::PITON_ISA {
namespace {

// Where to try a block's peak, relative to the lowest and to the highest level. More tries gain
// under 1% of the squared error.
constexpr float kPeakTargets[] = {0.93f, 1, 1.07f};
constexpr int64_t kTaskRows = 16;

// Writes the codes of a block of `size` values, and returns its scale.
template <class Grid>
float quantize_block(const Grid& grid, const float* x, int64_t size, int8_t* codes) {
  Floats lowest{}, highest{};
  for (int64_t at = 0; at < size; at += kLanes) {
    lowest = min(lowest, load(x + at));
    highest = max(highest, load(x + at));
  }
  const float low = -max_of(-lowest), high = max_of(highest), peak = -low > high ? low : high;
  // The multiplier whose rounding, with its least-squares scale, explains the most.
  float best_multiplier = 0, best_fit = 0;
  for (const float end : {grid.lowest, grid.highest}) {
    for (const float target : kPeakTargets) {
      Floats products{}, squares{};
      for (int64_t at = 0; at < size; at += kLanes) {
        const Floats relative = unscaled(load(x + at), peak);
        const Floats level = grid.round(relative * (end * target)).level;
        products = fma(level, relative, products);
        squares = fma(level, level, squares);
      }
      const float product = sum_of(products), multiplier = sum_of(squares) / product;
      if (product / multiplier > best_fit) {
        best_fit = product / multiplier;
        best_multiplier = multiplier;
      }
    }
  }
  // Least squares would shrink every matrix a little, which compounds over the layers. With this
  // scale, the error is orthogonal to the weights.
  Floats products{}, energy{};
  for (int64_t at = 0; at < size; at += kLanes) {
    const Floats relative = unscaled(load(x + at), peak);
    const Rounded rounded = grid.round(relative * best_multiplier);
    store(codes + at, rounded.code);
    products = fma(rounded.level, relative, products);
    energy = fma(relative, relative, energy);
  }
  const float total = sum_of(energy);
  return total == 0 ? 0 : peak * total / sum_of(products);
}

// `x` and `codes` have room for the padded K, and `scales` for a row's blocks.
template <class Grid>
void quantize_row(const Grid& grid, const PitonQuantizeBlocks& args, int64_t row, float* x,
                  int8_t* codes, float* scales) {
  const int64_t k = args.weight.width, size = args.blocks.block_size, count = ceil_div(k, size);
  const Row weights(args.weight, row);
  for (int64_t at = 0; at < padded(k); at += kLanes) {
    const Floats centered = weights.load(at) - load(args.moments + at);
    store(x + at, centered / load(args.moments + padded(k) + at));
  }
  hadamard_rotate(x, k);
  for (int64_t block = 0, at = 0; block < count; ++block, at += size)
    scales[block] = quantize_block(grid, x + at, std::min(size, padded(k) - at), codes + at);
  std::copy_n(codes, k, args.qweight + row * k);
  const float scale = args.scales[row] = int8_scale({scales, PITON_FLOAT32, count});
  for (int64_t block = 0; block < count; ++block)
    args.factors[row * count + block] = to_int8(unscaled(splat(scales[block]), scale))[0];
}

}  // namespace

void quantize_blocks(PitonRuntime& runtime, const PitonQuantizeBlocks& args, int64_t n) {
  const int64_t padded_k = padded(args.weight.width);
  float* scratch = runtime.scratch.take<float>(runtime.pool.threads() * 3 * padded_k);
  runtime.pool.run(ceil_div(n, kTaskRows), [&](int64_t task, int thread) {
    float *x = scratch + thread * 3 * padded_k, *scales = x + padded_k;
    int8_t* codes = reinterpret_cast<int8_t*>(scales + padded_k);
    for (int64_t row = task * kTaskRows; row < std::min(n, (task + 1) * kTaskRows); ++row) {
      with_grid(args.blocks,
                [&](const auto& grid) { quantize_row(grid, args, row, x, codes, scales); });
    }
  });
}

}  // namespace piton::PITON_ISA
