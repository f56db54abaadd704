"""The primitives of GPU kernels."""

from collections.abc import Sequence
from typing import Any, Literal

from llvmlite import ir
from numba import types

from tcjit.codegen.primitives import common
from tcjit.codegen.primitives.bits import BITS, I8, from_byte, to_byte
from tcjit.codegen.primitives.common import F32, I16, I32, I64, Emit, atomic_typing, call_external, primitive, same_type

GLOBAL_SPACE, SHARED_SPACE = 1, 3
_CONSTRAINTS = {I16: "h", I32: "r", I64: "l", F32: "f", common.F64: "d"}
_FROM_LANE, BUTTERFLY = 0, 3  # kinds of shuffle


def asm(
    builder: ir.IRBuilder,
    text: str,
    inputs: Sequence[ir.Value] = (),
    outputs: Sequence[ir.Type] = (),
    updated: Sequence[ir.Value] = (),
    kind: Literal["pure", "volatile", "ordered"] = "ordered",
) -> list[ir.Value]:
    """Inline PTX, whose operands are numbered from `outputs` or `updated` on, and then through `inputs`.

    A pure one may be merged or dropped. An ordered one also keeps its place among memory accesses and branches.
    """
    results = [*outputs, *(value.type for value in updated)]
    constraints = [*(f"={_CONSTRAINTS[each]}" for each in results), *(_CONSTRAINTS[value.type] for value in inputs)]
    constraints += [*map(str, range(len(updated))), *(["~{memory}"] if kind == "ordered" else [])]
    result = ir.LiteralStructType(results) if len(results) > 1 else results[0] if results else ir.VoidType()
    signature = ir.FunctionType(result, [value.type for value in (*inputs, *updated)])
    code = ir.InlineAsm(signature, text, ",".join(constraints), side_effect=kind != "pure")
    call = builder.call(
        code, [*inputs, *updated], attrs={"pure": ["readnone"], "ordered": ["convergent"]}.get(kind, [])
    )
    return [builder.extract_value(call, at) for at in range(len(results))] if len(results) > 1 else [call]


def _special_register(name: str) -> Emit:
    """The argument is how many values it takes. Knowing that, the compiler drops most tests for tails."""

    def emit(builder: ir.IRBuilder, signature: Any, _: ir.Value) -> ir.Value:
        count = signature.args[0].literal_value
        index = call_external(builder, f"llvm.nvvm.read.ptx.sreg.{name}.x", I32, [])
        index.set_metadata("range", builder.module.add_metadata([I32(0), I32(count)]))
        return builder.zext(index, I64)

    return emit


def _extreme32(symbol: str) -> Emit:
    def emit(builder: ir.IRBuilder, _: Any, *values: ir.Value) -> ir.Value:
        a, b = (builder.trunc(value, I32) for value in values)
        return builder.sext(builder.select(builder.icmp_signed(symbol, a, b), a, b), I64)

    return emit


def _shared(builder: ir.IRBuilder, signature: Any, _: ir.Value, offset_bytes: ir.Value) -> ir.Value:
    memory = builder.module.globals.get("shared_memory")
    if memory is None:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(ir.IntType(8), 0), "shared_memory", SHARED_SPACE)
        memory.linkage, memory.align = "external", 1024  # the period of swizzled tiles
    start = builder.gep(builder.addrspacecast(memory, ir.IntType(8).as_pointer()), [offset_bytes])
    return builder.bitcast(start, common.llvm_type(signature.return_type.dtype).as_pointer())


def _move_typing(target: Any, _to: Any, source: Any, _from: Any, lanes: Any, *condition: Any) -> Any:
    return types.void(target, types.int64, source, types.int64, lanes, *[types.boolean] * len(condition))


class _VectorAccess:
    """One access to memory. Narrow lanes travel packed in words, or the compiler would split it."""

    def __init__(self, builder: ir.IRBuilder, signature: Any, memory: ir.Value, offset: ir.Value) -> None:
        dtype, self.lanes = signature.args[0].dtype, signature.args[4].literal_value
        self.element, self.bits = common.llvm_type(dtype), dtype.bitwidth
        self.nbytes = self.bits // 8 * self.lanes
        self.per_word = min(max(32 // self.bits, 1), self.lanes)
        self.word = ir.IntType(self.bits * self.per_word) if self.per_word > 1 else self.element
        self.words = self.lanes // self.per_word
        self.type = ir.VectorType(self.word, self.words) if self.words > 1 else self.word
        self.address = builder.bitcast(builder.gep(memory, [offset], inbounds=True), self.type.as_pointer())

    def packed(self, builder: ir.IRBuilder, registers: ir.Value, first: ir.Value) -> list[ir.Value]:
        words = []
        for number in range(self.words):
            lanes = range(number * self.per_word, (number + 1) * self.per_word)
            word, *rest = (builder.load(_lane(builder, registers, first, lane)) for lane in lanes)
            for part, value in enumerate(rest, start=1):
                shifted = builder.shl(builder.zext(value, self.word), self.word(part * self.bits))
                word = builder.or_(builder.zext(word, self.word), shifted)
            words.append(word)
        return words

    def unpack(self, builder: ir.IRBuilder, words: Sequence[ir.Value], registers: ir.Value, first: ir.Value) -> None:
        for lane in range(self.lanes):
            number, part = divmod(lane, self.per_word)
            value = words[number]
            if self.per_word > 1:
                value = builder.trunc(builder.lshr(value, self.word(part * self.bits)), self.element)
            builder.store(value, _lane(builder, registers, first, lane))


def _lane(builder: ir.IRBuilder, array: ir.Value, first: ir.Value, lane: int) -> ir.Value:
    return builder.gep(array, [builder.add(first, I64(lane))], inbounds=True)


def _global_address(builder: ir.IRBuilder, memory: ir.Value, offset: ir.Value) -> ir.Value:
    """It may lie outside the array, if it is not used."""
    start = builder.addrspacecast(memory, memory.type.pointee.as_pointer(GLOBAL_SPACE))
    return builder.ptrtoint(builder.gep(start, [offset]), I64)


def _load(unchanging: bool) -> Emit:
    def emit(builder: ir.IRBuilder, signature: Any, target: Any, to: Any, source: Any, origin: Any, _: Any) -> None:
        access = _VectorAccess(builder, signature, source, origin)
        loaded = builder.load(access.address, align=access.nbytes)
        if unchanging:
            loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
        words = (
            [builder.extract_element(loaded, I32(at)) for at in range(access.words)] if access.words > 1 else [loaded]
        )
        access.unpack(builder, words, target, to)

    return emit


def _load_if(unchanging: bool) -> Emit:
    """One predicated instruction. Unlike a branch, it lets the compiler merge equal loads and issue them early."""

    def emit(builder: ir.IRBuilder, signature: Any, target: Any, to: Any, source: Any, origin: Any, *rest: Any) -> None:
        access = _VectorAccess(builder, signature, source, origin)
        count, bits = access.words, access.bits * access.per_word
        whole, register = ir.IntType(bits), ir.IntType(max(bits, 16))
        earlier = [builder.zext(builder.bitcast(word, whole), register) for word in access.packed(builder, target, to)]
        inputs = [_global_address(builder, source, origin), builder.zext(rest[-1], I32)]
        load = f"ld.global{'.nc' if unchanging else ''}{f'.v{count}' if count > 1 else ''}.b{bits}"
        text = f"{{ .reg .pred p; setp.ne.u32 p, ${count + 1}, 0; @p {load} {operand_list(0, count)}, [${count}]; }}"
        words = asm(builder, text, inputs, updated=earlier, kind="pure" if unchanging else "volatile")
        access.unpack(builder, [builder.bitcast(builder.trunc(each, whole), access.word) for each in words], target, to)

    return emit


def _await_words(builder: ir.IRBuilder, signature: Any, target: Any, to: Any, source: Any, origin: Any, _: Any) -> None:
    """Each word carries its own flag, so nothing has to be ordered. Many blocks ask for one line, so they pause."""
    text = (
        "{ .reg .pred unset; .reg .b64 both; AGAIN: ld.volatile.global.v2.b64 {$0, $1}, [$2];"
        " min.u64 both, $0, $1; setp.lt.u64 unset, both, 4294967296; @unset nanosleep.u32 200; @unset bra AGAIN; }"
    )
    words = asm(builder, text, [_global_address(builder, source, origin)], outputs=[I64, I64])
    _VectorAccess(builder, signature, source, origin).unpack(builder, words, target, to)


def _fetch_line(builder: ir.IRBuilder, _: Any, memory: ir.Value, offset: ir.Value) -> None:
    asm(builder, "prefetch.global.L2 [$0];", [_global_address(builder, memory, offset)], kind="volatile")


def operand_list(first: int, count: int) -> str:
    listed = ", ".join(f"${number}" for number in range(first, first + count))
    return f"{{{listed}}}" if count > 1 else listed


def _store(builder: ir.IRBuilder, signature: Any, target: Any, to: Any, source: Any, origin: Any, _: Any) -> None:
    access = _VectorAccess(builder, signature, target, to)
    packed = access.type(ir.Undefined)
    for number, word in enumerate(access.packed(builder, source, origin)):
        packed = builder.insert_element(packed, word, I32(number)) if access.words > 1 else word
    builder.store(packed, access.address, align=access.nbytes)


def shuffle(builder: ir.IRBuilder, mode: int, word: ir.Value, lane: ir.Value) -> ir.Value:
    """All lanes of the warp take part."""
    operands = [I32(-1), I32(mode), word, lane, I32(31)]
    pair = call_external(builder, "llvm.nvvm.shfl.sync.i32", ir.LiteralStructType([I32, ir.IntType(1)]), operands)
    return builder.extract_value(pair, 0)


def _warp_uniform(builder: ir.IRBuilder, _: Any, index: ir.Value) -> ir.Value:
    """Tells the assembler that all lanes hold the same small index, which can then live in a uniform register."""
    return builder.zext(shuffle(builder, _FROM_LANE, builder.trunc(index, I32), I32(0)), I64)


def _any_in_warp(builder: ir.IRBuilder, _: Any, holds: ir.Value) -> ir.Value:
    text = "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.u32 $0, 1, 0, p; }"
    return builder.icmp_unsigned("!=", asm(builder, text, [builder.zext(holds, I32)], [I32])[0], I32(0))


def _add_float(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    name = value.type.intrinsic_name
    call_external(builder, f"llvm.nvvm.atomic.load.add.{name}.p0{name}", value.type, [address, value])


def _reduce_global(builder: ir.IRBuilder, memory: ir.Value, offset: ir.Value, values: Sequence[ir.Value]) -> None:
    """`red` sends no old value back, and so is faster than `atom`. Several floats need compute capability 9.0."""
    kind, count = values[0].type.intrinsic_name.replace("i", "u"), len(values)
    text = f"red.global.add{f'.v{count}' if count > 1 else ''}.{kind} [$0], {operand_list(1, count)};"
    asm(builder, text, [_global_address(builder, memory, offset), *values], kind="volatile")


def _add_wide(builder: ir.IRBuilder, signature: Any, target: Any, to: Any, source: Any, origin: Any, _: Any) -> None:
    _reduce_global(builder, target, to, _VectorAccess(builder, signature, target, to).packed(builder, source, origin))


def _shuffle_xor(builder: ir.IRBuilder, signature: Any, value: ir.Value, distance: ir.Value) -> ir.Value:
    def exchange(word: ir.Value) -> ir.Value:
        return shuffle(builder, BUTTERFLY, word, builder.trunc(distance, I32))

    whole = ir.IntType(signature.return_type.bitwidth)
    bits = builder.bitcast(value, whole)
    if whole.width <= 32:
        return builder.bitcast(builder.trunc(exchange(builder.zext(bits, I32)), whole), value.type)
    low, high = (builder.zext(exchange(builder.trunc(half, I32)), I64) for half in (bits, builder.lshr(bits, I64(32))))
    return builder.bitcast(builder.or_(builder.shl(high, I64(32)), low), value.type)


def _pair(builder: ir.IRBuilder, _: Any, *values: ir.Value) -> ir.Value:
    low, high = (builder.zext(builder.bitcast(value, I32), I64) for value in values)
    return builder.or_(low, builder.shl(high, I64(32)))


def _half_of_pair(at: int) -> Emit:
    return lambda builder, _, both: builder.bitcast(builder.trunc(builder.lshr(both, I64(32 * at)), I32), F32)


def _libdevice(name: str) -> Emit:
    return lambda builder, _, *values: call_external(
        builder, f"__nv_{name}{'f' if values[0].type == F32 else ''}", values[0].type, values
    )


def _instruction(result: ir.Type, text: str) -> Emit:
    return lambda builder, _, *values: asm(builder, text, values, [result], kind="pure")[0]


def _round_to_float8(name: str) -> Emit:
    convert = _instruction(I16, f"cvt.rn.satfinite.{name}x2.f32 $0, $1, $1;")
    return lambda builder, _, x: builder.trunc(convert(builder, _, x), I8)


def _widen_e4m3(builder: ir.IRBuilder, _: Any, bits: ir.Value) -> ir.Value:
    halves = _instruction(I32, "cvt.rn.f16x2.e4m3x2 $0, $1;")(builder, _, builder.zext(bits, I16))
    return _instruction(F32, "cvt.f32.f16 $0, $1;")(builder, _, builder.trunc(halves, I16))


def _small_to_float(builder: ir.IRBuilder, _: Any, number: ir.Value, least: ir.Value) -> ir.Value:
    """From 2^23 on, a float32's last bit counts 1. Two additions are faster than a conversion, and may fold."""
    lift = builder.sub(I32(1 << 23), builder.trunc(least, I32))
    bits = builder.add(builder.add(builder.trunc(number, I32), lift), I32(149 << 23))
    return builder.fsub(builder.bitcast(bits, F32), builder.sitofp(lift, F32))


def _barrier(builder: ir.IRBuilder, _: Any) -> None:
    call_external(builder, "llvm.nvvm.barrier0", ir.VoidType(), [])


def _cluster_barrier(builder: ir.IRBuilder, signature: Any, _: ir.Value) -> None:
    """`ptx.py` declares the cluster's size from the comment."""
    asm(builder, f"barrier.cluster.arrive; barrier.cluster.wait; // cluster of {signature.args[0].literal_value}")


def _load_peer(builder: ir.IRBuilder, signature: Any, memory: ir.Value, offset: ir.Value, peer: ir.Value) -> ir.Value:
    bits, element = signature.return_type.bitwidth, common.llvm_type(signature.return_type)
    place = builder.addrspacecast(builder.gep(memory, [offset]), element.as_pointer(SHARED_SPACE))
    text = f"{{ .reg .u32 at; mapa.shared::cluster.u32 at, $1, $2; ld.shared::cluster.b{bits} $0, [at]; }}"
    inputs = [builder.ptrtoint(place, I32), builder.trunc(peer, I32)]
    [word] = asm(builder, text, inputs, [ir.IntType(max(bits, 16))])
    return builder.bitcast(builder.trunc(word, ir.IntType(bits)), element)


block_index = primitive("block_index", 1, types.int64, _special_register("ctaid"))
thread_index = primitive("thread_index", 1, types.int64, _special_register("tid"))
barrier = primitive("barrier", 0, types.void, _barrier)
# From compute capability 9.0.
cluster_barrier = primitive("cluster_barrier", 1, types.void, _cluster_barrier)
load_peer = primitive("load_peer", 3, lambda memory, *_: memory.dtype(memory, types.int64, types.int64), _load_peer)
shared = primitive("shared", 2, lambda dtype, _: types.CPointer(dtype.dtype)(dtype, types.int64), _shared)
load_global = primitive("load_global", 5, _move_typing, _load(unchanging=True))
prefetch = primitive("prefetch", 5, _move_typing, _load(unchanging=False))  # may not cross a barrier
load_global_if = primitive("load_global_if", 6, _move_typing, _load_if(unchanging=True))
prefetch_if = primitive("prefetch_if", 6, _move_typing, _load_if(unchanging=False))
await_words = primitive("await_words", 5, _move_typing, _await_words)
fetch_line = primitive("fetch_line", 2, lambda memory, _: types.void(memory, types.int64), _fetch_line)
load_shared = primitive("load_shared", 5, _move_typing, _load(unchanging=False))
store_wide = primitive("store_wide", 5, _move_typing, _store)
atomic_add, atomic_mul, atomic_min, atomic_max = (
    common.atomic(name, _add_float) for name in ("add", "mul", "min", "max")
)
add_global = primitive(
    "add_global", 3, atomic_typing, lambda builder, _, memory, offset, x: _reduce_global(builder, memory, offset, [x])
)
add_global_wide = primitive("add_global_wide", 5, _move_typing, _add_wide)
shuffle_xor = primitive("shuffle_xor", 2, lambda value, _: value(value, types.int64), _shuffle_xor)
min32 = primitive("min32", 2, same_type, _extreme32("<"))
max32 = primitive("max32", 2, same_type, _extreme32(">"))
min_nan = primitive("min_nan", 2, same_type, _instruction(F32, "min.NaN.f32 $0, $1, $2;"))
max_nan = primitive("max_nan", 2, same_type, _instruction(F32, "max.NaN.f32 $0, $1, $2;"))
to_float16 = primitive("to_float16", 1, common.to_half, _instruction(I16, "cvt.rn.f16.f32 $0, $1;"))
from_float16 = primitive("from_float16", 1, common.from_half, _instruction(F32, "cvt.f32.f16 $0, $1;"))
small_to_float = primitive("small_to_float", 2, lambda *_: types.float32(types.int64, types.int64), _small_to_float)
# From compute capability 8.0.
round_to_bfloat16 = primitive("round_to_bfloat16", 1, common.to_half, _instruction(I16, "cvt.rn.bf16.f32 $0, $1;"))
# From compute capability 8.9.
round_to_float8_e4m3fn = primitive("round_to_float8_e4m3fn", 1, to_byte, _round_to_float8("e4m3"))
round_to_float8_e5m2 = primitive("round_to_float8_e5m2", 1, to_byte, _round_to_float8("e5m2"))
widen_float8_e4m3fn = primitive("widen_float8_e4m3fn", 1, from_byte, _widen_e4m3)

fast_exp2 = primitive("fast_exp2", 1, same_type, _instruction(F32, "ex2.approx.ftz.f32 $0, $1;"))
warp_uniform = primitive("warp_uniform", 1, same_type, _warp_uniform)
any_in_warp = primitive("any_in_warp", 1, same_type, _any_in_warp)
multiply_add = primitive("multiply_add", 3, same_type, _libdevice("fma"))
pair = primitive("pair", 2, lambda a, b: types.uint64(a, b), _pair)
pair_first, pair_second = (
    primitive(f"pair_{name}", 1, types.float32, _half_of_pair(at)) for at, name in enumerate(("first", "second"))
)
fast_exp = primitive("fast_exp", 1, same_type, _libdevice("fast_exp"))


def __getattr__(name: str) -> Any:
    return BITS.get(name) or common.lookup(name, globals(), _libdevice)
