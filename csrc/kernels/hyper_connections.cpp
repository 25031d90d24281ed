// Hyper-connections (DeepSeek V4): a token's residual is several streams, [num_tokens, num_streams,
// hidden_size], which each layer mixes with weights computed from the streams themselves.
#include <cmath>

#include "kernels/functions.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

// Returns the dot product of a token's streams with `weight`, or their mean square without one.
float over_streams(const PitonTensor& streams, int64_t token, Row weight) {
  Floats totals[4] = {};
  for (int64_t stream = 0; stream < streams.num_heads; ++stream) {
    const Row x(streams, token, stream);
    const Row other = weight ? weight.part(stream * x.width, x.width) : x;
    for (int64_t at = 0; at < x.width; at += 4 * kLanes) {
      PITON_UNROLL for (int v = 0; v < 4; ++v) {
        totals[v] = fma(x.load(at + v * kLanes), other.load(at + v * kLanes), totals[v]);
      }
    }
  }
  const float sum = sum_of((totals[0] + totals[1]) + (totals[2] + totals[3]));
  return weight ? sum : sum / (streams.num_heads * streams.width);
}

// Divides each line of a square matrix by its sum plus epsilon.
void normalize(float* matrix, int64_t side, int64_t line_stride, int64_t stride, float epsilon) {
  for (int64_t line = 0; line < side; ++line, matrix += line_stride) {
    float sum = 0;
    for (int64_t i = 0; i < side; ++i) sum += matrix[i * stride];
    for (int64_t i = 0; i < side; ++i) matrix[i * stride] /= sum + epsilon;
  }
}

// Sinkhorn's iteration: turns logits into a matrix whose rows and columns all sum to about 1.
void sinkhorn(float* matrix, int64_t side, float epsilon, int64_t iterations) {
  for (float* line = matrix; line < matrix + side * side; line += side) {
    const float peak = *std::max_element(line, line + side);
    for (int64_t i = 0; i < side; ++i) line[i] = std::exp(line[i] - peak);
  }
  normalize(matrix, side, side, 1, 0);
  for (int64_t i = 0; i < side * side; ++i) matrix[i] += epsilon;
  for (int64_t iteration = 0; iteration < iterations; ++iteration) {
    if (iteration) normalize(matrix, side, side, 1, epsilon);
    normalize(matrix, side, 1, side, epsilon);
  }
}

PITON_INLINE Floats mix_streams(const PitonTensor& streams, int64_t token, int64_t at,
                                const float* weights, int64_t stride) {
  Floats sum{};
  for (int64_t stream = 0; stream < streams.num_heads; ++stream) {
    sum = fma(Row(streams, token, stream).load(at), splat(weights[stream * stride]), sum);
  }
  return sum;
}

}  // namespace

void hyper_connection_pre(PitonRuntime& runtime, const PitonHyperConnectionPre& args,
                          int64_t num_tokens) {
  const int64_t num_streams = args.streams.num_heads, num_logits = (2 + num_streams) * num_streams,
                stride = num_logits + 1;
  float* products = runtime.scratch.take<float>(num_tokens * stride);
  runtime.pool.run(num_tokens * stride, [&](int64_t task, int) {
    const int64_t nth = task % stride;
    const Row weight = nth < num_logits ? Row(args.weight, nth) : kZeros;
    products[task] = over_streams(args.streams, task / stride, weight);
  });

  for_each_head(runtime, args.out, num_tokens, [&](int64_t token, int64_t) {
    float* logits = products + token * stride;
    const float norm = 1 / std::sqrt(logits[num_logits] + args.norm_epsilon);
    for (int64_t i = 0; i < num_logits; ++i) {
      logits[i] =
          logits[i] * norm * args.scales[std::min<int64_t>(i / num_streams, 2)] + args.offsets[i];
    }
    for (int64_t i = 0; i < num_streams; ++i) {
      logits[i] = sigmoid(splat(logits[i]))[0] + args.epsilon;
      logits[num_streams + i] = 2 * sigmoid(splat(logits[num_streams + i]))[0];
    }
    sinkhorn(logits + 2 * num_streams, num_streams, args.epsilon, args.iterations);
    copy({logits + num_streams, PITON_FLOAT32, num_logits - num_streams}, Row(args.mixing, token));

    const Row out(args.out, token);
    for (int64_t at = 0; at < out.width; at += kLanes) {
      out.store(at, mix_streams(args.streams, token, at, logits, 1));
    }
  });
}

void hyper_connection_post(PitonRuntime& runtime, const PitonHyperConnectionPost& args,
                           int64_t num_tokens) {
  const int64_t num_streams = args.streams.num_heads;
  for_each_head(runtime, args.out, num_tokens, [&](int64_t token, int64_t stream) {
    const float* weights = static_cast<const float*>(Row(args.mixing, token).data) + stream;
    const Row out(args.out, token, stream), x(args.x, token);
    for (int64_t at = 0; at < out.width; at += kLanes) {
      const Floats kept = mix_streams(args.streams, token, at, weights + num_streams, num_streams);
      out.store(at, fma(x.load(at), splat(*weights), kept));
    }
  });
}

}  // namespace piton::PITON_ISA
