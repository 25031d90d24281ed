// Checks a packed weight, and describes it to the kernels.
#pragma once

#include "bindings/arrays.h"

namespace piton {

// The record of ops/weight.py, as devices/cpu/ packs it. Its `format` is a tag of
// PITON_WEIGHT_FORMATS, which says what other fields it has.
struct PackedWeight : nanobind::object {
  static bool accepts(PyObject* value) { return PyObject_HasAttrString(value, "format"); }
  NB_OBJECT_DEFAULT(PackedWeight, object, "PackedWeight", accepts)
};

// Describes a stack of matrices [N, K]. The result points into the record's tensors.
PitonWeight describe_weight(const PackedWeight& packed, int64_t n, int64_t k,
                            int64_t num_matrices = 1);

// Checks `panels` as the plain panels of a stack with `num_panels`, and returns their dtype.
PitonDtype require_plain_panels(const Array& panels, int64_t num_panels, int64_t k);

// A float weight multiplies only activations of its own dtype.
void require_operand(const Array& x, const char* name, const PitonWeight& weight);

// Refuses panel headers that point outside an escape list of this length.
void require_headers(const Array& headers, int64_t num_panels, int64_t num_escapes);

}  // namespace piton
