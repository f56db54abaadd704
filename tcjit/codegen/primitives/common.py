"""The primitives that are the same on both targets."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tcjit.codegen.primitives.lanes import lane_count, lifted
from tcjit.lang.builtins import ARITY

inf, nan = math.inf, math.nan
pointer = types.CPointer
float32, float64 = types.float32, types.float64
int8, int16, int32, int64 = types.int8, types.int16, types.int32, types.int64
uint8, uint16, uint32, uint64 = types.uint8, types.uint16, types.uint32, types.uint64

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()

Emit = Callable[..., Any]
# The typings of conversions to and from 16-bit floats, which travel as their bits.
to_half, from_half = lambda _: uint16(float32), lambda _: float32(uint16)


def primitive(name: str, arity: int, typing: Callable[..., Any], emit: Emit, is_lanewise: bool = True) -> Any:
    """A Numba intrinsic. `typing` maps argument types to a signature, and `emit(builder, signature, *values)`.

    Both are written for numbers. Given vectors, a lanewise primitive does the same in each lane.
    """

    def resolve(_: Any, *kinds: Any) -> Any:
        signature, code = lifted(kinds, typing, emit) if is_lanewise and lane_count(kinds) else (typing(*kinds), emit)
        return signature, lambda _context, builder, _signature, values: code(builder, signature, *values)

    return as_intrinsic(name, arity, resolve)


def as_intrinsic(name: str, arity: int, definition: Any) -> Any:
    """Numba reads a fixed list of parameters from the function: its typing context, and then the arguments."""
    parameters = (inspect.Parameter(f"p{at}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for at in range(arity + 1))
    definition.__name__, definition.__signature__ = name, inspect.Signature(list(parameters))
    return intrinsic(prefer_literal=True)(definition)


def same_type(*argument_types: Any) -> Any:
    dtype = types.unliteral(argument_types[0])
    return dtype(*[dtype] * len(argument_types))


def lookup(name: str, target: dict[str, Any], built_in: Callable[[str], Emit]) -> Any:
    """What a target's module does not define itself: a built-in function, or something from this module."""
    if name in ARITY:
        return target.setdefault(name, primitive(name, ARITY[name], same_type, built_in(name)))
    if name.startswith("_") or name not in globals():
        raise AttributeError(name)
    return globals()[name]


def llvm_type(dtype: Any) -> ir.Type:
    return {float32: F32, float64: F64}.get(dtype) or ir.IntType(dtype.bitwidth)


def call_external(builder: ir.IRBuilder, name: str, result: ir.Type, values: Sequence[ir.Value]) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), values)


def call_llvm(builder: ir.IRBuilder, name: str, *values: ir.Value) -> ir.Value:
    """One of LLVM's own functions, for the type of its operands."""
    return call_external(builder, f"llvm.{name}.{values[0].type.intrinsic_name}", values[0].type, values)


def stack_array(builder: ir.IRBuilder, signature: Any, *_: ir.Value, alignment: int | None = None) -> ir.Value:
    element = llvm_type(signature.return_type.dtype)
    with builder.goto_entry_block():
        array = builder.alloca(ir.ArrayType(element, signature.args[1].literal_value))
    array.align = alignment
    return builder.bitcast(array, element.as_pointer())


def _loop_hint(hint: str) -> Emit:
    """A pragma, as the last statement of a loop's body: the hint goes on the next branch."""

    def emit(builder: Any, _: Any) -> None:
        def branch(target: ir.Block) -> ir.Instruction:
            del builder.branch
            jump = builder.branch(target)
            loop = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
            loop.operands = (loop, builder.module.add_metadata([f"llvm.loop.unroll.{hint}"]))
            jump.set_metadata("llvm.loop", loop)
            return jump

        builder.branch = branch

    return emit


def extreme(symbol: str) -> Emit:
    def emit(builder: ir.IRBuilder, signature: Any, a: ir.Value, b: ir.Value) -> ir.Value:
        if isinstance(signature.return_type, types.Float):
            keep = builder.or_(builder.fcmp_ordered(symbol, a, b), builder.fcmp_unordered("uno", a, a))
        else:
            keep = (builder.icmp_signed if signature.return_type.signed else builder.icmp_unsigned)(symbol, a, b)
        return builder.select(keep, a, b)

    return emit


def _floor_divmod(builder: ir.IRBuilder, signature: Any, a: ir.Value, b: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Rounds down, gives 0 for a zero divisor, and never traps."""
    zero, one = a.type(0), a.type(1)
    by_zero = builder.icmp_signed("==", b, zero)
    if signature.return_type.signed:
        negates = builder.icmp_signed("==", b, a.type(-1))
        divisor = builder.select(builder.or_(by_zero, negates), one, b)
        quotient, rest = builder.select(negates, builder.neg(a), builder.sdiv(a, divisor)), builder.srem(a, divisor)
        opposite = builder.icmp_signed("<", builder.xor(rest, b), zero)
        overshoots = builder.and_(builder.icmp_signed("!=", rest, zero), opposite)
        quotient = builder.select(overshoots, builder.sub(quotient, one), quotient)
        rest = builder.select(overshoots, builder.add(rest, b), rest)
    else:
        divisor = builder.select(by_zero, one, b)
        quotient, rest = builder.udiv(a, divisor), builder.urem(a, divisor)
    return builder.select(by_zero, zero, quotient), rest


def _narrow(instruction: str) -> Emit:
    return lambda builder, _, a, b: builder.zext(
        getattr(builder, instruction)(builder.trunc(a, I32), builder.trunc(b, I32)), I64
    )


def _confine(width: ir.IntType) -> Emit:
    def emit(builder: ir.IRBuilder, _: Any, position: ir.Value, length: ir.Value) -> ir.Value:
        wrapped, last = builder.trunc(position, width), builder.sub(builder.trunc(length, width), width(1))
        return builder.zext(builder.select(builder.icmp_unsigned("<", wrapped, last), wrapped, last), I64)

    return emit


def _order_key(builder: ir.IRBuilder, signature: Any, x: ir.Value) -> ir.Value:
    """An unsigned number that sorts as the float does, with both zeros equal and every NaN last."""
    whole = llvm_type(signature.return_type)
    bits, middle = builder.bitcast(x, whole), whole(1 << whole.width - 1)
    key = builder.select(builder.icmp_unsigned(">", bits, middle), builder.neg(bits), builder.or_(bits, middle))
    return builder.select(builder.fcmp_unordered("uno", x, x), whole(-1), key)


def atomic_typing(memory: Any, *_: Any) -> Any:
    return types.void(memory, int64, memory.dtype)


def atomic(name: str, add_float: Emit) -> Any:
    """Combines a value into memory. `add_float(builder, address, value)` is the target's own way to do that."""

    def emit(builder: ir.IRBuilder, signature: Any, memory: ir.Value, offset: ir.Value, value: ir.Value) -> None:
        dtype, address = signature.args[2], builder.gep(memory, [offset], inbounds=True)
        is_float = isinstance(dtype, types.Float)
        if name == "add" and is_float:
            add_float(builder, address, value)
        elif name != "mul" and not is_float:
            builder.atomic_rmw(name if dtype.signed or name == "add" else f"u{name}", address, value, "monotonic")
        elif name == "mul":
            _swap_in(builder, address, dtype, lambda old: (builder.fmul if is_float else builder.mul)(old, value))
        else:
            pick = extreme("<" if name == "min" else ">")
            _swap_in(builder, address, dtype, lambda old: pick(builder, dtype(dtype, dtype), old, value))

    return primitive(f"atomic_{name}", 3, atomic_typing, emit)


def _swap_in(builder: ir.IRBuilder, address: ir.Value, dtype: Any, change: Callable[[ir.Value], ir.Value]) -> None:
    """Retries until no other thread has come between. A value that changes nothing is not written."""
    whole = ir.IntType(dtype.bitwidth)
    word = builder.bitcast(address, whole.as_pointer())
    first, entry = builder.load(word), builder.block
    attempt, swap, done = (builder.append_basic_block(name) for name in ("attempt", "swap", "swapped"))
    builder.branch(attempt)
    builder.position_at_end(attempt)
    old = builder.phi(whole)
    new = builder.bitcast(change(builder.bitcast(old, llvm_type(dtype))), whole)
    builder.cbranch(builder.icmp_unsigned("==", new, old), done, swap)
    builder.position_at_end(swap)
    seen = builder.extract_value(builder.cmpxchg(word, old, new, "monotonic", "monotonic"), 0)
    builder.cbranch(builder.icmp_unsigned("==", seen, old), done, attempt)
    old.add_incoming(first, entry)
    old.add_incoming(seen, swap)
    builder.position_at_end(done)


def _saturate(builder: ir.IRBuilder, signature: Any, _: ir.Value, x: ir.Value) -> ir.Value:
    dtype = signature.return_type
    result = llvm_type(dtype)
    low = builder.fcmp_ordered("<", x, x.type(dtype.minval))
    high = builder.fcmp_ordered(">=", x, x.type(dtype.maxval + 1))
    unfit = builder.or_(builder.or_(low, high), builder.fcmp_unordered("uno", x, x))
    whole = (builder.fptosi if dtype.signed else builder.fptoui)(builder.select(unfit, x.type(0), x), result)
    return builder.select(low, result(dtype.minval), builder.select(high, result(dtype.maxval), whole))


def _to_bfloat16(builder: ir.IRBuilder, _: Any, x: ir.Value) -> ir.Value:
    bits = builder.bitcast(x, I32)
    to_even = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
    rounded = builder.trunc(builder.lshr(builder.add(bits, to_even), I32(16)), I16)
    return builder.select(builder.fcmp_unordered("uno", x, x), I16(0x7FC0), rounded)


def _from_bfloat16(builder: ir.IRBuilder, _: Any, bits: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), F32)


def array_typing(dtype: Any, size: Any) -> Any:
    return pointer(dtype.dtype)(dtype, size)


registers = primitive("registers", 2, array_typing, stack_array)
unroll = primitive("unroll", 0, types.void, _loop_hint("full"))
do_not_unroll = primitive("do_not_unroll", 0, types.void, _loop_hint("disable"))
select = primitive(
    "select",
    3,
    lambda _, a, b: types.unliteral(a)(types.boolean, types.unliteral(a), types.unliteral(a)),
    lambda builder, _, condition, a, b: builder.select(condition, a, b),
)
minimum = primitive("minimum", 2, same_type, extreme("<"))
maximum = primitive("maximum", 2, same_type, extreme(">"))
floor_divide = primitive("floor_divide", 2, same_type, lambda *arguments: _floor_divmod(*arguments)[0])
floor_modulo = primitive("floor_modulo", 2, same_type, lambda *arguments: _floor_divmod(*arguments)[1])
divide32 = primitive("divide32", 2, same_type, _narrow("udiv"))
modulo32 = primitive("modulo32", 2, same_type, _narrow("urem"))
confine32 = primitive("confine32", 2, same_type, _confine(I32))
confine64 = primitive("confine64", 2, same_type, _confine(I64))
order_key = primitive("order_key", 1, lambda x: (uint32 if x == float32 else uint64)(x), _order_key)
saturate = primitive("saturate", 2, lambda dtype, x: dtype.dtype(dtype, x), _saturate)
to_bfloat16 = primitive("to_bfloat16", 1, to_half, _to_bfloat16)
from_bfloat16 = primitive("from_bfloat16", 1, from_half, _from_bfloat16)
