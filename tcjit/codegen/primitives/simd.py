"""What CPU kernels do with vectors, beside the other primitives: memory, conversions, Python's operators and folds."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from tcjit.codegen.primitives.common import I64, Emit, extreme, llvm_type, primitive
from tcjit.codegen.primitives.lanes import Vector, element_type, gathered, lane_count, lanes_of, lifted, shuffled, splat
from tcjit.lang.program import COMPARISONS

_WIDEST_GAP = 4  # up to this stride, loading the elements in between is cheaper than avoiding them
_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}
_INTEGER_INSTRUCTIONS = {name: name for name in ("add", "sub", "mul", "and_", "or_", "xor")}
_INTEGER_INSTRUCTIONS |= {"lshift": "shl", "rshift": "ashr"}


def _is_signed(dtype: Any) -> bool:
    return isinstance(dtype, types.Integer) and bool(dtype.signed)


def _converted(builder: ir.IRBuilder, value: ir.Value, source: Any, target: Any) -> ir.Value:
    """As Numba converts numbers. Floats become integers through `saturate`, not here."""
    if source == target:
        return value
    result = llvm_type(target)
    widens = source == types.boolean or source.bitwidth < target.bitwidth
    if isinstance(source, types.Float):
        return (builder.fpext if widens else builder.fptrunc)(value, result)
    if isinstance(target, types.Float):
        return (builder.sitofp if _is_signed(source) else builder.uitofp)(value, result)
    return (builder.trunc if not widens else builder.sext if _is_signed(source) else builder.zext)(value, result)


def _common_type(*kinds: Any) -> Any:
    """Integers are computed in 64 bits, as Numba does."""
    first, last = types.unliteral(kinds[0]), types.unliteral(kinds[-1])
    if not isinstance(first, types.Integer):
        return first
    return types.int64 if _is_signed(first) or _is_signed(last) else types.uint64


def _operation(name: str) -> Emit:
    def emit(builder: ir.IRBuilder, signature: Any, *values: ir.Value) -> ir.Value:
        dtype = _common_type(*signature.args)
        a, *b = (_converted(builder, *pair, dtype) for pair in zip(values, signature.args, strict=True))
        is_float = isinstance(dtype, types.Float)
        if name in COMPARISONS:
            floats = builder.fcmp_unordered if name == "ne" else builder.fcmp_ordered
            compare = floats if is_float else builder.icmp_signed if _is_signed(dtype) else builder.icmp_unsigned
            return compare(COMPARISONS[name], a, *b)
        if not b:
            return (builder.not_ if name == "invert" else builder.fneg if is_float else builder.neg)(a)
        if name == "rshift" and not _is_signed(dtype):
            return builder.lshr(a, *b)
        return getattr(builder, (_FLOAT_INSTRUCTIONS if is_float else _INTEGER_INSTRUCTIONS)[name])(a, *b)

    return emit


def _define_operator(name: str, arity: int) -> None:
    def typing(*kinds: Any) -> Any:
        return (types.boolean if name in COMPARISONS else _common_type(*kinds))(*map(types.unliteral, kinds))

    def result(*kinds: Any) -> Any:
        return lifted(kinds, typing, _operation(name))[0].return_type if lane_count(kinds) else None

    def lower(_: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return lifted(signature.args, typing, _operation(name))[1](builder, signature, *values)

    function = getattr(operator, name)
    type_callable(function)(lambda _: (lambda a: result(a)) if arity == 1 else (lambda a, b: result(a, b)))
    mixed = [pair for scalar in (types.Number, types.Boolean) for pair in ((Vector, scalar), (scalar, Vector))]
    for kinds in [(Vector,)] if arity == 1 else [(Vector, Vector), *mixed]:
        lower_builtin(function, *kinds)(lower)


for _name in {*_FLOAT_INSTRUCTIONS, *_INTEGER_INSTRUCTIONS, *COMPARISONS}:
    _define_operator(_name, 2)
for _name in ("neg", "invert"):
    _define_operator(_name, 1)


def _as_vector(builder: ir.IRBuilder, memory: ir.Value, offset: ir.Value, count: int) -> ir.Value:
    return builder.bitcast(builder.gep(memory, [offset]), ir.VectorType(memory.type.pointee, count).as_pointer())


def _load(builder: ir.IRBuilder, signature: Any, memory: ir.Value, offset: ir.Value, *_: ir.Value) -> ir.Value:
    stride, count = (each.literal_value for each in signature.args[2:])
    steps = [stride * lane for lane in range(count)]
    if abs(stride) > _WIDEST_GAP:
        return gathered(builder, [builder.load(builder.gep(memory, [builder.add(offset, I64(at))])) for at in steps])
    stretch = _as_vector(builder, memory, builder.add(offset, I64(min(steps))), max(steps) - min(steps) + 1)
    loaded = builder.load(stretch, align=signature.args[0].dtype.bitwidth // 8)
    return loaded if stride == 1 else shuffled(builder, loaded, [at - min(steps) for at in steps])


def _gather(builder: ir.IRBuilder, _: Any, memory: ir.Value, offsets: ir.Value) -> ir.Value:
    return gathered(builder, [builder.load(builder.gep(memory, [at])) for at in lanes_of(builder, offsets)])


def _store(builder: ir.IRBuilder, signature: Any, memory: Any, offset: Any, value: Any, *_: Any) -> None:
    stride, count = (each.literal_value for each in signature.args[3:])
    vector = splat(builder, value, count)
    if stride == 1:
        builder.store(vector, _as_vector(builder, memory, offset, count), align=signature.args[0].dtype.bitwidth // 8)
        return
    for lane, element in enumerate(lanes_of(builder, vector)):
        builder.store(element, builder.gep(memory, [builder.add(offset, I64(stride * lane))]))


def _store_typing(memory: Any, _: Any, value: Any, stride: Any, count: Any) -> Any:
    return types.void(memory, types.int64, value if isinstance(value, Vector) else memory.dtype, stride, count)


def _fold(builder: ir.IRBuilder, signature: Any, vector: ir.Value, _: ir.Value) -> ir.Value:
    """Combines halves, and then pairs of what is left, always in the same order."""
    dtype, name = signature.return_type, signature.args[1].literal_value
    is_float = isinstance(dtype, types.Float)

    def combine(a: ir.Value, b: ir.Value) -> ir.Value:
        if name in ("min", "max"):
            return extreme("<" if name == "min" else ">")(builder, dtype(dtype, dtype), a, b)
        return getattr(builder, f"f{name}" if is_float else name)(a, b)

    # A mask of fewer than 8 lanes would cost the whole kernel its AVX-512.
    multiple = 16 if name in ("min", "max") else 2
    while (count := vector.type.count) % multiple == 0:
        vector = combine(*(shuffled(builder, vector, range(at, at + count // 2)) for at in (0, count // 2)))
    values = lanes_of(builder, vector)
    while len(values) > 1:
        values = [*values[2:], combine(*values[:2])]
    return values[0]


def _lane_numbers(_builder: ir.IRBuilder, signature: Any, _: ir.Value) -> ir.Value:
    return ir.VectorType(I64, signature.return_type.count)(list(range(signature.return_type.count)))


def _load_typing(memory: Any, _: Any, stride: Any, count: Any) -> Any:
    return Vector(memory.dtype, count.literal_value)(memory, types.int64, stride, count)


def _convert(builder: ir.IRBuilder, signature: Any, _: ir.Value, value: ir.Value) -> ir.Value:
    return _converted(builder, value, signature.args[1], signature.return_type)


_OF_VECTORS: list[tuple[str, int, Callable[..., Any], Emit]] = [
    ("lane_numbers", 1, lambda count: Vector(types.int64, count.literal_value)(count), _lane_numbers),
    ("load_lanes", 4, _load_typing, _load),
    ("gather", 2, lambda memory, offsets: Vector(memory.dtype, offsets.count)(memory, offsets), _gather),
    ("store_lanes", 5, _store_typing, _store),
    ("fold_lanes", 2, lambda vector, name: element_type(vector)(vector, name), _fold),
]
SIMD = {each[0]: primitive(*each, is_lanewise=False) for each in _OF_VECTORS}
SIMD["convert"] = primitive("convert", 2, lambda dtype, x: dtype.dtype(dtype, types.unliteral(x)), _convert)
