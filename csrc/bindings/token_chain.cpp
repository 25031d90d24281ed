#include "bindings/token_chain.h"

#include <algorithm>
#include <vector>

#include "weights/panel.h"

namespace piton {
namespace {

// The bytes of a tensor that token t touches are within [begin + t * stride, end + t * stride).
struct Access {
  Access(const PitonTensor& tensor, bool writes) : writes(writes) {
    const int64_t size = size_of(tensor.dtype);
    begin = reinterpret_cast<intptr_t>(tensor.data);
    end = begin + ((tensor.num_heads - 1) * tensor.head_stride + tensor.width) * size;
    stride = tensor.row_stride * size;
  }

  bool conflicts_with(const Access& other, int64_t capacity) const {
    if (!begin || !other.begin || !(writes || other.writes)) return false;
    const auto end_of = [&](const Access& x) { return x.end + (capacity - 1) * x.stride; };
    if (end_of(*this) <= other.begin || end_of(other) <= begin) return false;
    return stride != other.stride ||
           std::max(end, other.end) - std::min(begin, other.begin) > stride;
  }

  int64_t begin, end, stride;
  bool writes;
};

std::vector<Access> accesses_of(const PitonTokenOp& op) {
  if (op.kind == PITON_OP_NORM) {
    const PitonNorm& args = op.norm;
    return {{args.out, true},       {args.sum, true},     {args.x, false},
            {args.residual, false}, {args.weight, false}, {args.bias, false}};
  }
  if (op.kind == PITON_OP_ACTIVATE) {
    return {{op.activate.out, true}, {op.activate.x, false}, {op.activate.up, false}};
  }
  return {{op.elementwise.out, true}, {op.elementwise.left, false}, {op.elementwise.right, false}};
}

}  // namespace

bool may_extend(std::span<const PitonTokenOp> chain, const PitonTokenOp& op, int64_t capacity) {
  const std::vector<Access> added = accesses_of(op);
  for (const PitonTokenOp& earlier : chain) {
    for (const Access& access : accesses_of(earlier)) {
      const auto conflicts = [&](const Access& x) { return x.conflicts_with(access, capacity); };
      if (std::ranges::any_of(added, conflicts)) return false;
    }
  }
  return true;
}

}  // namespace piton
