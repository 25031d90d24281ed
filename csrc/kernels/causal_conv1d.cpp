// The depthwise causal convolution of SSM layers, on x [num_tokens, channels]. A task takes a strip
// of channels through all tokens.
#include "kernels/functions.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kTaskChannels = 256;
// A strip's rows are too far apart for the hardware's prefetcher.
constexpr int64_t kAheadTokens = 8;

// `window` has room for a strip for each tap, and one for the sums.
void convolve_strip(const PitonCausalConv1d& args, int64_t num_tokens, int64_t first, int64_t end,
                    float* window) {
  const int64_t kernel_size = args.weight.num_heads, channels = args.x.width;
  const int64_t width = std::min(end, channels) - first;
  const auto strip = [&](Row whole, int64_t nth = 0) {
    return whole.part(nth * channels + first, width);
  };
  for (int64_t token = 0; token < num_tokens; ++token) {
    // The window is a ring buffer, in which this token replaces the oldest.
    const auto input_of = [&](int64_t tap) {
      return Row(window + (token + tap) % kernel_size * kTaskChannels, PITON_FLOAT32, width);
    };
    if (args.query_offsets[token] == 0 || token == 0) {
      const int64_t source = args.state_cache.src_blocks[token];
      for (int64_t tap = 0; tap + 1 < kernel_size; ++tap) {
        copy(source < 0 ? kZeros : strip(Row(args.state_cache.blocks, source), tap), input_of(tap));
      }
    }
    strip(Row(args.x, token)).prefetch(kAheadTokens * args.x.row_stride);
    strip(Row(args.out, token)).prefetch(kAheadTokens * args.out.row_stride);
    copy(strip(Row(args.x, token)), input_of(kernel_size - 1));

    const Row sums(window + kernel_size * kTaskChannels, PITON_FLOAT32, width);
    copy(args.bias.data ? strip(Row(args.bias)) : kZeros, sums);
    for (int64_t tap = 0; tap < kernel_size; ++tap) {
      const Row x = input_of(tap), weights = strip(Row(args.weight, 0, tap));
      for (int64_t at = 0; at < width; at += kLanes) {
        sums.store(at, fma(x.load(at), weights.load(at), sums.load(at)));
      }
    }
    const Row out = strip(Row(args.out, token));
    for (int64_t at = 0; at < width; at += kLanes) {
      out.store(at, apply_activation(args.activation, sums.load(at)));
    }

    const int64_t target = args.state_cache.dst_blocks[token];
    for (int64_t tap = 1; target >= 0 && tap < kernel_size; ++tap) {
      copy(input_of(tap), strip(Row(args.state_cache.blocks, target), tap - 1));
    }
  }
}

}  // namespace

void causal_conv1d(PitonRuntime& runtime, const PitonCausalConv1d& args, int64_t num_tokens) {
  const int64_t floats = (args.weight.num_heads + 1) * kTaskChannels;
  float* scratch = runtime.scratch.take<float>(runtime.pool.threads() * floats);
  const int64_t panels = ceil_div(args.x.width, kPanel), threads = runtime.pool.threads();
  const int64_t fewest = ceil_div(args.x.width, kTaskChannels);
  const int64_t elements = num_tokens * args.x.width * args.weight.num_heads;
  const int64_t tasks = std::clamp(tasks_for(runtime.pool, panels, elements), fewest,
                                   ceil_div(fewest, threads) * threads);
  runtime.pool.run(tasks, [&](int64_t task, int thread) {
    const Range strip(panels, tasks, task);
    convolve_strip(args, num_tokens, strip.begin * kPanel, strip.end * kPanel,
                   scratch + thread * floats);
  });
}

}  // namespace piton::PITON_ISA
