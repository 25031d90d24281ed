// Looks ids up in a plain table, or in a packed head that the embedding is tied to.
#include <vector>

#include "kernels/compressed_reader.h"
#include "kernels/format.h"
#include "kernels/hadamard.h"
#include "kernels/kernels.h"

namespace piton::PITON_ISA {
namespace {

template <class T>
void copy_column(const PitonWeight& weight, int64_t column, T* out) {
  const T* panel =
      static_cast<const T*>(weight.panels) + column / kPanel * kPanel * padded(weight.depth);
  for (int64_t at = 0; at < weight.depth; ++at) {
    out[at] = panel[panel_index<T>(column % kPanel, at)];
  }
}

void restore_column(const PitonWeight& weight, int64_t column, BFloat16* out) {
  CompressedReader reader(weight, column / kPanel);
  for (int64_t at = 0; at < weight.depth; at += 2) {
    Step step;
    reader.next(step);
    const uint32_t pair = step[column % kPanel / kLanes][column % kLanes];
    out[at] = BFloat16(pair & 0xffff);
    if (at + 1 < weight.depth) out[at + 1] = BFloat16(pair >> 16);
  }
}

// For int8 codes without zeros.
void dequantize_column(const PitonWeight& weight, int64_t column, Row out) {
  const int64_t panel = column / kPanel, lane = column % kPanel;
  const auto* words = static_cast<const uint32_t*>(weight.panels) +
                      panel * kPanel * padded(weight.depth) / 4 + lane;
  const Scales scales(weight, panel);
  const int64_t depth = padded(weight.depth);
  std::vector<float> values(depth);
  for (int64_t at = 0; at < weight.depth; at += kLanes) {
    int8_t codes[kLanes];
    for (int i = 0; i < kLanes; i += 4) write(codes + i, words[(at + i) / 4 * kPanel] ^ 0x80808080);
    Floats own[kVectors];
    scales.from(at / kPanel).read_scales(own);
    store(&values[at], load(codes) * own[lane / kLanes][lane % kLanes]);
  }
  if (weight.quantization.rounding == PITON_ROTATED) hadamard_unrotate(values.data(), weight.depth);
  const float* moments = weight.quantization.moments;
  for (int64_t at = 0; at < weight.depth; at += kLanes) {
    const Floats value = load(&values[at]);
    out.store(at, moments ? value * load(moments + depth + at) + load(moments + at) : value);
  }
}

}  // namespace

void embedding(PitonRuntime& runtime, const PitonEmbedding& args, int64_t rows) {
  for_each_head(runtime, args.out, rows, [&](int64_t row, int64_t) {
    const Row out(args.out, row);
    const int64_t id = args.ids[row] - args.first;
    if (id < 0 || id >= args.vocabulary) {
      std::memset(out.data, 0, out.width * size_of(out.type));
    } else if (args.table.data) {
      std::memcpy(out.data, Row(args.table, id).data, out.width * size_of(out.type));
    } else if (args.weight.storage == PITON_INT8) {
      dequantize_column(args.weight, id, out);
    } else if (args.weight.storage == PITON_COMPRESSED) {
      restore_column(args.weight, id, static_cast<BFloat16*>(out.data));
    } else {
      with_type(out.type,
                [&]<class T>() { copy_column(args.weight, id, static_cast<T*>(out.data)); });
    }
  });
}

}  // namespace piton::PITON_ISA
