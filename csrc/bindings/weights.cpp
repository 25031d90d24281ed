#include "bindings/weights.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "weights/blocks.h"
#include "weights/compressed.h"
#include "weights/quantized.h"

namespace piton {
namespace {

template <class T>
T field(const PackedWeight& packed, const char* name) {
  T value{};
  const nanobind::object attribute = nanobind::getattr(packed, name, nanobind::none());
  if (!nanobind::try_cast(attribute, value)) {
    require(false, "weight", std::string("have the `") + name + "` that its format needs");
  }
  return value;
}

template <class T>
const T* dense_or_null(const MaybeArray& array, const char* name, const Shape& shape) {
  return array ? dense<T>(*array, name, shape) : nullptr;
}

// A weight whose format and sizes are known, and whose tensors are yet to be checked.
struct Description {
  const PackedWeight& packed;
  const Array& data;
  int64_t num_panels, bits;
};

void describe_plain(const Description& from, PitonWeight& weight) {
  weight.dtype = require_plain_panels(from.data, from.num_panels, weight.k);
}

void describe_compressed(const Description& from, PitonWeight& weight) {
  dense<uint8_t>(from.data, "weight",
                 {from.num_panels, padded(weight.k) / 2, sizeof(CompressedStep)});
  const Array headers = field<Array>(from.packed, "headers");
  const Array escape_words = field<Array>(from.packed, "escapes");
  const auto* escapes = reinterpret_cast<const Escape*>(
      dense<int32_t>(escape_words, "weight escapes", {kAny, sizeof(Escape) / 4}));
  const int64_t count = escape_words.shape(0);
  require(count > 0 && escapes[count - 1].step == -1, "weight escapes", "end with the step -1");
  require_headers(headers, from.num_panels, count);
  weight.dtype = PITON_BFLOAT16;
  weight.headers = headers.data();
  weight.escapes = escapes;
  weight.num_escapes = count - 1;
}

PitonActQuant act_quant_of(const Description& from) {
  const int act_quant = field<int>(from.packed, "act_quant");
  require(0 <= act_quant && act_quant <= PITON_ACT_HADAMARD, "weight act_quant",
          "be an ActivationQuant");
  return PitonActQuant(act_quant);
}

const float* moments_of(const Description& from, const PitonWeight& weight) {
  return dense_or_null<float>(field<MaybeArray>(from.packed, "moments"), "weight moments",
                              {weight.num_matrices, 2, padded(weight.k)});
}

void describe_quantized(const Description& from, PitonWeight& weight) {
  const auto optional = [&](const char* name) { return field<MaybeArray>(from.packed, name); };
  PitonQuantization& quant = weight.quantization;
  const PitonActQuant act_quant = quant.act_quant = act_quant_of(from);
  quant.group_size = field<int32_t>(from.packed, "group_size");
  require(quant.group_size > 0 && quant.group_size % (is_minifloat(weight) ? kRunK : kPanel) == 0,
          "weight group_size", "be a multiple of 32, or of 8 for fp8 and fp4");
  dense<uint8_t>(from.data, "weight", {from.num_panels, padded(weight.k) * from.bits / 8, kPanel});

  const Array scales = field<Array>(from.packed, "scales");
  quant.byte_scales = is_minifloat(weight) && scales.dtype() == nanobind::dtype<uint8_t>();
  if (!quant.byte_scales) weight.dtype = float_dtype(scales, "weight scales");
  const auto per_group = [&](const Array& array, const char* name) {
    require_shape(array, name, {from.num_panels, num_groups_of(weight), kPanel});
    require_contiguous(array, name);
    if (!quant.byte_scales) require_dtype(array, name, weight.dtype);
    return array.data();
  };
  quant.scales = per_group(scales, "weight scales");
  if (const MaybeArray zeros = optional("zeros")) quant.zeros = per_group(*zeros, "weight zeros");
  quant.channel_scales = dense_or_null<float>(optional("channel_scales"), "weight channel_scales",
                                              {from.num_panels, kPanel});
  quant.bias = dense_or_null<float>(optional("bias"), "weight bias", {from.num_panels, kPanel});
  quant.perm =
      dense_or_null<int32_t>(optional("perm"), "weight perm", {weight.num_matrices, weight.k});
  require(!quant.perm || std::all_of(quant.perm, quant.perm + weight.num_matrices * weight.k,
                                     [&](int32_t at) { return 0 <= at && at < weight.k; }),
          "weight perm", "stay within K");
  if (act_quant == PITON_ACT_STATIC) {
    quant.input_scale_offset = reinterpret_cast<float (*)[2]>(
        dense<float>(field<Array>(from.packed, "input_scale_offset"), "weight input_scale_offset",
                     {weight.num_matrices, 2}));
  } else if (act_quant == PITON_ACT_HADAMARD) {
    quant.moments = moments_of(from, weight);
  }
  require(!is_minifloat(weight) || (!quant.zeros && !quant.perm && act_quant == PITON_ACT_NONE),
          "an fp8 or fp4 weight", "have no zeros, perm or act_quant");
}

void describe_blocks(const Description& from, PitonWeight& weight) {
  PitonQuantization& quant = weight.quantization;
  PitonBlocks& blocks = weight.blocks;
  const int bits = field<int>(from.packed, "bits"), levels = field<int>(from.packed, "levels");
  require(2 <= bits && bits <= 8 && bits != 7, "weight bits", "be 2 to 6, or 8");
  require(levels == 0 || (0 < levels && levels <= PITON_LEVELS_NORMAL && bits == 4),
          "weight levels", "be one of Levels, and uniform unless there are 4 bits");
  const int64_t size = field<int32_t>(from.packed, "block_size");
  // Without VNNI, the products of up to 4 uniform bits are summed in 16 bits.
  const int64_t longest = bits <= 4 && levels == 0 ? kPanel : kPieceK / 2;
  require(kMinBlockSize <= size && size <= longest && kPieceK % size == 0, "weight block_size",
          "be 16 or 32, or for wider levels 64 or 128");
  blocks = {.bits = bits, .levels = PitonLevels(levels), .block_size = size};
  dense<uint8_t>(from.data, "weight", {from.num_panels, padded(weight.k) * bits / 8, kPanel});

  const MaybeArray factors = field<MaybeArray>(from.packed, "factors");
  quant.group_size = field<int32_t>(from.packed, "group_size");
  require(factors ? quant.group_size > 0 && quant.group_size % size == 0 : quant.group_size == size,
          "weight group_size", "be its block_size, or with factors a multiple of it");
  const Array scales = field<Array>(from.packed, "scales");
  blocks.has_offsets = scales.ndim() == 4 && scales.shape(2) == 2;
  const int64_t parts = 1 + blocks.has_offsets;
  require_shape(scales, "weight scales", {from.num_panels, num_groups_of(weight), parts, kPanel});
  require_contiguous(scales, "weight scales");
  weight.dtype = float_dtype(scales, "weight scales");
  quant.scales = scales.data();
  blocks.factors = dense_or_null<int8_t>(
      factors, "weight factors",
      {from.num_panels, num_blocks_of(weight), has_nibble_factors(blocks) ? 1 : parts, kPanel});
  quant.act_quant = act_quant_of(from);
  require(quant.act_quant != PITON_ACT_STATIC, "weight act_quant", "not be static for blocks");
  quant.moments = moments_of(from, weight);
}

struct KnownFormat {
  PitonWeightFormat format;
  std::string_view tag;
  void (*describe)(const Description&, PitonWeight&);
  int64_t bits;
};

#define PITON_KNOWN(enumerator, tag, tensors, bits, Kernel) \
  {enumerator, tag, describe_##tensors, bits},
constexpr KnownFormat kFormats[] = {PITON_WEIGHT_FORMATS(PITON_KNOWN)};
#undef PITON_KNOWN

const KnownFormat& format_of(const PackedWeight& packed) {
  const auto tag = field<nanobind::str>(packed, "format");
  const auto known = std::ranges::find(kFormats, std::string_view(tag.c_str()), &KnownFormat::tag);
  if (known == std::end(kFormats)) {
    require(false, "weight", std::string("have a format of the CPU, not ") + tag.c_str());
  }
  return *known;
}

}  // namespace

PitonWeight describe_weight(const PackedWeight& packed, int64_t n, int64_t k,
                            int64_t num_matrices) {
  const KnownFormat& known = format_of(packed);
  require(num_matrices > 0 && n > 0 && k > 0, "weight", "have sizes above 0");
  const Array data = field<Array>(packed, "data");
  PitonWeight weight{
      .panels = data.data(), .format = known.format, .num_matrices = num_matrices, .n = n, .k = k};
  known.describe({packed, data, num_matrices * ceil_div(n, kPanel), known.bits}, weight);
  return weight;
}

PitonDtype require_plain_panels(const Array& panels, int64_t num_panels, int64_t k) {
  require_shape(panels, "weight", {num_panels, padded(k), kPanel});
  require_contiguous(panels, "weight");
  return float_dtype(panels, "weight");
}

void require_operand(const Array& x, const char* name, const PitonWeight& weight) {
  if (!is_quantized(weight)) require_dtype(x, name, weight.dtype);
}

void require_headers(const Array& array, int64_t num_panels, int64_t num_escapes) {
  const auto* headers = reinterpret_cast<const PanelHeader*>(
      dense<int32_t>(array, "weight headers", {num_panels, sizeof(PanelHeader) / 4}));
  const auto within = [=](const PanelHeader& header) {
    return 0 <= header.first_escape && header.first_escape < num_escapes;
  };
  require(std::all_of(headers, headers + num_panels, within), "weight headers",
          "point into the escapes");
}

}  // namespace piton
