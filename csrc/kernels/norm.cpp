// RMS and layer normalisation of each head of each row.
#include <cmath>

#include "kernels/kernels.h"
#include "kernels/row.h"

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
[[gnu::flatten]] void normalise(const PitonNorm& args, int64_t row, int64_t head) {
  Row x = Row(args.x, row, head).of<T>();
  if (const Row residual = Row(args.residual, row, head).of<T>()) {
    const Row sum = Row(args.sum, row, head).of<T>();
    for (int64_t at = 0; at < x.width; at += kLanes) sum.store(at, x.load(at) + residual.load(at));
    x.data = sum.data;
  }
  const float mean = args.centered ? mean_of(x) : 0;
  const float scale = 1 / std::sqrt(mean_square_around(mean, x) + args.epsilon);

  const Row out = Row(args.out, row, head).of<T>(), weight(args.weight), bias(args.bias);
  for (int64_t at = 0; at < x.width; at += kLanes) {
    Floats value = (x.load(at) - mean) * scale;
    if (weight) value *= weight.load(at);
    if (bias) value += bias.load(at);
    out.store(at, value);
  }
}

}  // namespace

void norm(PitonRuntime& runtime, const PitonNorm& args, int64_t rows) {
  with_type(args.x.type, [&]<class T>() {
    for_each_head(runtime, args.x, rows,
                  [&](int64_t row, int64_t head) { normalise<T>(args, row, head); });
  });
}

}  // namespace piton::PITON_ISA
