// Unpacks columns of a bfloat16 weight [N, K] into a row-major matrix [K, columns], for oneDNN.
#include "kernels/compressed_reader.h"
#include "kernels/kernels.h"

namespace piton::PITON_ISA {
namespace {

template <class Reader>
void unpack_panel(Reader reader, const PitonTensor& out, int64_t k, int64_t column) {
  for (int64_t at = 0; at < k; at += 2) {
    Step step;
    reader.next(step);
    PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
      Row(out, at).store(column + v * kLanes, Floats(step[v] << 16));
      if (at + 1 < k) Row(out, at + 1).store(column + v * kLanes, Floats(step[v] & 0xffff0000));
    }
  }
}

}  // namespace

void unpack(PitonRuntime& runtime, const PitonUnpack& args, int64_t k) {
  const PitonWeight& weight = args.weight;
  runtime.pool.run(ceil_div(args.out.width, kPanel), [&](int64_t nth, int) {
    const int64_t panel = args.first_column / kPanel + nth;
    if (weight.format == PITON_WEIGHT_BF16_12) {
      unpack_panel(CompressedReader(weight, panel), args.out, k, nth * kPanel);
    } else {
      unpack_panel(PanelReader<BFloat16>(weight, panel), args.out, k, nth * kPanel);
    }
  });
}

}  // namespace piton::PITON_ISA
