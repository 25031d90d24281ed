// The short causal convolution of state-space layers. A task takes some channels down all rows.
#include "kernels/functions.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kTaskChannels = 256;

// `window` has room for the strip of each tap.
void convolve_strip(const PitonConvolve& args, int64_t rows, int64_t first, float* window) {
  const int64_t taps = args.taps.heads, channels = args.x.width;
  const int64_t width = std::min(kTaskChannels, channels - first);
  const auto strip = [&](Row whole, int64_t nth = 0) {
    return whole.part(nth * channels + first, width);
  };
  for (int64_t row = 0; row < rows; ++row) {
    // The window is a ring, in which this row takes the place of the oldest.
    const auto met_by = [&](int64_t tap) {
      return Row(window + (row + tap) % taps * kTaskChannels, PITON_FLOAT32, width);
    };
    if (args.depths[row] == 0 || row == 0) {
      const int64_t source = args.states.sources[row];
      for (int64_t tap = 0; tap + 1 < taps; ++tap) {
        copy(source < 0 ? kZeros : strip(Row(args.states.blocks, source), tap), met_by(tap));
      }
    }
    copy(strip(Row(args.x, row)), met_by(taps - 1));

    const Row sums(window + taps * kTaskChannels, PITON_FLOAT32, width);
    copy(args.bias.data ? strip(Row(args.bias)) : kZeros, sums);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const Row x = met_by(tap), weights = strip(Row(args.taps, 0, tap));
      for (int64_t at = 0; at < width; at += kLanes) {
        sums.store(at, fma(x.load(at), weights.load(at), sums.load(at)));
      }
    }
    const Row out = strip(Row(args.out, row));
    for (int64_t at = 0; at < width; at += kLanes) {
      out.store(at, activated(args.activation, sums.load(at)));
    }

    const int64_t target = args.states.targets[row];
    for (int64_t tap = 1; target >= 0 && tap < taps; ++tap) {
      copy(met_by(tap), strip(Row(args.states.blocks, target), tap - 1));
    }
  }
}

}  // namespace

void causal_conv1d(PitonRuntime& runtime, const PitonConvolve& args, int64_t rows) {
  const int64_t floats = (args.taps.heads + 1) * kTaskChannels;
  float* scratch = runtime.scratch.take<float>(runtime.pool.threads() * floats);
  runtime.pool.run(ceil_div(args.x.width, kTaskChannels), [&](int64_t task, int thread) {
    convolve_strip(args, rows, task * kTaskChannels, scratch + thread * floats);
  });
}

}  // namespace piton::PITON_ISA
