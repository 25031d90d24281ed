// Prints the best instruction set of this CPU. CMake runs it for PITON_INSTRUCTION_SETS=native.
#include <cstdio>

#include "runtime/instruction_sets.h"

int main() { std::fputs(piton::cpu_instruction_sets().front().c_str(), stdout); }
