// Applies RoPE to x [num_tokens, num_heads, head_size].
#include "kernels/kernels.h"
#include "kernels/rope.h"

namespace piton::PITON_ISA {

void rotary(PitonRuntime& runtime, const PitonRotary& args, int64_t num_tokens) {
  with_dtype(args.x.dtype, [&]<class T>() {
    for_each_head(runtime, args.x, num_tokens, [&](int64_t token, int64_t head) {
      apply_rope<T>(args.rope, token, Row(args.x, token, head), Row(args.out, token, head));
    });
  });
}

}  // namespace piton::PITON_ISA
