// Rotary position embedding (RoPE) of one head, in the NeoX or the interleaved style.
#pragma once

#include "kernels/row.h"

namespace piton::PITON_ISA {

constexpr int halved(int lane) { return lane / 2; }

// Rotates the leading pairs of one head of `token`, and copies the rest. Each product is rounded to
// the tensor's dtype, as in transformers, so that this can replace its separate operators.
template <class T>
[[gnu::flatten]] void apply_rope(const PitonRope& rope, int64_t token, Row from, Row to) {
  const Row x = from.of<T>(), out = to.of<T>();
  const Row angles = Row(rope.cos_sin, rope.positions[token]).of<T>();
  const int64_t pairs = angles.width / 2;
  const Row cos = angles.part(0, pairs), sin = angles.part(pairs, pairs);

  if (rope.interleaved) {
    for (int64_t at = 0; at < 2 * pairs; at += kLanes) {
      const Floats value = x.load(at), other = permute<partner<1>>(value);
      const Floats c = permute<halved>(cos.load(at / 2)), s = permute<halved>(sin.load(at / 2));
      out.store(at, x.round(value * c) + x.round(other * ((lanes() & 1) ? s : -s)));
    }
  } else {
    const Row first_out = out.part(0, pairs);
    for (int64_t at = 0; at < pairs; at += kLanes) {
      const Floats first = x.load(at), second = x.load(pairs + at);
      const Floats c = cos.load(at), s = sin.load(at);
      first_out.store(at, x.round(first * c) - x.round(second * s));
      out.store(pairs + at, x.round(second * c) + x.round(first * s));
    }
  }
  // Last, because the stores above may run past the pairs.
  for (int64_t at = 2 * pairs; at < x.width; at += kLanes) out.store(at, x.load(at));
}

}  // namespace piton::PITON_ISA
