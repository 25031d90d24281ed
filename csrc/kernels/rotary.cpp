#include "kernels/kernels.h"
#include "kernels/rope.h"

namespace piton::PITON_ISA {

void rotary(PitonRuntime& runtime, const PitonRotary& args, int64_t rows) {
  with_type(args.x.type, [&]<class T>() {
    for_each_head(runtime, args.x, rows, [&](int64_t row, int64_t head) {
      rotate<T>(args.rotation, row, Row(args.x, row, head), Row(args.out, row, head));
    });
  });
}

}  // namespace piton::PITON_ISA
