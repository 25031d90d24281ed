// Describes a packed weight to the kernels.
#pragma once

#include "bindings/arrays.h"

namespace piton {

// {panels}, or {steps, headers, escapes} if compressed, or if quantized {codes, scales, zeros,
// bias, order, inputs, {storage, group, rounding}}, where those that it lacks are empty.
using Parts = std::vector<Array>;

PitonWeight weight(const Parts& parts, int64_t columns, int64_t depth, int64_t matrices = 1);

// A float weight meets only rows of its own type.
void require_operand(const Array& x, const char* name, const PitonWeight& weight);

// Refuses headers that point outside an escape list of this length.
void require_headers(const Array& headers, int64_t panels, int64_t escapes);

}  // namespace piton
