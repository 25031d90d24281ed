// Embedding lookup, out [num_tokens, hidden_size], in a plain table or in a packed weight [N =
// vocab_size, K = hidden_size] of any format.
#include <vector>

#include "kernels/block_readers.h"
#include "kernels/compressed_reader.h"
#include "kernels/format.h"
#include "kernels/hadamard.h"
#include "kernels/kernels.h"
#include "kernels/minifloat_readers.h"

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

// Writes a column's padded K values, before their zero points and scales.
template <class Reader>
void decode_minifloats(const PitonWeight& weight, int64_t column, float* values) {
  const int64_t runs = padded(weight.k) / kRunK, lane = column % kPanel;
  Reader reader{static_cast<const uint8_t*>(weight.panels) +
                column / kPanel * runs * Reader::kRunBytes};
  for (int64_t run = 0; run < runs; ++run, reader.at += Reader::kRunBytes) {
    for (int step = 0; step < kRunSteps; ++step) {
      const uint32_t pair = reader.vector(step, lane / kLanes)[lane % kLanes];
      *values++ = std::bit_cast<float>(pair << 16) * Reader::kScaleCorrection;
      *values++ = std::bit_cast<float>(pair & 0xffff0000) * Reader::kScaleCorrection;
    }
  }
}

template <int kBits>
void decode_integers(const PitonWeight& weight, int64_t column, float* values) {
  constexpr int kPerWord = 32 / kBits, kMiddle = 1 << (kBits - 1);
  const int64_t num_words = padded(weight.k) / kPerWord;
  const auto* words = static_cast<const uint32_t*>(weight.panels) +
                      column / kPanel * kPanel * num_words + column % kPanel;
  for (int64_t word = 0; word < num_words; ++word) {
    for (int i = 0; i < kPerWord; ++i)
      *values++ =
          int(words[word * kPanel] >> (i % 4 * 8 + i / 4 * 4) & (2 * kMiddle - 1)) - kMiddle;
  }
}

// This and the next write a column's padded K values, as they were quantized.
void scale_blocks(const PitonWeight& weight, int64_t column, float* values) {
  const int64_t panel = column / kPanel, lane = column % kPanel,
                chunks = ceil_div(weight.k, kPanel);
  with_codes(weight.blocks, [&]<class Codes>() {
    const auto* chunk =
        static_cast<const std::byte*>(weight.panels) + panel * chunks * Codes::kChunkBytes;
    const int bias = Codes::bias(weight.blocks);
    for (float* to = values; to != values + chunks * kPanel; chunk += Codes::kChunkBytes) {
      for (int step = 0; step < kChunkSteps; ++step) {
        const uint32_t word = Codes::word(chunk, step, lane / kLanes)[lane % kLanes];
        for (int shift = 0; shift < 32; shift += 8) *to++ = int(word >> shift & 0xff) - bias;
      }
    }
  });
  const BlockScales table(weight);
  const int64_t size = weight.blocks.block_size;
  for (int64_t start = 0; start < weight.k; start += size) {
    float scales[2 * kPanel] = {};
    table.widen(panel, start / size, 1, scales);
    for (int64_t at = start; at < std::min(weight.k, start + size); ++at)
      values[at] = values[at] * scales[lane] + scales[kPanel + lane];
  }
}

void scale_groups(const PitonWeight& weight, int64_t column, float* values) {
  const PitonQuantization& quant = weight.quantization;
  const int64_t lane = column % kPanel;
  const auto decode = weight.format == PITON_WEIGHT_FP8    ? decode_minifloats<Fp8Reader>
                      : weight.format == PITON_WEIGHT_FP4  ? decode_minifloats<Fp4Reader>
                      : weight.format == PITON_WEIGHT_INT4 ? decode_integers<4>
                                                           : decode_integers<8>;
  decode(weight, column, values);

  Scales table(weight, column / kPanel);
  const float factor = quant.channel_scales ? quant.channel_scales[column] : 1;
  for (int64_t start = 0; start < weight.k; start += quant.group_size) {
    Floats scales[kVectors], zeros[kVectors]{};
    table.read_scales(scales);
    if (table.has_zeros()) table.read_zeros(zeros);
    table.skip(quant.group_size);
    const float zero = zeros[lane / kLanes][lane % kLanes];
    const float scale = scales[lane / kLanes][lane % kLanes];
    for (int64_t at = start; at < std::min(weight.k, start + quant.group_size); ++at)
      values[at] = (values[at] - zero) * scale * factor;
  }
}

void dequantize_column(const PitonWeight& weight, int64_t column, Row out) {
  const PitonQuantization& quant = weight.quantization;
  const int64_t padded_k = padded(weight.k);
  std::vector<float> values(padded_k);
  (weight.format == PITON_WEIGHT_BLOCKS ? scale_blocks : scale_groups)(weight, column,
                                                                       values.data());
  if (quant.act_quant == PITON_ACT_HADAMARD) hadamard_unrotate(values.data(), weight.k);
  for (int64_t at = 0; quant.moments && at < weight.k; ++at)
    values[at] = values[at] * quant.moments[padded_k + at] + quant.moments[at];
  if (quant.perm) {
    const std::vector<float> permuted = values;
    for (int64_t at = 0; at < weight.k; ++at) values[quant.perm[at]] = permuted[at];
  }
  copy({values.data(), PITON_FLOAT32, weight.k}, out);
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
    } else if (is_quantized(args.weight)) {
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
