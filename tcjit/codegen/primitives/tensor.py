"""The instructions of tensor-core kernels: asynchronous copies, and matrix products by a warp or by four.

A place is an array and an offset into it. Fragments have the layouts that the PTX manual gives for each instruction.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir
from numba import types

from tcjit.codegen.primitives.common import F32, I16, I32, I64, as_intrinsic
from tcjit.codegen.primitives.cuda import BUTTERFLY, SHARED_SPACE, asm, operand_list, shuffle

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class Address:
    """A place in registers or memory that an instruction reads or writes."""

    builder: ir.IRBuilder
    array: ir.Value
    offset: ir.Value

    @property
    def pointer(self) -> ir.Value:
        return self.builder.gep(self.array, [self.offset], inbounds=True)

    def _at(self, position: int) -> ir.Value:
        return self.builder.gep(self.pointer, [I64(position)], inbounds=True)

    def read(self, count: int) -> list[ir.Value]:
        return [self.builder.load(self._at(position)) for position in range(count)]

    def write(self, values: Sequence[ir.Value]) -> None:
        for position, value in enumerate(values):
            self.builder.store(value, self._at(position))

    @property
    def shared_address(self) -> ir.Value:
        cast = self.builder.addrspacecast(self.pointer, self.pointer.type.pointee.as_pointer(SHARED_SPACE))
        return self.builder.ptrtoint(cast, I32)


def instruction(emit: Callable[..., None]) -> Any:
    """A Numba intrinsic. `emit` gets a builder, then an Address, a Python constant or a value, as it is annotated."""
    kinds = [each.annotation for each in inspect.signature(emit).parameters.values()][1:]
    slots = [slot for kind in kinds for slot in ((Address, None) if kind is Address else (kind,))]

    def generate(_: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> None:
        def argument(at: int) -> Any:
            if slots[at] is Address:
                return Address(builder, values[at], values[at + 1])
            return signature.args[at].literal_value if slots[at] in (int, str) else values[at]

        emit(builder, *(argument(at) for at, slot in enumerate(slots) if slot))

    return as_intrinsic(emit.__name__, len(slots), lambda _, *given: (types.void(*given), generate))


@instruction
def copy_async(builder: ir.IRBuilder, target: Address, source: Address, is_inside: ir.Value, nbytes: int) -> None:
    """Starts a copy from global to shared memory, or of zeros if not `is_inside`."""
    text = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global [$0], [$1], {nbytes}"
    operands = [target.shared_address, builder.ptrtoint(source.pointer, I64)]
    asm(builder, text + ", $2;", [*operands, builder.select(is_inside, I32(nbytes), I32(0))])


@instruction
def commit_copies(builder: ir.IRBuilder) -> None:
    asm(builder, "cp.async.commit_group;")


@instruction
def wait_for_copies(builder: ir.IRBuilder, pending: int) -> None:
    """Waits for all of this thread's committed groups but the last `pending`."""
    asm(builder, f"cp.async.wait_group {pending};")


@instruction
def publish_shared(builder: ir.IRBuilder) -> None:
    """Puts this thread's shared accesses before those of `wgmma` and TMA that follow the next barrier."""
    asm(builder, "fence.proxy.async.shared::cta;")


@instruction
def open_arrival(builder: ir.IRBuilder, arrival: Address, count: int) -> None:
    """An arrival is an `mbarrier`. Its phase ends when it has been sealed `count` times and its copies have landed."""
    asm(builder, f"mbarrier.init.shared::cta.b64 [$0], {count};", [arrival.shared_address])


@instruction
def copy_box(
    builder: ir.IRBuilder,
    target: Address,
    arrival: Address,
    x: ir.Value,
    y: ir.Value,
    z: ir.Value,
    u: ir.Value,
    v: ir.Value,
    rank: int,
    nbytes: int,
    tensor_map: int,
) -> None:
    """Starts a TMA copy of the box whose corner is at the first `rank` coordinates."""
    corner = [builder.trunc(each, I32) for each in (x, y, z, u, v)[:rank]]
    text = (
        f"{{ .reg .b64 map; mov.b64 map, tensor_map_{tensor_map}; cvta.param.u64 map, map;"
        f" mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$1], {nbytes};"
        f" cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        f" [$0], [map, {operand_list(2, rank)}], [$1]; }}"
    )
    asm(builder, text, [target.shared_address, arrival.shared_address, *corner])


@instruction
def seal_arrival(builder: ir.IRBuilder, arrival: Address) -> None:
    asm(builder, "mbarrier.arrive.shared::cta.b64 _, [$0];", [arrival.shared_address])


@instruction
def add_copies_to_arrival(builder: ir.IRBuilder, arrival: Address) -> None:
    """Those that this thread has started with `copy_async`."""
    asm(builder, "cp.async.mbarrier.arrive.shared::cta.b64 [$0];", [arrival.shared_address])


@instruction
def vacate(builder: ir.IRBuilder, arrival: Address, by_each_lane: int) -> None:
    """Seals it once for the warp, or for each lane."""
    text = "mbarrier.arrive.shared::cta.b64 _, [$0];"
    if not by_each_lane:
        asm(builder, "bar.warp.sync -1;")
        text = f"{{ .reg .pred is_one; elect.sync _|is_one, -1; @is_one {text} }}"
    asm(builder, text, [arrival.shared_address])


def _named_barrier(builder: ir.IRBuilder, action: str, group: ir.Value) -> None:
    """One warp group arrives at it, and another waits there. Number 0 is the whole block's."""
    asm(builder, f"bar.{action} $0, 256;", [builder.add(builder.trunc(group, I32), I32(1))])


@instruction
def take_baton(builder: ir.IRBuilder, group: ir.Value) -> None:
    _named_barrier(builder, "sync", group)


@instruction
def pass_baton(builder: ir.IRBuilder, group: ir.Value) -> None:
    _named_barrier(builder, "arrive", group)


@instruction
def give_registers(builder: ir.IRBuilder, left: int) -> None:
    asm(builder, f"setmaxnreg.dec.sync.aligned.u32 {left};")


@instruction
def take_registers(builder: ir.IRBuilder, total: int) -> None:
    """Waits until another warp group of the block has given them."""
    asm(builder, f"setmaxnreg.inc.sync.aligned.u32 {total};")


@instruction
def wait_for_arrival(builder: ir.IRBuilder, arrival: Address, parity: ir.Value) -> None:
    text = "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra AGAIN; }"
    asm(builder, text, [arrival.shared_address, builder.trunc(parity, I32)])


@instruction
def load_matrices(builder: ir.IRBuilder, target: Address, row: Address, transposed: int) -> None:
    """`ldmatrix`: four words for each lane, from four matrices of 8 rows of 16 bytes. Each lane names one row."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if transposed else ''}.shared.b16 {operand_list(0, 4)}, [$4];"
    target.write(asm(builder, text, [row.shared_address], outputs=[I32] * 4))


def _words(builder: ir.IRBuilder, place: Address, count: int) -> list[ir.Value]:
    """tf32 is passed as bits."""
    return [builder.bitcast(each, I32) if each.type == F32 else each for each in place.read(count)]


@instruction
def mma(builder: ir.IRBuilder, sums: Address, left: Address, right: Address, shape: str, kinds: str) -> None:
    """Adds the product of a warp's fragments to its 16 x 8 sums. The smallest shape takes four instructions."""

    def product(totals: list[ir.Value], lefts: list[ir.Value], rights: list[ir.Value]) -> list[ir.Value]:
        lists = [(0, len(totals)), (len(totals), len(lefts)), (len(totals + lefts), len(rights)), (0, len(totals))]
        operands = ", ".join(f"{{{operand_list(*each).strip('{}')}}}" for each in lists)
        text = f"mma.sync.aligned.{shape}.row.col.{kinds}.{kinds.partition('.')[0]} {operands};"
        return asm(builder, text, lefts + rights, updated=totals)

    totals, lefts, rights = sums.read(4), _words(builder, left, 4), _words(builder, right, 2)
    if shape != "m8n8k4":
        sums.write(product(totals, lefts, rights))
        return
    halves = [totals[:2], totals[2:]]
    for at, word in enumerate(lefts):
        halves[at % 2] = product(halves[at % 2], [word], [rights[at // 2]])
    sums.write(halves[0] + halves[1])


def _descriptor(builder: ir.IRBuilder, tile: Address, depth: int, span: int, panel: int) -> ir.Value:
    """`span` is the bytes of a swizzled row. A transposed tile has its next lines `panel` bytes on; others give 0."""
    # In units of 16 bytes. With the offset apart, the descriptors of one tile differ by a constant.
    array = builder.lshr(builder.and_(replace(tile, offset=I64(0)).shared_address, I32(0x3FFFF)), I32(4))
    start = builder.add(array, builder.trunc(builder.udiv(tile.offset, I64(depth // 2)), I32))
    low = builder.add(start, I32(max(panel // 16, 1) << 16))
    return builder.or_(builder.zext(low, I64), I64(_SWIZZLE_MODES[span] << 62 | span * 8 // 16 << 32))


def _wgmma(
    builder: ir.IRBuilder,
    sums: Address,
    left: Sequence[ir.Value],
    right: ir.Value,
    adds: ir.Value,
    columns: int,
    depth: int,
    kinds: str,
    transposes: Sequence[int],
) -> None:
    count = columns // 2
    last = count + len(left)
    operands = [operand_list(0, count), operand_list(count, len(left)), f"${last}", "adds"]
    operands += ["1", "1"] if kinds.startswith("f32") else []  # the signs of the operands
    operands += [str(int(bool(each))) for each in transposes] if kinds.endswith("16") else []
    text = (
        f"{{ .reg .pred adds; setp.ne.b32 adds, ${last + 1}, 0;"
        f" wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{kinds} {', '.join(operands)}; }}"
    )
    sums.write(asm(builder, text, [*left, right, builder.zext(adds, I32)], updated=sums.read(count)))


@instruction
def wgmma(
    builder: ir.IRBuilder,
    sums: Address,
    left: Address,
    right: Address,
    adds: ir.Value,
    columns: int,
    depth: int,
    kinds: str,
    left_span: int,
    left_panel: int,
    right_span: int,
    right_panel: int,
) -> None:
    """Starts the product of two shared tiles by four warps. It is added to their 64 rows of sums, or replaces them."""
    first = _descriptor(builder, left, depth, left_span, left_panel)
    second = _descriptor(builder, right, depth, right_span, right_panel)
    _wgmma(builder, sums, [first], second, adds, columns, depth, kinds, (left_panel, right_panel))


@instruction
def wgmma_from_registers(
    builder: ir.IRBuilder,
    sums: Address,
    left: Address,
    right: Address,
    adds: ir.Value,
    columns: int,
    depth: int,
    kinds: str,
    span: int,
    panel: int,
) -> None:
    tile = _descriptor(builder, right, depth, span, panel)
    _wgmma(builder, sums, _words(builder, left, 4), tile, adds, columns, depth, kinds, (panel,))


@instruction
def begin_products(builder: ir.IRBuilder) -> None:
    asm(builder, "wgmma.fence.sync.aligned;")


@instruction
def commit_products(builder: ir.IRBuilder) -> None:
    asm(builder, "wgmma.commit_group.sync.aligned;")


@instruction
def wait_for_products(builder: ir.IRBuilder, pending: int) -> None:
    asm(builder, f"wgmma.wait_group.sync.aligned {pending};")


@instruction
def pin(builder: ir.IRBuilder, registers: Address, count: int) -> None:
    """Keeps the compiler from moving arithmetic on these registers across the neighbouring instructions."""
    registers.write([asm(builder, "", updated=[value])[0] for value in registers.read(count)])


def _rounded_pair(builder: ir.IRBuilder, floats: Sequence[ir.Value], kind: str) -> ir.Value:
    return asm(builder, f"cvt.rn.{kind}x2.f32 $0, $2, $1;", floats, [I32], kind="pure")[0]


@instruction
def pack_pairs(builder: ir.IRBuilder, words: Address, floats: Address, count: int, kind: str) -> None:
    """Rounds `2 * count` floats to 16 bits, two to a word."""
    values = floats.read(2 * count)
    words.write([_rounded_pair(builder, values[at : at + 2], kind) for at in range(0, 2 * count, 2)])


@instruction
def scale_pair(builder: ir.IRBuilder, word: Address, numbers: Address, scales: Address, lift: int, kind: str) -> None:
    """Two small integers times two floats that 16 bits hold, rounded into one word.

    With `lift` added, each integer is where the type's last bit counts 1, and so its bits are those of its fraction.
    """
    fraction_bits, bias = {"f16": (10, 15), "bf16": (7, 127)}[kind]

    def twice(value: float) -> ir.Value:
        return asm(builder, f"cvt.rn.{kind}x2.f32 $0, $1, $1;", [F32(value)], [I32], kind="pure")[0]

    low, high = (builder.add(each, I32(lift - (1 << fraction_bits))) for each in numbers.read(2))
    exponents = I32((bias + fraction_bits << fraction_bits) * 0x10001)
    [lifted] = asm(builder, "mad.lo.u32 $0, $1, 65536, $2;", [high, builder.add(low, exponents)], [I32], kind="pure")
    factors = _rounded_pair(builder, scales.read(2), kind)
    multiply_add = f"fma.rn.{kind}x2 $0, $1, $2, $3;"
    [whole] = asm(builder, multiply_add, [lifted, twice(1), twice(-lift)], [I32], kind="pure")
    word.write(asm(builder, multiply_add, [whole, factors, twice(-0.0)], [I32], kind="pure"))


@instruction
def take_piece(builder: ir.IRBuilder, word: Address, floats: Address, kind: str) -> None:
    """Rounds two floats to 16 bits in one word, and leaves in them what that lost."""
    values = floats.read(2)
    both = _rounded_pair(builder, values, kind)
    if kind == "bf16":
        taken = [builder.bitcast(bits, F32) for bits in (builder.shl(both, I32(16)), builder.and_(both, I32(-1 << 16)))]
    else:
        text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
        taken = asm(builder, text, [both], [F32, F32], kind="pure")
    word.write([both])
    floats.write([builder.fsub(value, piece) for value, piece in zip(values, taken, strict=True)])


@instruction
def transpose_quads(builder: ir.IRBuilder, halves: Address, lane: ir.Value) -> None:
    """Among four neighbouring lanes, pair `i` of lane `j` changes places with pair `j` of lane `i`."""
    wide = [builder.zext(value, I32) for value in halves.read(8)]
    words = [builder.or_(low, builder.shl(high, I32(16))) for low, high in zip(wide[::2], wide[1::2], strict=True)]
    for distance in (1, 2):
        is_upper = builder.icmp_unsigned("!=", builder.and_(lane, I64(distance)), I64(0))
        for low, high in ((at, at + distance) for at in range(4) if not at & distance):
            got = shuffle(builder, BUTTERFLY, builder.select(is_upper, words[low], words[high]), I32(distance))
            words[low], words[high] = (
                builder.select(is_upper, got, words[low]),
                builder.select(is_upper, words[high], got),
            )
    halves.write([builder.trunc(builder.lshr(word, I32(shift)), I16) for word in words for shift in (0, 16)])
