// The kernel table of one instruction set, from which the runtime chooses.
#include "kernels/kernels.h"
#include "runtime/runtime.h"

namespace piton {

#define PITON_POINTER(name, Args) PITON_ISA::name,
extern const Kernels PITON_TABLE = {PITON_KERNELS(PITON_POINTER)};

}  // namespace piton
