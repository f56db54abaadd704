"""A rough model of how long a kernel takes on a CPU. It only ranks schedules; the tuner measures them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Buffer, Expr, Load, Op, Space, Var
from tcjit.codegen.ir.footprint import split_offset
from tcjit.codegen.ir.instruction_count import adds_product
from tcjit.codegen.ir.statements import Assign, Atomic, DeviceKernel, For, If, Move, Statement, Store
from tcjit.codegen.ir.vector_loops import as_store, folded_term, is_vector_loop, stride_along
from tcjit.support.graph import fold, walk
from tcjit.support.integers import ceil_div

_SHARING_CYCLES, _WAKING_CYCLES = 20_000, 5_000  # for a launch on several threads, and for each of its helpers
_INSTRUCTIONS = {"min": 3, "max": 3, "div": 8, "sqrt": 8, "rsqrt": 24, "exp": 22, "log": 32, "tanh": 34, "mod": 40}
_INSTRUCTIONS["rounded"] = 0
_BASIC = frozenset("add sub mul neg fabs fmin fmax fma cast select lt le gt ge eq ne and or not confine".split())
_CALL_INSTRUCTIONS = 40  # for each lane
_PORTS, _LATENCY, _LOOP_CYCLES, _FOLD_CYCLES, _ATOMIC_CYCLES = 2, 4, 1, 6, 20
_LINE_BYTES, _NEAR_BYTES, _PAGE_BYTES = 64, 32 << 10, 1 << 10
_STREAMED_LINE_CYCLES, _SCATTERED_LINE_CYCLES, _MEMORY_BYTES_PER_CYCLE = 1.5, 5, 12


def cpu_cycles(kernel: DeviceKernel, device: DeviceModel) -> float:
    return _fastest(kernel, device)[0]


def worthwhile_threads(kernel: DeviceKernel, device: DeviceModel) -> int:
    return _fastest(kernel, device)[1]


def _fastest(kernel: DeviceKernel, device: DeviceModel) -> tuple[float, int]:
    """The cycles, and the number of threads that gives them."""
    serial, blocks = _serial_cycles(kernel, device), kernel.block.extent

    def cycles(threads: int) -> float:
        starting = _SHARING_CYCLES + _WAKING_CYCLES * (threads - 1) if threads > 1 else 0
        return serial * ceil_div(blocks, threads) / blocks + starting

    return min((cycles(threads), threads) for threads in range(1, min(device.processors, blocks) + 1))


def _serial_cycles(kernel: DeviceKernel, device: DeviceModel) -> float:
    data_bytes = sum(each.nbytes for each in kernel.parameters if isinstance(each, Buffer))
    data_bytes = min(data_bytes, kernel.traffic.nbytes * kernel.block.extent)
    memory = data_bytes / _MEMORY_BYTES_PER_CYCLE if data_bytes > device.cache_bytes else 0
    return _Trip(device, kernel.block).cycles(kernel.body) * kernel.block.extent + memory


@dataclass(frozen=True)
class _LoopNest:
    unrolled: frozenset[Var]
    lane: Var | None


class _Trip:
    """One trip of a loop that is not unrolled. What its unrolled loops repeat unchanged is computed only once."""

    def __init__(self, device: DeviceModel, counter: Var) -> None:
        self.device = device
        self.arithmetic = self.accesses = self.lines = self.nested = self.accumulators = 0.0
        self.seen: set[Expr] = set()
        self.variables: dict[Expr, frozenset[Var]] = {}
        self.steps: dict[Var, int] = {counter: 1}  # by how much a variable grows from trip to trip

    def cycles(self, body: Sequence[Statement]) -> float:
        self._add(body, _LoopNest(frozenset(), None))
        spilled = max(self.accumulators + 3 - self.device.vector_registers, 0) if not self.nested else 0
        bounds = [self.arithmetic / _PORTS, (self.accesses + 3 * spilled) / _PORTS, self.lines, _LATENCY]
        return float(sum(bound**3 for bound in bounds) ** (1 / 3)) + _LOOP_CYCLES + self.nested

    def _add(self, body: Sequence[Statement], scope: _LoopNest) -> None:
        for statement in body:
            match statement:
                case For(unrolled=False):
                    trip = _Trip(self.device, statement.var).cycles(statement.body)
                    self.nested += trip * statement.trips * al.points(scope.unrolled)
                case For():
                    lane = statement.var if is_vector_loop(statement) else None
                    self._add(statement.body, _LoopNest(scope.unrolled | {statement.var}, lane))
                case If():
                    self._add(statement.body, scope)
                case Assign(var, value):
                    self.arithmetic += sum(3 for node in walk([value]) if isinstance(node, Op))
                    if moved := [var for var in al.variables([value]) if var in self.steps]:
                        self.steps[var] = max(value.multiple, 1) * self.steps[moved[0]]
                case Store() | Move():
                    self._store(as_store(statement), scope)
                case Atomic():
                    self.nested += _ATOMIC_CYCLES * al.points(scope.unrolled)

    def _variables(self, root: Expr) -> frozenset[Var]:
        def visit(node: Expr, operands: list[frozenset[Var]]) -> frozenset[Var]:
            return frozenset([node] if isinstance(node, Var) else []).union(*operands)

        return fold(root, visit, self.variables)

    def _copies(self, node: Expr, scope: _LoopNest) -> tuple[int, int]:
        """How many different instances the unrolled loops make of `node`, and the lanes of each."""
        used = self._variables(node) & scope.unrolled
        lanes = scope.lane.extent if scope.lane and scope.lane in used else 1
        return al.points(used) // lanes, lanes

    def _vectors(self, lanes: int, itemsize: int) -> int:
        """Whole vectors, and then a piece for each bit of what is left."""
        whole, rest = divmod(lanes, max(self.device.vector_bytes // itemsize, 1))
        return whole + rest.bit_count()

    def _store(self, store: Store, scope: _LoopNest) -> None:
        copies, lanes = self._copies(store.target, scope)
        if scope.lane and folded_term(store, scope.lane):
            self.arithmetic += _FOLD_CYCLES * _PORTS * copies
        elif store.target.buffer.space is Space.REGISTERS and store.target in walk([store.value]):
            self.accumulators += copies * self._vectors(lanes, store.target.dtype.itemsize)
        self._access(store.target, scope, weight=2)
        for node in al.outside_loads([store.value]):
            if node not in self.seen:
                self.seen.add(node)
                if isinstance(node, Load):
                    self._access(node, scope, weight=1)
                elif isinstance(node, Op) and node.dtype is not INDEX:  # index arithmetic mostly folds into addresses
                    self._operation(node, scope)

    def _operation(self, node: Op, scope: _LoopNest) -> None:
        copies, lanes = self._copies(node, scope)
        if any(isinstance(each, Load) and each.buffer.space is Space.REGISTERS for each in node.operands):
            copies = max(copies, al.points(scope.unrolled) // (scope.lane.extent if scope.lane else 1))
        vectors = self._vectors(lanes, max(each.dtype.itemsize for each in (node, *node.operands)))
        fuses = adds_product(node)
        if node.name in _BASIC or node.name in _INSTRUCTIONS:
            self.arithmetic += copies * vectors * (_INSTRUCTIONS.get(node.name, 1) - fuses)
        else:
            self.arithmetic += copies * lanes * _CALL_INSTRUCTIONS

    def _access(self, access: Load, scope: _LoopNest, weight: int) -> None:
        if access.buffer.space is Space.REGISTERS:
            return
        (copies, lanes), itemsize = self._copies(access, scope), access.dtype.itemsize
        is_whole = lanes == 1 or (scope.lane is not None and stride_along(access, scope.lane) == 1)
        self.accesses += weight * copies * (self._vectors(lanes, itemsize) if is_whole else lanes)
        self.arithmetic += 0 if is_whole else copies * lanes
        strides, moving = split_offset(access.offset), self._variables(access) & set(self.steps)
        step_bytes = itemsize * sum(abs(strides.get(var, _PAGE_BYTES)) * self.steps[var] for var in moving)
        if access.buffer.nbytes > _NEAR_BYTES and step_bytes:
            run_bytes, runs = (lanes * itemsize, copies) if is_whole else (itemsize, copies * lanes)
            jumps = step_bytes > max(run_bytes, _PAGE_BYTES // 2)
            lines = min(step_bytes, max(run_bytes, _LINE_BYTES)) / _LINE_BYTES + jumps * 0.5
            self.lines += runs * lines * (_SCATTERED_LINE_CYCLES if jumps else _STREAMED_LINE_CYCLES)
