#pragma once

#include "kernels/row.h"

namespace piton::PITON_ISA {

constexpr int halved(int lane) { return lane / 2; }

// Turns the leading pairs of one head of row `row`, and copies the rest. Each product is rounded to
// the tensor's type, as in transformers, so that this may replace its separate operators.
template <class T>
[[gnu::flatten]] void rotate(const PitonRotation& rotation, int64_t row, Row from, Row to) {
  const Row x = from.of<T>(), out = to.of<T>();
  const Row angles = Row(rotation.cos_sin, rotation.positions[row]).of<T>();
  const int64_t pairs = angles.width / 2;
  const Row cos = angles.part(0, pairs), sin = angles.part(pairs, pairs);

  if (rotation.interleaved) {
    for (int64_t at = 0; at < 2 * pairs; at += kLanes) {
      const Floats own = x.load(at), other = permute<partner<1>>(own);
      const Floats c = permute<halved>(cos.load(at / 2)), s = permute<halved>(sin.load(at / 2));
      out.store(at, x.round(own * c) + x.round(other * ((lanes() & 1) ? s : -s)));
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
