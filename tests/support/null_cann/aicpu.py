"""Says which logged kernels CANN would run on the AICPU, the card's few slow Arm cores.

The facts are from the `op_api` code of CANN's ops-math and ops-nn (August 2026) and ops-transformer
(November 2025). There, an aclnn entry point casts its inputs and composes smaller operators, and
each of those falls back to the AICPU for a dtype or a shape that its AI Core kernel lacks. Folders
are in ops-math (`math/`, `conversion/`) or ops-nn. Only the dtypes in `ALL` and `FP8` were looked
up: any other is reported.

The log has neither scalars nor strides, so these pass unseen before the A5:
- An integer or bool tensor with a Python float, which CANN may compute in float64.
- Some writes to a strided tensor (conversion/view_copy). A range of one axis is safe, and so are a
  transpose and `[..., ::2]` of an even axis. Ranges of two axes need runs of 32 elements.
  `[..., 0:n:2]` over part of an axis goes to the AICPU.
Reading a strided tensor (conversion/contiguous) stays on the AI Cores for every dtype of the chip.
"""

from math import gcd, prod

# The 310P has no bfloat16, which `_stays` takes out of each of its sets.
FLOATS = {"float16", "bfloat16", "float32"}
BOOL, I8, U8, I32, I64 = {"bool"}, {"int8"}, {"uint8"}, {"int32"}, {"int64"}
INTS = I8 | U8 | I32 | I64
NUMBERS = FLOATS | INTS
ALL = NUMBERS | BOOL
FP8 = {"type35", "type36"}  # e5m2 and e4m3fn, as the log names them.
NONE = set()

# The A2 and the A3 are one architecture, with the same lists.
_COLUMN = {"310P": 0, "A2": 1, "A3": 1, "A5": 2}

# Each row: aclnn names, then the folder and the dtypes that stay on the AI Cores of the 310P, of
# the A2 and A3, and of the A5. A single set is for every chip. "InplaceX" has the row of "X".

# These cast their operands to the widest dtype among them, and compute in that.
PROMOTING = {
    # An `alpha` other than 1 takes Axpy (math/axpy) or Mul, which add no fallback.
    "Add Adds": ("math/add", ALL),
    "Sub Subs Rsubs": ("math/sub", ALL),
    "Mul Muls": ("math/mul", ALL),
    "Div Divs": ("math/real_div", FLOATS),
    "FloorDivide": ("math/floor_div", NUMBERS - I64, NUMBERS, NUMBERS),
    # Before the A5 a Python int widens an integer tensor to int64, which the 310P lacks.
    "FloorDivides": ("math/floor_div", FLOATS, NUMBERS, NUMBERS),
    "RemainderTensorScalar RemainderTensorTensor": ("math/floor_mod", FLOATS | I32 | I64),
    "EqScalar EqTensor": ("math/equal", ALL),
    "NeScalar NeTensor": ("math/not_equal", ALL),
    "GtScalar": ("math/greater", ALL),
    "GtTensor": ("math/greater", NUMBERS, NUMBERS, ALL),
    "GeScalar": ("math/greater_equal", ALL),
    "GeTensor": ("math/greater_equal", NUMBERS, NUMBERS, ALL),
    "LtScalar LtTensor": ("math/less", ALL),
    "LeTensor": ("math/less_equal", ALL),
    "BitwiseAndScalar BitwiseAndTensor": ("math/bitwise_and", BOOL | I32, *[BOOL | I32 | I64] * 2),
    "BitwiseOrTensor": ("math/bitwise_or", BOOL | I32, BOOL | I32 | I64, BOOL | INTS),
    "BitwiseXorTensor": ("math/bitwise_xor", BOOL | I32, BOOL | I32 | I64, BOOL | INTS),
    "BitwiseNot": ("math/bitwise_not and math/invert", BOOL, BOOL, BOOL | INTS),
    "RightShift": ("math/right_shift", NONE, NONE, INTS),
    "LeftShift LeftShifts": ("math/left_shift", NONE),  # On the A5 too.
    "SearchSorted SearchSorteds": ("math/search_sorted", NONE),
    "Clamp": ("conversion/clip_by_value_v2", FLOATS | I32 | I64),
    "Cat": ("conversion/concat_d", ALL, ALL, ALL | FP8),
    "Stack": ("conversion/pack", ALL),
    "Exp": ("math/exp", FLOATS),
    "Neg": ("math/neg", FLOATS | I8 | I32, NUMBERS - U8, NUMBERS - U8),
    "Abs": ("math/abs", FLOATS | I32, FLOATS | I32 | I64, NUMBERS - U8),
    "Maximum Minimum": ("math/maximum and math/minimum", NUMBERS - U8, NUMBERS - U8, NUMBERS),
    "PowTensorScalar": ("math/pow and math/square", FLOATS | I32),
    "Sqrt": ("math/sqrt", FLOATS),
    "Rsqrt": ("math/rsqrt", FLOATS),
    "Mean": ("math/reduce_mean", FLOATS),
    "Repeat": ("math/tile", ALL),
    "Sigmoid": ("activation/sigmoid", FLOATS),
    "Softmax": ("activation/softmax_v2", FLOATS),
    "LogSoftmax": ("activation/log_softmax_v2", FLOATS),
    "LogSumExp": ("math/reduce_log_sum_exp", FLOATS),
    "LogAddExp": ("math/log_add_exp", FLOATS),
    "SWhere": ("math/select", ALL),
}

# These cast their input to the dtype of their output, and compute in that.
BY_OUTPUT = {
    "Arange": ("math/range", FLOATS | I32 | I64),
    "Cumsum": ("math/cumsum", FLOATS | I32, FLOATS | I32, NUMBERS),
    "ReduceSum": ("math/reduce_sum", ALL - I8 - U8 - I32, ALL - I8 - U8, ALL - I8 - U8),
    "Any": ("math/reduce_any", BOOL),
    "LogicalNot": ("math/logical_not", BOOL),
}

# These compute in the dtype of their first operand, and take int32 and int64 indices alike.
BY_INPUT = {
    "Copy": ("conversion/view_copy", ALL, ALL, ALL | FP8),
    "Log": ("math/log", FLOATS),
    "Zero": ("math/zero_op", ALL, ALL, ALL | FP8),
    "FillScalar": ("conversion/fill", ALL - U8),
    "MaskedFillScalar": ("conversion/masked_fill", ALL - U8 - I64, ALL - U8 - I64, ALL - U8),
    "ConstantPadNd": ("conversion/pad_v3", FLOATS | I32, ALL - U8 - I64, ALL | FP8),
    "Amax": ("math/reduce_max", ALL - I8 - I64, ALL, ALL),
    "Amin": ("math/reduce_min", ALL - I8 - I64, ALL, ALL),
    # The 310P casts int64 to float32 first. Only the A5 accepts int32.
    "MaxDim": ("math/arg_max_with_value", FLOATS | BOOL, ALL - I8 - U8 - I32, ALL - I8 - U8),
    "MinDim": ("math/arg_min_with_value", FLOATS | BOOL, ALL - I8 - U8 - I32, ALL - I8 - U8),
    "Sort": ("math/sort", FLOATS, FLOATS, ALL),
    "ApplyTopKTopP": ("index/apply_top_k_top_p_with_sorted and math/sort", FLOATS),
    # TopkV2 is newer than the source. It is assumed to choose as Topk does.
    "Topk TopkV2": ("math/topk", FLOATS, FLOATS, NUMBERS),
    "Gather": ("index/gather_elements", NUMBERS, NUMBERS, ALL | FP8),
    "GatherV2 IndexSelect": ("index/gather_v2", ALL, ALL, ALL | FP8),
    "Embedding": ("index/embedding and index/gather_v2", ALL),
    "Index": ("index/index", ALL),
    # IndexAddV2 is left out: one of its modes, a scalar, always takes the AICPU.
    "IndexAdd": ("index/inplace_scatter_add", FLOATS, FLOATS | I32, ALL),
    "Scatter ScatterValue": ("index/scatter_elements_v2", NUMBERS - I64, NUMBERS - I64, ALL),
    # The entry point refuses every other dtype, int32 on the A5 included.
    "ScatterNdUpdate": ("index/scatter_nd_update", FLOATS | BOOL, ALL - U8, (ALL | FP8) - I32),
    "RepeatInterleave RepeatInterleaveWithDim": ("index/repeat_interleave", ALL),
    "RepeatInterleaveInt RepeatInterleaveIntWithDim": ("index/repeat_interleave", ALL),
}

# Before the A5, these compute a float tensor in float64 for a Python float: FloorDivides always,
# the others if rounding to the tensor's dtype moves it by over 1.2e-7, and for an infinity. The
# log has no scalars, so every float tensor is reported. LtScalar and EqScalar keep the dtype.
WIDENED_BY_SCALAR = {"FloorDivides", "GtScalar", "GeScalar"}

# The casts within `ALL`, as (from, to), that math/cast has no AI Core kernel for.
AICPU_CASTS = (
    {("uint8", "bool"), ("uint8", "int8"), ("int8", "uint8"), ("float32", "uint8")}
    | {("float32", "int64"), ("float16", "int64"), ("int8", "int64")}
    | {("int64", "float32"), ("int64", "int8")},
    {("uint8", "bool")},
    set(),
)

NEVER = {
    f"aclnn{name}"
    for names in (
        # GEMMs: matmul/ in ops-nn, and gmm/ in ops-transformer.
        "Matmul MatmulWeightNz Mm BatchMatMul TransposeBatchMatMul QuantMatmulWeightNz",
        "WeightQuantBatchMatmulV2 GroupedMatmulV5 GroupedMatmulWeightNz",
        # norm/, quant/ and activation/ in ops-nn.
        "RmsNorm AddRmsNorm AddRmsNormQuantV2 AddRmsNormDynamicQuantV2 LayerNorm",
        "AscendQuantV3 DynamicQuantV2 Relu Gelu GeluV2 Silu Softplus SwiGlu",
        # math/tanh.
        "Tanh",
        # attention/, moe/ and posembedding/ in ops-transformer.
        "FusedInferAttentionScoreV4 InterleaveRope",
        "MoeGatingTopK MoeInitRoutingV2 MoeInitRoutingV3 MoeTokenUnpermute",
        # Assumed: the source has only an earlier version of these, without an AICPU kernel.
        "FusedInferAttentionScoreV5 RopeWithSinCosCacheV2 DequantSwigluQuantV2",
        "GroupedMatmulSwigluQuantWeightNzV2",
        # Assumed: fused operators that the source does not have.
        "KvRmsNormRopeCache QkvRmsNormRopeCache ScatterPaKvCache",
        "LightningIndexer SparseFlashAttention AttentionUpdate RecurrentGatedDeltaRule",
        # Assumed from V3 (mc2/). On the A2 the AICPU serves their communication, as HCCL's
        # server, but the operator itself is an AI Core kernel.
        "MoeDistributeDispatchV4 MoeDistributeCombineV4",
    )
    for name in names.split()
} | {"atbPagedAttention", "atbReshapeAndCache"}  # Assumed: ATB is in none of the three sources.

_ROWS = {
    name: (table, *row)
    for table in (PROMOTING, BY_OUTPUT, BY_INPUT)
    for names, row in table.items()
    for name in names.split()
}
# In the order of promotion.
_BYTES = {"bool": 1, "uint8": 1, "int8": 1, "int32": 4, "int64": 8}
_BYTES |= {"float16": 2, "bfloat16": 2, "float32": 4}


def _widest(dtypes):
    order = list(_BYTES)
    return max(dtypes, key=lambda dtype: order.index(dtype) if dtype in order else len(order))


def _stays(chip, dtype, by_chip):
    """Whether `dtype` is in this chip's set of a table row."""
    is_absent = chip == "310P" and dtype == "bfloat16"
    return not is_absent and dtype in by_chip[_COLUMN[chip] % len(by_chip)]


def _cast_stays(chip, source, target):
    pair = {source, target}
    if chip == "A5" and pair & FP8 and pair & FLOATS:
        return True
    is_known = all(_stays(chip, dtype, [ALL]) for dtype in pair)
    return source == target or (is_known and (source, target) not in AICPU_CASTS[_COLUMN[chip]])


def _dtype_and_casts(name, table, dtypes):
    """Return the dtype that the operator computes in, and the (from, to) casts around it."""
    first, last = dtypes[0], dtypes[-1]
    if name == "Copy":
        return first, [(last, first)]
    if name == "ReduceSum" and (first, last) == ("bool", "int64"):
        return "float32", [(first, "float32"), ("float32", last)]
    if table is BY_INPUT:
        return first, []
    dtype = last if table is BY_OUTPUT else _widest(dtypes)
    return dtype, [(source, dtype) for source in dtypes]


def _rows_to_align(width, itemsize):
    """Return the fewest rows of `width` elements that end on a 32-byte boundary."""
    return 32 // gcd(width * itemsize, 32)


def _gather_stays(chip, x, index, _):
    """Before the A5, a large gather from a large tensor needs its rows to fit a core's buffer."""
    num_differing = sum(a != b for a, b in zip(x.shape, index.shape, strict=False))
    # The A2 and A3 have a second kernel (index/gather_elements_v2), without this limit.
    if chip == "A5" or (chip != "310P" and x.dtype in FLOATS | I32 and num_differing <= 1):
        return True
    itemsize, index_size = _BYTES[x.dtype], _BYTES[index.dtype]
    if prod(x.shape) * itemsize >= 2**31:
        return False
    if prod(x.shape) * itemsize <= 3000 * 1024 or prod(index.shape) <= 2000:
        return True
    # The axis is not logged. Unless the shapes show that it is the last, the call is reported.
    width, buffer = index.shape[-1], (254 if chip == "310P" else 190) * 1024
    row_bytes = x.shape[-1] * itemsize + width * (itemsize + index_size)
    num_rows = _rows_to_align(width, min(itemsize, index_size))
    return x.shape[:-1] == index.shape[:-1] and num_rows * row_bytes < buffer


def _scatter_stays(chip, x, index, *rest):
    """The rule for the last axis. The 310P has lower limits on another, which is not logged."""
    shapes = [operand.shape for operand in (index, *rest[:-1])]
    if chip == "A5" or not x.shape:
        return True
    if chip != "310P":
        # With other middle axes an older kernel may still take it, which is not modeled.
        return all(shape[1:-1] == x.shape[1:-1] for shape in shapes)
    if len(x.shape) == 2 and x.shape[1] < 48_000 and index.shape[0] >= 3:
        return True
    itemsize = _BYTES[x.dtype]
    num_rows, num_blocks = _rows_to_align(x.shape[-1], itemsize), -(-x.shape[-1] * itemsize // 32)
    return len(set(shapes)) == 1 and (num_rows == 1 or num_rows * num_blocks * 32 <= 128 * 1024)


def _index_stays(chip, x, *rest):
    """The indices must be integers of one shape and, before the A5, on adjacent axes."""
    # An axis without an index has an empty tensor.
    axes = [axis for axis, index in enumerate(rest[:-1]) if prod(index.shape)]
    shapes = {rest[axis].shape for axis in axes}
    if len(shapes) != 1 or any(rest[axis].dtype == "bool" for axis in axes):
        return not axes
    if chip == "310P" and len(axes) == len(x.shape) and prod(shapes.pop()) > 500_000:
        return False
    return chip == "A5" or axes[-1] - axes[0] < len(axes)


def _topk_stays(_, x, *outputs):
    """The A5 may send many short int64 rows to the AICPU. It depends on `sorted`, not logged."""
    return not (x.dtype == "int64" and 65_000 < prod(x.shape) < 25_000_000 and x.shape[-1] < 22)


SHAPE_RULES = {
    "Gather": _gather_stays,
    "Scatter": _scatter_stays,
    "ScatterValue": _scatter_stays,
    "Index": _index_stays,
    "Topk": _topk_stays,
    "TopkV2": _topk_stays,
}


def _reason(chip, call):
    """Return why this call is not known to stay on the AI Cores, or None if it is."""
    if call.name in NEVER:
        return None
    if call.name in ("aclopIdentity", "aclopZerosLike"):
        # The wheel's calls for NZ tensors, which become conversion/trans_data and math/zero_op.
        return None
    if call.name.startswith("aclop"):
        return "compiled at run time, so the source does not say where it runs"
    name, operands = call.name.removeprefix("aclnn").removeprefix("Inplace"), call.operands
    if name not in _ROWS:
        return "not in the table: look it up"
    table, folder, *by_chip = _ROWS[name]
    dtype, casts = _dtype_and_casts(name, table, [operand.dtype for operand in operands])
    if not _stays(chip, dtype, by_chip):
        return f"no AI Core kernel for {dtype} ({folder})"
    if name in WIDENED_BY_SCALAR and dtype in FLOATS and chip != "A5":
        return f"a float scalar can widen this to float64, which has no AI Core kernel ({folder})"
    for source, target in casts:
        if not _cast_stays(chip, source, target):
            return f"no AI Core kernel for the cast from {source} to {target} (math/cast)"
    if name in SHAPE_RULES and not SHAPE_RULES[name](chip, *operands):
        return f"no AI Core kernel for these shapes ({folder})"
    return None


def on_aicpu(chip, kernels):
    """Describe each distinct `log.Call` in `kernels` that `chip` would run on the AICPU, sorted.

    `chip` is "310P", "A2", "A3" or "A5". An operator that no table has is described too.
    """
    found = set()
    for call in kernels:
        if reason := _reason(chip, call):
            operands = ", ".join(f"{x.dtype}{list(x.shape)}" for x in call.operands)
            found.add(f"{call.name}({operands}) on the {chip}: {reason}")
    return sorted(found)
