// The GEMM's epilogue: writes a tile of `out` from its sums, with the bias and any activation.
#pragma once

#include "kernels/functions.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {

struct Epilogue {
  // The sums [rows][32] of the weight's output channels from `channel` on.
  struct Sums {
    const float* data;
    int64_t channel;
  };

  // Both begin at the tile's first row.
  PitonTensor out, bias;
  // By output channel, or null.
  const float *channel_scales, *weight_bias;
  PitonGate gate;
  int64_t rows;
  // The gate's channel is also the column of `out`. Without a gate projection it has no data.
  Sums sums, gate_sums;
};

// Stores activate(up, gate) to each vector of the tile. T is the type of `out`.
template <class T, bool kIsGated, class Activate>
PITON_INLINE void write_rows(const Epilogue& args, const Activate& activate) {
  const Epilogue tile = args;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const Row out(static_cast<T*>(tile.out.data) + row * tile.out.row_stride, kDtypeOf<T>,
                  tile.out.width);
    const auto biased = [&](Epilogue::Sums sums, int lane) {
      const int64_t channel = sums.channel + lane;
      Floats sum = load(sums.data + row * kPanel + lane);
      if (tile.channel_scales) sum *= load(tile.channel_scales + channel);
      if (tile.weight_bias) sum += load(tile.weight_bias + channel);
      return tile.bias.data ? sum + Row(args.bias, row).load(channel) : sum;
    };
    PITON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
      const Floats gate = kIsGated ? biased(tile.gate_sums, lane) : Floats{};
      out.store(tile.gate_sums.channel + lane, activate(biased(tile.sums, lane), gate));
    }
  }
}

[[gnu::noinline, gnu::flatten]] inline void write_panel(const Epilogue& args) {
  with_dtype(args.out.dtype, [&]<class T>() {
    const PitonGate gate = args.gate;
    if (gate.activation == PITON_IDENTITY)
      return write_rows<T, false>(args, [](Floats sum, Floats) { return sum; });
    // Each input is rounded to the output's dtype, to give the bits of an unfused activation.
    if (!args.gate_sums.data) {
      return write_rows<T, false>(args, [=](Floats sum, Floats) {
        return apply_activation(gate.activation, round_to<T>(sum));
      });
    }
    write_rows<T, true>(args, [=](Floats up, Floats gate_sum) {
      return apply_gate(gate, round_to<T>(gate_sum), round_to<T>(up));
    });
  });
}

}  // namespace piton::PITON_ISA
