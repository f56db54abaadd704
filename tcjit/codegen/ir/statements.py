"""The statements of the loop IR, and the builder that schedule families write them with."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import WIDEST_ACCESS_BYTES, Buffer, Const, Expr, Load, Space, Var
from tcjit.codegen.ir.footprint import Footprint
from tcjit.codegen.ir.stage import label
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.forking import cached_property
from tcjit.support.graph import walk
from tcjit.support.integers import round_up


@dataclass(frozen=True)
class Comment:
    text: str


@dataclass(frozen=True)
class Declare:
    """A register array, or a part of the block's shared memory."""

    buffer: Buffer
    offset_bytes: int = 0


@dataclass(frozen=True)
class Assign:
    var: Var
    value: Expr


@dataclass(frozen=True)
class Store:
    target: Load
    value: Expr


@dataclass(frozen=True)
class Move:
    """Copies `lanes` neighbouring elements between registers and aligned memory, in one access."""

    target: Load
    source: Load
    lanes: int
    is_early: bool = False  # a load that must be issued here, ahead of a barrier and of its use
    condition: Expr = al.TRUE  # without which a load from global memory leaves the registers as they are
    peer: Expr | None = None  # the block of the cluster whose shared memory is the source
    awaits: bool = False  # two words of 64 bits, read again until an earlier block has set the upper half of both


@dataclass(frozen=True)
class Prefetch:
    """Has the L2 cache fetch an element's line."""

    source: Load


@dataclass(frozen=True)
class Atomic:
    """Combines `value` into `target`. With `lanes`, it takes that many neighbouring registers in one access.

    With the reducer ANY it is a plain store, which another thread may make to the same element.
    """

    target: Load
    value: Expr
    reducer: Reducer
    lanes: int = 1


@dataclass(frozen=True)
class For:
    var: Var
    start: Expr
    stop: Expr
    trips: int  # the most that any block makes
    unrolled: bool
    body: tuple["Statement", ...]
    is_ragged: bool = False  # then `trips` is only what is typical


@dataclass(frozen=True)
class If:
    condition: Expr
    body: tuple["Statement", ...]
    otherwise: tuple["Statement", ...] = ()


@dataclass(frozen=True)
class Barrier:
    blocks: int = 1  # more make a cluster of so many neighbouring blocks


TENSOR_MAP_BYTES = 128


@dataclass(frozen=True)
class TensorMap:
    """A view of a buffer from which TMA, the bulk copy engine, takes boxes. The contiguous dimension is first.

    What lies outside `extents` arrives as zeros, and each row of a box is swizzled across its whole length.
    """

    buffer: Buffer
    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


@dataclass(frozen=True)
class Instruction:
    """One of `primitives/tensor.py`, which says what each does with the memory that starts at `places`."""

    name: str
    places: tuple[Load, ...] = ()
    values: tuple[Expr, ...] = ()
    modifiers: tuple[int | str, ...] = ()
    tensor_map: TensorMap | None = None


Statement = Comment | Declare | Assign | Store | Move | Prefetch | Atomic | For | If | Barrier | Instruction

# A kernel reports a bad index by writing FIRST_FAULT plus the number of the read to STATUS.
STATUS = Buffer("!status", DType.INT32, Space.GLOBAL, 1)
FIRST_FAULT = al.variable("!first_fault", DType.INT32)

REACH = "!reach"  # the name of a register in which a ragged loop's bound is found


class Traffic:
    """The bytes that one block moves to and from global memory."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.reread_bytes = 0  # of tensors that an earlier stage of the kernel went through
        self.ragged_stores = 0  # stretches that share a sector with another block's
        self.period = 1  # the trips of a loop around all the stages
        self._in_registers: set[tuple[Buffer, int]] = set()
        self._readers: dict[Buffer, str] = {}

    def read(self, stage: str, box: Footprint, times: int) -> None:
        """What a block loads outside any other loop stays in registers, so loading it again is free."""
        if times == self.period:
            if (box.buffer, box.size) in self._in_registers:
                return
            self._in_registers.add((box.buffer, box.size))
        self.nbytes += box.traffic_bytes * times
        if self._readers.setdefault(box.buffer, stage) != stage:
            self.reread_bytes += box.traffic_bytes * times

    def write(self, box: Footprint, times: int) -> None:
        self.nbytes += box.traffic_bytes * times
        self.ragged_stores += box.ragged_rows * times


@dataclass(frozen=True)
class Repetition:
    """A loop of the program. Its limits are made of dynamic sizes and the steps of outer loops."""

    step: Var
    start: Expr
    stop: Expr

    @property
    def trips(self) -> int:
        """With the outer loops half way through."""
        count = al.sub(self.stop, self.start)
        halves = {each: al.const(each.hi // 2) for each in al.variables([count]) if each.dtype is self.step.dtype}
        return max(al.substitute(count, halves).hi, 1)


@dataclass(frozen=True)
class DeviceKernel:
    """`body` runs for every value of `block` and `thread`. On the CPU there is one thread to a block."""

    name: str
    statements: tuple[str, ...]  # the text of those that it computes
    block: Var
    thread: Var
    body: tuple[Statement, ...]
    shared_bytes: int
    live_registers: int  # in arrays, at the busiest point
    traffic: Traffic
    resident_blocks: int = 0  # asks the compiler to leave room for this many on a multiprocessor
    spillable_registers: int = 0  # those of the live ones that are seldom used, and so count against no limit
    own_demand: object = None  # the family's own count of its work, where the cost model cannot follow the code
    repetitions: tuple[Repetition, ...] = ()  # it is launched in each step of these, with their steps as parameters

    @property
    def launches(self) -> int:
        return prod(each.trips for each in self.repetitions)

    @property
    def has_register_tile(self) -> bool:
        arrays = (each.buffer for each in statements_in(self.body) if isinstance(each, Declare))
        return any(buffer.space is Space.REGISTERS and buffer.size > 1 for buffer in arrays)

    @cached_property
    def parameters(self) -> list[Buffer | Var]:
        """The global buffers and the scalars that the body uses but does not define."""
        statements = list(statements_in(self.body))
        defined = {self.block, self.thread, *(each.var for each in statements if isinstance(each, Assign | For))}
        nodes = list(walk(expr for statement in statements for expr in expressions_of(statement)))
        buffers = [node.buffer for node in nodes if isinstance(node, Load) and node.buffer.space is Space.GLOBAL]
        scalars = [node for node in nodes if isinstance(node, Var) and node not in defined and not node.is_fixed]
        return [*dict.fromkeys([*buffers, *(each.buffer for each in self.tensor_maps)]), *scalars]

    @cached_property
    def written(self) -> set[Buffer]:
        return {each.target.buffer for each in statements_in(self.body) if isinstance(each, Store | Move | Atomic)}

    @cached_property
    def tensor_maps(self) -> list[TensorMap]:
        """They are passed after the parameters."""
        instructions = (each for each in statements_in(self.body) if isinstance(each, Instruction))
        return list(dict.fromkeys(each.tensor_map for each in instructions if each.tensor_map))


def statements_in(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For):
            yield from statements_in(statement.body)
        elif isinstance(statement, If):
            yield from statements_in(statement.body + statement.otherwise)


def expressions_of(statement: Statement) -> list[Expr]:
    if isinstance(statement, Instruction):
        return [*statement.places, *statement.values]
    return [field for field in vars(statement).values() if isinstance(field, Expr)]


def _has_barrier(statement: Statement) -> bool:
    return any(isinstance(each, Barrier) for each in statements_in([statement]))


def only_if(condition: Expr, body: Sequence[Statement]) -> list[Statement]:
    """Lets only some threads run `body`, while all of them still reach its barriers."""
    if condition is al.TRUE:
        return list(body)
    meets_raggedly = any(isinstance(x, For) and x.is_ragged and _has_barrier(x) for x in statements_in(body))

    def finds_bounds(statement: Statement) -> bool:
        """All threads have to know how often a ragged loop meets."""
        inner = (each for each in statements_in([statement]) if not isinstance(each, For))
        return all(
            isinstance(x, Assign) or (isinstance(x, Store) and label(x.target.buffer.name) == REACH) for x in inner
        )

    guarded: list[Statement] = []
    run: list[Statement] = []
    for statement in (*body, None):
        if statement and not _has_barrier(statement) and not (meets_raggedly and finds_bounds(statement)):
            (guarded if isinstance(statement, Declare) else run).append(statement)
            continue
        guarded += [If(condition, tuple(run))] if run else []
        run = []
        if isinstance(statement, For) and _has_barrier(statement):
            guarded.append(replace(statement, body=tuple(only_if(condition, statement.body))))
        elif statement:
            guarded.append(statement)
    return guarded


class KernelBuilder:
    """Collects one kernel's statements. Loops and branches are `with` blocks."""

    def __init__(self, simd: bool) -> None:
        """With `simd`, the code is for a CPU, whose compiler makes vectors out of scalar statements."""
        self.simd = simd
        self._bodies: list[list[Statement]] = [[]]
        self._uses: Counter[str] = Counter()
        self._registers = 0
        self._peak_registers = 0
        self._spillable_registers = 0
        self.shared_bytes = 0
        self._fault: Load | None = None
        self.repeats = 1  # how often a thread runs the statements being added
        self.traffic = Traffic()

    def emit(self, *statements: Statement) -> None:
        self._bodies[-1].extend(statements)

    def unique(self, name: str) -> str:
        """A name that no other variable or buffer has. The printer drops the mark where it can."""
        self._uses[name] += 1
        return f"{name}@v{self._uses[name]}"

    def counter(self, name: str, extent: al.ExprLike) -> Var:
        return al.counter(self.unique(name), extent)

    def let(self, name: str, value: Expr) -> Expr:
        if isinstance(value, Const | Var):
            return value
        var = Var(value.dtype, (), value.lo, value.hi, value.multiple, self.unique(name))
        self.emit(Assign(var, value))
        return var

    def registers(self, name: str, dtype: DType, size: int, may_spill: bool = False) -> Buffer:
        buffer = Buffer(self.unique(name), dtype, Space.REGISTERS, size)
        self._spillable_registers += size if may_spill else 0
        self._registers += size * max(dtype.itemsize // 4, 1)
        self._peak_registers = max(self._peak_registers, self._registers)
        self.emit(Declare(buffer))
        return buffer

    def shared(self, name: str, dtype: DType, size: int) -> Buffer:
        return self.declare_shared(Buffer(self.unique(name), dtype, Space.SHARED, size))

    def declare_shared(self, buffer: Buffer) -> Buffer:
        start = round_up(self.shared_bytes, buffer.alignment_bytes)
        self.emit(Declare(buffer, start))
        self.shared_bytes = start + round_up(buffer.nbytes, WIDEST_ACCESS_BYTES)
        return buffer

    @contextmanager
    def capture(self) -> Iterator[list[Statement]]:
        """Diverts statements into a list. Register arrays declared meanwhile are dead afterwards."""
        registers = self._registers
        self._bodies.append([])
        yield self._bodies[-1]
        self._bodies.pop()
        self._registers = registers

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Register arrays that are declared inside are dead afterwards."""
        with self.capture() as body:
            yield
        self.emit(*body)

    @contextmanager
    def loop(self, var: Var, unrolled: bool, start: Expr = al.ZERO, trips: al.ExprLike | None = None) -> Iterator[None]:
        """Runs `var` through all its values, or through at most `trips` of them from `start`."""
        if var.extent == 1:
            yield
            return
        count = al.add(trips or al.length(var))
        self.repeats *= count.hi
        with self.capture() as body:
            yield
        self.repeats //= count.hi
        stop = al.minimum(al.add(start, trips), al.length(var)) if trips else count
        self.emit(For(var, start, stop, count.hi, unrolled, tuple(body)))

    @contextmanager
    def ragged_loop(self, var: Var, start: Expr, stop: Expr, typical: int) -> Iterator[None]:
        """Any number of trips, which may differ from thread to thread."""
        before, self.repeats = self.repeats, self.repeats * max(typical, 2)
        with self.capture() as body:
            yield
        self.repeats = before
        self.emit(For(var, start, stop, typical, False, tuple(body), is_ragged=True))

    @contextmanager
    def loops(self, counters: Iterable[Var], unrolled: bool = True) -> Iterator[None]:
        """Runs each through all its values, the first one outermost."""
        nest = [var for var in counters if var.extent != 1]
        if not nest:
            yield
            return
        self.repeats *= (points := al.points(nest))
        with self.capture() as body:
            yield
        self.repeats //= points
        for var in reversed(nest):
            count = al.add(al.length(var))
            body = [For(var, al.ZERO, count, count.hi, unrolled, tuple(body))]
        self.emit(*body)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition is al.TRUE:
            yield
            return
        with self.capture() as body:
            yield
        self.emit(If(condition, tuple(body)))

    def note_fault(self, site: Expr) -> None:
        """Remembers that the read numbered `site` was out of range, unless that is 0."""
        if site.hi > 0:
            self._fault = al.load(Buffer("!fault", DType.INT32, Space.REGISTERS, 1), 0)
            self.emit(Store(self._fault, al.maximum(self._fault, site)))

    def finish(
        self, name: str, statements: Sequence[str], block: Var, thread: Var, resident_blocks: int
    ) -> DeviceKernel:
        [body] = self._bodies
        if fault := self._fault:
            none = al.const(0, DType.INT32)
            report = Store(al.load(STATUS, 0), al.op("add", FIRST_FAULT, fault))
            body = [Declare(fault.buffer), Store(fault, none), *body, If(al.compare("ne", fault, none), (report,))]
        resources = self.shared_bytes, self._peak_registers, self.traffic, resident_blocks, self._spillable_registers
        return DeviceKernel(name, tuple(dict.fromkeys(statements)), block, thread, tuple(body), *resources)
