// Declares each kernel of PITON_KERNELS for the instruction set that is being compiled.
#pragma once

#include "piton.h"

namespace piton::PITON_ISA {

#define PITON_DECLARE(name, Args) \
  void name(PitonRuntime& runtime, const Args& args, int64_t num_tokens);
PITON_KERNELS(PITON_DECLARE)
#undef PITON_DECLARE

}  // namespace piton::PITON_ISA
