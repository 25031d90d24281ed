// Embedding lookup, out [num_tokens, hidden_size], in a plain table or in the packed lm_head [N =
// vocab_size, K = hidden_size] that the embedding is tied to.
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
      static_cast<const T*>(weight.panels) + column / kPanel * kPanel * padded(weight.k);
  for (int64_t at = 0; at < weight.k; ++at) {
    out[at] = panel[panel_index<T>(column % kPanel, at)];
  }
}

void restore_column(const PitonWeight& weight, int64_t column, BFloat16* out) {
  CompressedReader reader(weight, column / kPanel);
  for (int64_t at = 0; at < weight.k; at += 2) {
    Step step;
    reader.next(step);
    const uint32_t pair = step[column % kPanel / kLanes][column % kLanes];
    out[at] = BFloat16(pair & 0xffff);
    if (at + 1 < weight.k) out[at + 1] = BFloat16(pair >> 16);
  }
}

// For int8 weights without zero points.
void dequantize_column(const PitonWeight& weight, int64_t column, Row out) {
  const int64_t panel = column / kPanel, lane = column % kPanel;
  const auto* words =
      static_cast<const uint32_t*>(weight.panels) + panel * kPanel * padded(weight.k) / 4 + lane;
  const Scales scales(weight, panel);
  const int64_t padded_k = padded(weight.k);
  std::vector<float> values(padded_k);
  for (int64_t at = 0; at < weight.k; at += kLanes) {
    int8_t qweight[kLanes];
    for (int i = 0; i < kLanes; i += 4)
      write(qweight + i, words[(at + i) / 4 * kPanel] ^ 0x80808080);
    Floats column_scales[kVectors];
    scales.from(at / kPanel).read_scales(column_scales);
    store(&values[at], load(qweight) * column_scales[lane / kLanes][lane % kLanes]);
  }
  if (weight.quantization.act_quant == PITON_ACT_HADAMARD)
    hadamard_unrotate(values.data(), weight.k);
  const float* moments = weight.quantization.moments;
  for (int64_t at = 0; at < weight.k; at += kLanes) {
    const Floats value = load(&values[at]);
    out.store(at, moments ? value * load(moments + padded_k + at) + load(moments + at) : value);
  }
}

}  // namespace

void embedding(PitonRuntime& runtime, const PitonEmbedding& args, int64_t num_tokens) {
  for_each_head(runtime, args.out, num_tokens, [&](int64_t token, int64_t) {
    const Row out(args.out, token);
    const int64_t id = args.ids[token] - args.vocab_start;
    if (id < 0 || id >= args.vocab_size) {
      std::memset(out.data, 0, out.width * size_of(out.dtype));
    } else if (args.table.data) {
      std::memcpy(out.data, Row(args.table, id).data, out.width * size_of(out.dtype));
    } else if (args.weight.format == PITON_WEIGHT_INT8) {
      dequantize_column(args.weight, id, out);
    } else if (args.weight.format == PITON_WEIGHT_BF16_12) {
      restore_column(args.weight, id, static_cast<BFloat16*>(out.data));
    } else {
      with_dtype(out.dtype,
                 [&]<class T>() { copy_column(args.weight, id, static_cast<T*>(out.data)); });
    }
  });
}

}  // namespace piton::PITON_ISA
