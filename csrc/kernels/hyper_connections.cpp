// Hyper-connections: a row's residual is several streams, which each layer mixes in its own way.
#include <cmath>

#include "kernels/functions.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

// The mean square of a row's streams if `weight` is absent, and else their product with it.
float over_streams(const PitonTensor& streams, int64_t row, Row weight) {
  Floats totals[4] = {};
  for (int64_t stream = 0; stream < streams.heads; ++stream) {
    const Row x(streams, row, stream);
    const Row other = weight ? weight.part(stream * x.width, x.width) : x;
    for (int64_t at = 0; at < x.width; at += 4 * kLanes) {
      PITON_UNROLL for (int v = 0; v < 4; ++v) {
        totals[v] = fma(x.load(at + v * kLanes), other.load(at + v * kLanes), totals[v]);
      }
    }
  }
  const float sum = sum_of((totals[0] + totals[1]) + (totals[2] + totals[3]));
  return weight ? sum : sum / (streams.heads * streams.width);
}

// Divides each line of a square matrix by its sum plus epsilon.
void normalise(float* matrix, int64_t side, int64_t line_stride, int64_t stride, float epsilon) {
  for (int64_t line = 0; line < side; ++line, matrix += line_stride) {
    float sum = 0;
    for (int64_t i = 0; i < side; ++i) sum += matrix[i * stride];
    for (int64_t i = 0; i < side; ++i) matrix[i * stride] /= sum + epsilon;
  }
}

// Sinkhorn's way from logits to a matrix whose rows and columns all sum to about 1.
void balance(float* matrix, int64_t side, float epsilon, int64_t iterations) {
  for (float* line = matrix; line < matrix + side * side; line += side) {
    const float peak = *std::max_element(line, line + side);
    for (int64_t i = 0; i < side; ++i) line[i] = std::exp(line[i] - peak);
  }
  normalise(matrix, side, side, 1, 0);
  for (int64_t i = 0; i < side * side; ++i) matrix[i] += epsilon;
  for (int64_t turn = 0; turn < iterations; ++turn) {
    if (turn) normalise(matrix, side, side, 1, epsilon);
    normalise(matrix, side, 1, side, epsilon);
  }
}

PITON_INLINE Floats mixed(const PitonTensor& streams, int64_t row, int64_t at, const float* shares,
                          int64_t stride) {
  Floats sum{};
  for (int64_t stream = 0; stream < streams.heads; ++stream) {
    sum = fma(Row(streams, row, stream).load(at), splat(shares[stream * stride]), sum);
  }
  return sum;
}

}  // namespace

void hyper_connection_pre(PitonRuntime& runtime, const PitonEnterStreams& args, int64_t rows) {
  const int64_t count = args.streams.heads, logits = (2 + count) * count, stride = logits + 1;
  float* products = runtime.scratch.take<float>(rows * stride);
  runtime.pool.run(rows * stride, [&](int64_t task, int) {
    const int64_t nth = task % stride;
    const Row weight = nth < logits ? Row(args.weight, nth) : kZeros;
    products[task] = over_streams(args.streams, task / stride, weight);
  });

  for_each_head(runtime, args.out, rows, [&](int64_t row, int64_t) {
    float* own = products + row * stride;
    const float norm = 1 / std::sqrt(own[logits] + args.norm_epsilon);
    for (int64_t i = 0; i < logits; ++i) {
      own[i] = own[i] * norm * args.scales[std::min<int64_t>(i / count, 2)] + args.offsets[i];
    }
    for (int64_t i = 0; i < count; ++i) {
      own[i] = sigmoid(splat(own[i]))[0] + args.epsilon;
      own[count + i] = 2 * sigmoid(splat(own[count + i]))[0];
    }
    balance(own + 2 * count, count, args.epsilon, args.iterations);
    copy({own + count, PITON_FLOAT32, logits - count}, Row(args.mixing, row));

    const Row out(args.out, row);
    for (int64_t at = 0; at < out.width; at += kLanes) {
      out.store(at, mixed(args.streams, row, at, own, 1));
    }
  });
}

void hyper_connection_post(PitonRuntime& runtime, const PitonLeaveStreams& args, int64_t rows) {
  const int64_t count = args.streams.heads;
  for_each_head(runtime, args.out, rows, [&](int64_t row, int64_t stream) {
    const float* shares = static_cast<const float*>(Row(args.mixing, row).data) + stream;
    const Row out(args.out, row, stream), x(args.x, row);
    for (int64_t at = 0; at < out.width; at += kLanes) {
      const Floats kept = mixed(args.streams, row, at, shares + count, count);
      out.store(at, fma(x.load(at), splat(*shares), kept));
    }
  });
}

}  // namespace piton::PITON_ISA
