"""Loop IR to Python source for Numba, on either target."""

import keyword
import math
import re
import textwrap
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir import statements, vector_loops
from tcjit.codegen.ir.expr import INDEX, Buffer, Const, Expr, Load, Op, Space, Sum, Var
from tcjit.codegen.ir.stage import label
from tcjit.lang.builtins import ARITY
from tcjit.lang.dtypes import DType
from tcjit.lang.program import BIT_OPERATIONS, COMPARISONS, Reducer
from tcjit.support.graph import walk
from tcjit.support.messages import counted

# Python's operator precedence, loosest first.
_NOT, _COMPARE, _OR, _XOR, _AND, _SHIFT, _SUM, _PRODUCT, _NEGATE, _ATOM = range(10)
_INFIX = {
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "and": ("&", _AND),
    "or": ("|", _OR),
    "bit_and": ("&", _AND),
    "bit_or": ("|", _OR),
    "bit_xor": ("^", _XOR),
    "shift_left": ("<<", _SHIFT),
    "shift_right": (">>", _SHIFT),
    **{name: (symbol, _COMPARE) for name, symbol in COMPARISONS.items()},
}
_PRIMITIVES = """pointer registers shared unroll barrier block_index thread_index load_global load_shared store_wide
    select minimum maximum min32 max32 min_nan max_nan floor_divide floor_modulo divide32 modulo32
    prefetch saturate shuffle_xor fast_exp from_float16 to_float16 from_bfloat16 to_bfloat16 fence inf nan
    confine32 confine64 order_key atomic_add atomic_mul atomic_min atomic_max add_global_wide
    add_global load_global_if prefetch_if load_peer cluster_barrier await_words
    scratch lane_numbers load_lanes gather store_lanes fold_lanes convert
    multiply_add pair pair_first pair_second round_to_bfloat16 fast_exp2 warp_uniform any_in_warp fetch_line
    copy_async commit_copies wait_for_copies publish_shared open_arrival copy_box seal_arrival wait_for_arrival
    load_matrices mma wgmma wgmma_from_registers begin_products commit_products wait_for_products pin pack_pairs
    do_not_unroll add_copies_to_arrival vacate take_baton pass_baton give_registers take_registers
    take_piece transpose_quads bitcast philox_key philox_word from_float8_e4m3fn to_float8_e4m3fn from_float8_e5m2
    to_float8_e5m2 round_to_float8_e4m3fn round_to_float8_e5m2 widen_float8_e4m3fn small_to_float scale_pair""".split()
_RESERVED = {*_PRIMITIVES, *ARITY, *map(str, DType), *keyword.kwlist, "range", "__debug__", "KERNEL", "LAUNCH_BOUNDS"}
_STACK_ARRAYS = {Space.REGISTERS: "registers", Space.SHARED: "scratch"}
_NATIVE_CASTS = {  # with the compute capability from which they are one instruction
    (DType.FLOAT32, DType.BFLOAT16): ("round_to_bfloat16", (8, 0)),
    (DType.FLOAT32, DType.FLOAT8_E4M3): ("round_to_float8_e4m3fn", (8, 9)),
    (DType.FLOAT32, DType.FLOAT8_E5M2): ("round_to_float8_e5m2", (8, 9)),
    (DType.FLOAT8_E4M3, DType.FLOAT32): ("widen_float8_e4m3fn", (8, 9)),
}
_LONGEST_EXPRESSION = 110
_MAX_DIAMONDS = 6  # LLVM's time for the CPU doubles with each shared value in a chain, unless a fence ends it

_Code = tuple[str, int]  # and how tightly it binds


def to_source(kernel: statements.DeviceKernel, device: DeviceModel, fast_math: bool = False) -> str:
    """A module whose KERNEL takes `kernel.parameters`, and on the CPU then a range of blocks."""
    return _PythonPrinter(kernel, device, fast_math).module()


class _PythonPrinter:
    def __init__(self, kernel: statements.DeviceKernel, device: DeviceModel, fast_math: bool) -> None:
        self.kernel, self.device, self.fast_math = kernel, device, fast_math
        self.identifiers: dict[str, str] = {}
        self.instructions = {
            each.name for each in statements.statements_in(kernel.body) if isinstance(each, statements.Instruction)
        }
        self.taken = set(_RESERVED)
        self.imports: set[str] = set()
        self.lines: list[str] = []
        self.indent = ""
        self.values = 0
        self.lane: Var | None = None  # of the loop that is being printed as vector statements

    def module(self) -> str:
        kernel = self.kernel
        parameters = [
            f"{self._name(each.name)}: "
            + (self._call("pointer", self._type(each.dtype))[0] if isinstance(each, Buffer) else self._type(each.dtype))
            for each in kernel.parameters
        ]
        name, block = self._name(f"compute_{kernel.name}@kernel"), self._name(kernel.block.name)
        self.indent = "    "
        if self.device.is_gpu:
            for index, primitive in ((kernel.block, "block_index"), (kernel.thread, "thread_index")):
                self._line(f"{self._name(index.name)} = {self._call(primitive, index.extent)[0]}")
            self._body(kernel.body)
        else:
            first, stop = self._name("first_block@launch"), self._name("stop_block@launch")
            parameters += [f"{each}: {self._type(INDEX)}" for each in (first, stop)]
            self._suite(f"for {block} in range({first}, {stop}):  # of {kernel.block.extent}", kernel.body)
        imports = _imports(self.device.target, self.imports) + _imports("tensor", self.instructions)
        bounds = (kernel.thread.extent, kernel.resident_blocks) if kernel.resident_blocks else kernel.thread.extent
        ending = f"LAUNCH_BOUNDS = {bounds}\n" if self.device.is_gpu else ""
        body = "\n".join([f"def {name}({', '.join(parameters)}):", *self.lines])
        return f"{imports}\n\n{body}\n\n\nKERNEL = {name}\n{ending}"

    def _name(self, unique: str) -> str:
        """An identifier that is made only of safe characters, and hides nothing."""
        if unique not in self.identifiers:
            stem = re.sub(r"[^A-Za-z0-9_]+", "_", label(unique).lstrip("!"))[:60]
            name, count = stem, 1
            while name in self.taken:
                count += 1
                name = f"{stem}_{count}"
            self.taken.add(name)
            self.identifiers[unique] = name
        return self.identifiers[unique]

    def _type(self, dtype: DType) -> str:
        name = f"uint{dtype.bits}" if dtype.is_narrow else dtype.label
        self.imports.add(name)
        return name

    def _call(self, primitive: str, *arguments: object) -> _Code:
        self.imports.add(primitive)
        return f"{primitive}({', '.join(map(str, arguments))})", _ATOM

    def _line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def _suite(self, header: str, body: Sequence[statements.Statement], last: str = "") -> None:
        self._line(header)
        self.indent += "    "
        self._body(body)
        if last or all(isinstance(statement, statements.Comment | statements.Barrier) for statement in body):
            self._line(last or "pass")
        self.indent = self.indent[:-4]

    def _body(self, body: Sequence[statements.Statement]) -> None:
        for statement in body:
            match statement:
                case statements.Comment(text):
                    self._line(f"# {textwrap.shorten(text, 200, placeholder=' ...')}")
                case statements.Declare(buffer, offset_bytes):
                    is_shared = buffer.space is Space.SHARED and self.device.is_gpu
                    arguments = (self._type(buffer.dtype), offset_bytes if is_shared else buffer.size)
                    declared = self._call("shared" if is_shared else _STACK_ARRAYS[buffer.space], *arguments)[0]
                    note = f"  # {counted(buffer.size, 'element')}" if is_shared else ""
                    self._line(f"{self._name(buffer.name)} = {declared}{note}")
                case statements.Assign(var, value):
                    self._line(f"{self._name(var.name)} = {self._texts(value)[0]}")
                case statements.Store() | statements.Move() if self.lane:
                    self._store_lanes(vector_loops.as_store(statement), self.lane)
                case statements.For() if not self.device.is_gpu and vector_loops.is_vector_loop(statement):
                    self.lane = statement.var
                    self._body(statement.body)
                    self.lane = None
                case statements.Store(target, Op(name="add", operands=(old, term)) as value) if (
                    old is target and old.dtype.is_float and al.fused_product(value) is None
                ):
                    self._line(" += ".join(self._texts(target, term, places=1)))
                case statements.Store(target, value):
                    self._line(" = ".join(self._texts(target, value, places=1)))
                case statements.Move():
                    self._move(statement)
                case statements.Prefetch(source):
                    self._line(self._call("fetch_line", self._name(source.buffer.name), *self._texts(source.offset))[0])
                case statements.Atomic():
                    self._atomic(statement)
                case statements.Instruction():
                    self._instruction(statement)
                case statements.For(var, start, stop, _, unrolled, inner):
                    limits = ", ".join(self._texts(*([] if start is al.ZERO else [start]), stop))
                    hint = "unroll" if unrolled else "do_not_unroll" if self._waits_partly(inner) else ""
                    self._suite(f"for {self._name(var.name)} in range({limits}):", inner, hint and self._call(hint)[0])
                case statements.If(condition, first, second):
                    self._suite(f"if {self._texts(condition)[0]}:", first)
                    if second:
                        self._suite("else:", second)
                case statements.Barrier(blocks) if self.device.is_gpu:
                    self._line((self._call("cluster_barrier", blocks) if blocks > 1 else self._call("barrier"))[0])

    def _waits_partly(self, body: Sequence[statements.Statement]) -> bool:
        """Were that loop unrolled, ptxas 13 could take its last `wgmma` for finished, and read the sums too soon."""
        if "wait_for_products" not in self.instructions:
            return False
        waits = (each for each in statements.statements_in(body) if isinstance(each, statements.Instruction))
        return any(each.name == "wait_for_products" and each.modifiers != (0,) for each in waits)

    def _store_lanes(self, store: statements.Store, lane: Var) -> None:
        target, term = store.target, vector_loops.folded_term(store, lane)
        value = vector_loops.with_vector_loads(term or store.value, lane)
        if lane in al.variables([value]):
            self._line(f"{self._name(lane.name)} = {self._call('lane_numbers', lane.extent)[0]}")
        if term and isinstance(store.value, Op):
            folded = al.variable(f"folded@{len(self.lines)}", term.dtype)
            call = self._call("fold_lanes", *self._texts(value), repr(store.value.name))[0]
            self._line(f"{self._name(folded.name)} = {call}")
            self._line(" = ".join(self._texts(target, al.op(store.value.name, target, folded), places=1)))
        else:
            texts = self._texts(vector_loops.first_lane(target, lane), value)
            stride = vector_loops.stride_along(target, lane)
            self._line(self._call("store_lanes", self._name(target.buffer.name), *texts, stride, lane.extent)[0])

    def _convert(self, dtype: DType, text: str) -> _Code:
        """Numba's types convert only numbers."""
        return self._call("convert", self._type(dtype), text) if self.lane else self._call(self._type(dtype), text)

    def _move(self, move: statements.Move) -> None:
        target, source = move.target, move.source
        if move.peer:
            place, origin, peer = self._texts(target, source.offset, move.peer, places=1)
            self._line(f"{place} = {self._call('load_peer', self._name(source.buffer.name), origin, peer)[0]}")
            return
        # Global loads always go through the primitive, which tells the compiler that the memory does not change.
        if move.lanes == 1 and not (source.buffer.space is Space.GLOBAL and self.device.is_gpu):
            self._line(" = ".join(self._texts(target, source, places=1)))
            return
        primitive = {Space.GLOBAL: "load_global", Space.SHARED: "load_shared"}.get(source.buffer.space, "store_wide")
        may_change = primitive == "load_global" and source.buffer in self.kernel.written
        primitive = "prefetch" if move.is_early or may_change else primitive
        primitive = "await_words" if move.awaits else primitive
        primitive, conditions = (primitive, []) if move.condition is al.TRUE else (f"{primitive}_if", [move.condition])
        to, origin, *tests = self._texts(target.offset, source.offset, *conditions)
        names = self._name(target.buffer.name), self._name(source.buffer.name)
        self._line(self._call(primitive, names[0], to, names[1], origin, move.lanes, *tests)[0])

    def _atomic(self, atomic: statements.Atomic) -> None:
        target, value = atomic.target, atomic.value
        memory = self._name(target.buffer.name)
        if atomic.reducer is Reducer.ANY:
            self._body(
                [
                    statements.Move(target, value, atomic.lanes)
                    if atomic.lanes > 1 and isinstance(value, Load)
                    else statements.Store(target, value)
                ]
            )
        elif atomic.lanes > 1 and isinstance(value, Load):
            to, origin = self._texts(target.offset, value.offset)
            self._line(
                self._call("add_global_wide", memory, to, self._name(value.buffer.name), origin, atomic.lanes)[0]
            )
        else:
            is_global_sum = self.device.is_gpu and target.buffer.space is Space.GLOBAL and atomic.reducer is Reducer.SUM
            primitive = "add_global" if is_global_sum else f"atomic_{atomic.reducer.value}"
            self._line(self._call(primitive, memory, *self._texts(target.offset, value))[0])

    def _instruction(self, instruction: statements.Instruction) -> None:
        """A place is two arguments, and a tensor map is its number."""
        places, tensor_map = instruction.places, instruction.tensor_map
        texts = self._texts(*(place.offset for place in places), *instruction.values)
        arguments = [f"{self._name(place.buffer.name)}, {at}" for place, at in zip(places, texts, strict=False)]
        arguments += [*texts[len(places) :], *map(repr, instruction.modifiers)]
        if tensor_map:
            arguments.append(str(self.kernel.tensor_maps.index(tensor_map)))
        note = f"  # from {self._name(tensor_map.buffer.name)}" if tensor_map else ""
        self._line(f"{instruction.name}({', '.join(arguments)}){note}")

    def _texts(self, *roots: Expr, places: int = 0) -> list[str]:
        """Parts that are long, or used twice, are first given lines of their own. The first `places` are targets."""
        nodes = {node: _printed_operands(node) for node in walk(roots, _printed_operands)}
        uses = Counter(operand for operands in nodes.values() for operand in operands)
        texts: dict[Expr, _Code] = {}
        diamonds: dict[Expr, int] = {}
        for node, operands in nodes.items():
            text = self._text(node, [texts[operand] for operand in operands])
            repeated = uses[node] > 1 and isinstance(node, Op) and len(text[0]) > 24
            diamonds[node] = max((diamonds[operand] for operand in operands), default=0) + (uses[node] > 1)
            is_wide_float = node.dtype.is_float and not node.dtype.is_narrow
            if diamonds[node] > _MAX_DIAMONDS and is_wide_float and not self.device.is_gpu:
                text, diamonds[node] = self._call("fence", text[0]), 0
            if node not in roots[:places] and uses[node] and (repeated or len(text[0]) > _LONGEST_EXPRESSION):
                self.values += 1
                name = self._name(f"t{self.values}@value")
                self._line(f"{name} = {text[0]}")
                text = name, _ATOM
            texts[node] = text
        return [texts[root][0] for root in roots]

    def _text(self, node: Expr, operands: Sequence[_Code]) -> _Code:
        match node:
            case Const():
                return self._constant(node)
            case Var():
                return (str(node.lo) if node.is_fixed else self._name(node.name)), _ATOM
            case Load():
                return f"{self._name(node.buffer.name)}[{operands[0][0]}]", _ATOM
            case vector_loops.VectorLoad(stride=None):
                return self._call("gather", self._name(node.buffer.name), operands[0][0])
            case vector_loops.VectorLoad() if self.lane:
                return self._call(
                    "load_lanes", self._name(node.buffer.name), operands[0][0], node.stride, self.lane.extent
                )
            case Sum():
                return _sum(node, operands)
            case Op(name="cast", operands=(number,)) if self.device.is_gpu and _converts_by_adding(node):
                return self._call("small_to_float", operands[0][0], number.lo)
            case Op(name="cast"):
                return self._cast(node.operands[0].dtype, node.dtype, operands[0][0])
            case Op(name="bitcast"):
                return self._call("bitcast", self._type(node.dtype), operands[0][0])
            case Op(name="rounded" | "expected"):
                return operands[0]
            case Op(name=name) if (at := al.fused_product(node)) is not None:
                negated = {0: 2, 1: 0}[at] if name == "sub" else None
                signed = (f"-{_wrap(each, _ATOM)}" if n == negated else each[0] for n, each in enumerate(operands))
                return self._call("multiply_add", *signed)
        assert isinstance(node, Op), node
        dtype, arguments = node.operands[-1].dtype, [text for text, _ in operands]
        if node.name == "confine":
            return self._call(f"confine{al.unsigned_type(node.operands[0]).bits}", *arguments)
        if node.name == "not":
            operand = _wrap(operands[0], _ATOM)
            return (f"~{operand}", _NEGATE) if self.lane else (f"not {operand}", _NOT)
        if self.device.is_gpu and all(map(_fits_32_bits, node.operands)):  # GPUs compare 64 bits in two steps
            if node.name in ("min", "max"):
                return self._call(f"{node.name}32", *arguments)
            if node.name in COMPARISONS:
                operands = [self._call(self._type(DType.INT32), text) for text in arguments]
        if node.name in ("min", "max"):
            native = dtype is DType.FLOAT32 and self.device.compute_capability >= (8, 0)
            return self._call(f"{node.name}_nan" if native else f"{node.name}imum", *arguments)
        if node.name in ("add", "sub", "mul", "div", "mod", "neg") and not dtype.is_float:
            return self._integer(node, operands)
        if node.name in BIT_OPERATIONS:  # Numba widens both operands to 64 bits, which keeps their values
            code = _infix((_wrap(operands[0], _ATOM), _ATOM), *_INFIX[node.name], (_wrap(operands[1], _ATOM), _ATOM))
            return code if dtype is INDEX else self._convert(dtype, code[0])
        if node.name == "neg":
            return f"-{_wrap(operands[0], _ATOM)}", _NEGATE
        if node.name in _INFIX:
            return _infix(operands[0], *_INFIX[node.name], operands[1])
        fast = self.fast_math and self.device.is_gpu and node.name == "exp" and dtype is DType.FLOAT32
        return self._call("fast_exp" if fast else node.name, *arguments)

    def _constant(self, node: Const) -> _Code:
        if node.dtype is DType.BOOL:
            return str(bool(node.value)), _ATOM
        if not node.dtype.is_float:
            value = node.dtype.wrap(node.lo)
            if node.dtype is INDEX and value > INDEX.limits[0]:
                return str(value), _ATOM if value >= 0 else _NEGATE
            return self._call(self._type(node.dtype), value % 2**64 if node.dtype is INDEX else value)
        digits = str(np.float32(node.value)) if node.dtype is DType.FLOAT32 else repr(node.value)
        if not math.isfinite(node.value):
            self.imports.add(digits.lstrip("-"))
        return self._call(self._type(node.dtype), digits)

    def _cast(self, source: DType, dtype: DType, text: str) -> _Code:
        if (native := _NATIVE_CASTS.get((source, dtype))) and self.device.compute_capability >= native[1]:
            return self._call(native[0], text)
        if source.is_narrow or dtype.is_narrow:
            return self._call(f"from_{source}" if source.is_narrow else f"to_{dtype}", text)
        if source.is_float and not dtype.is_float:
            return self._call("saturate", self._type(dtype), text)
        return self._convert(dtype, text)

    def _integer(self, node: Op, operands: Sequence[_Code]) -> _Code:
        """Numba computes in 64 bits and assumes that signed numbers never overflow; the language wraps."""
        if node.name in ("div", "mod"):
            dividend, divisor = node.operands
            arguments = [text for text, _ in operands]
            if node.dtype is INDEX and divisor.lo > 0 and divisor.hi < 2**32:
                if isinstance(divisor, Const) and divisor.lo & (divisor.lo - 1) == 0:
                    shifted = (">>", _SHIFT, (str(divisor.lo.bit_length() - 1), _ATOM))
                    masked = ("&", _AND, (str(divisor.lo - 1), _ATOM))
                    return _infix((_wrap(operands[0], _ATOM), _ATOM), *(shifted if node.name == "div" else masked))
                if dividend.lo >= 0 and dividend.hi < 2**32:
                    return self._call("divide32" if node.name == "div" else "modulo32", *arguments)
                lift = -(dividend.lo // divisor.lo) * divisor.lo  # a periodic boundary's dividend is barely negative
                if node.name == "mod" and isinstance(divisor, Const) and 0 < lift < 2**31 and dividend.hi < 2**31:
                    return self._call("modulo32", f"{_wrap(operands[0], _ATOM)} + {lift}", arguments[1])
            return self._call("floor_divide" if node.name == "div" else "floor_modulo", *arguments)
        name = "sub" if node.name == "neg" else node.name
        pair = [self._constant(al.const(0, node.dtype)), *operands][-2:]
        if node.dtype is INDEX:
            if (node.lo, node.hi) != INDEX.limits:
                return _infix(pair[0], *_INFIX[name], pair[1])
            pair = [self._convert(DType.UINT64, text) for text, _ in pair]
        return self._convert(node.dtype, _infix(pair[0], *_INFIX[name], pair[1])[0])


def _printed_operands(node: Expr) -> Sequence[Expr]:
    """A multiply-add has its two factors, and then the other term."""
    at = al.fused_product(node)
    return node.operands if at is None else (*node.operands[at].operands, node.operands[1 - at])


def _imports(module: str, names: set[str]) -> str:
    listed = textwrap.fill(", ".join(sorted(names)), 116, initial_indent="    ", subsequent_indent="    ")
    return f"from tcjit.codegen.primitives.{module} import (\n{listed},\n)\n" if names else ""


def _converts_by_adding(cast: Op) -> bool:
    """Whether a float32 is made of data that fits 16 bits."""
    [number] = cast.operands
    is_data = not number.dtype.is_float and any(isinstance(each, Load) for each in al.nodes_of(number))
    return (
        cast.dtype is DType.FLOAT32 and is_data and number.hi - number.lo > 1 and max(-number.lo, number.hi) < 1 << 16
    )


def _fits_32_bits(index: Expr) -> bool:
    return index.dtype is INDEX and index.lo >= -(2**31) and index.hi < 2**31


def _wrap(text: _Code, tightness: int) -> str:
    return text[0] if text[1] >= tightness else f"({text[0]})"


def _infix(left: _Code, symbol: str, tightness: int, right: _Code) -> _Code:
    return f"{_wrap(left, tightness + (tightness == _COMPARE))} {symbol} {_wrap(right, tightness + 1)}", tightness


def _sum(node: Sum, operands: Sequence[_Code]) -> _Code:
    terms = sorted(zip(operands, node.factors, strict=True), key=lambda term: (term[1] < 0, -abs(term[1])))
    parts = [(by < 0, _wrap(text, _PRODUCT) + ("" if abs(by) == 1 else f" * {abs(by)}")) for text, by in terms]
    parts += [(node.constant < 0, str(abs(node.constant)))] if node.constant else []
    text = "".join(f" {'-' if negative else '+'} {part}" for negative, part in parts)
    return text[3:] if text.startswith(" +") else "-" + text[3:], _SUM
