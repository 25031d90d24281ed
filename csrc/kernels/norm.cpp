// RMSNorm and LayerNorm over the last dimension of x [num_tokens, num_heads, width], optionally
// after a residual add.
#include <cmath>

#include "kernels/kernels.h"
#include "kernels/row.h"
#include "kernels/token_ops.h"

namespace piton::PITON_ISA {
namespace {

float mean_of(Row x) {
  Floats total{};
  for (int64_t at = 0; at < x.width; at += kLanes) total += x.load(at);
  return sum_of(total) / x.width;
}

float mean_square_around(float mean, Row x) {
  Floats total{};
  for (int64_t at = 0; at < x.width; at += kLanes) {
    const Floats deviation = lanes() < int32_t(x.width - at) ? x.load(at) - mean : Floats{};
    total = fma(deviation, deviation, total);
  }
  return sum_of(total) / x.width;
}

template <class T>
[[gnu::flatten]] void normalize(const PitonNorm& args, int64_t token, int64_t head) {
  Row x = Row(args.x, token, head).of<T>();
  if (const Row residual = Row(args.residual, token, head).of<T>()) {
    const Row sum = Row(args.sum, token, head).of<T>();
    for (int64_t at = 0; at < x.width; at += kLanes) sum.store(at, x.load(at) + residual.load(at));
    x.data = sum.data;
  }
  const float mean = args.centered ? mean_of(x) : 0;
  const float scale = 1 / std::sqrt(mean_square_around(mean, x) + args.epsilon);

  const Row out = Row(args.out, token, head).of<T>(), weight(args.weight), bias(args.bias);
  for (int64_t at = 0; at < x.width; at += kLanes) {
    Floats value = (x.load(at) - mean) * scale;
    if (weight) value *= weight.load(at);
    if (bias) value += bias.load(at);
    out.store(at, value);
  }
}

}  // namespace

void compute_head(const PitonNorm& args, int64_t token, int64_t head) {
  with_dtype(args.x.dtype, [&]<class T>() { normalize<T>(args, token, head); });
}

void norm(PitonRuntime& runtime, const PitonNorm& args, int64_t num_tokens) {
  for_each_head(runtime, args.out, num_tokens,
                [&](int64_t token, int64_t head) { compute_head(args, token, head); });
}

}  // namespace piton::PITON_ISA
