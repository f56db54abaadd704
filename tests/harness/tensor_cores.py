"""The tensor-core instructions for the interpreter, with the layouts that the PTX manual gives them.

What is asynchronous on a GPU is so here: a copy lands, and a `wgmma` reads and writes, only when it is waited for.
Until then its target counts as unwritten, so a missing wait or barrier fails. Specialised warp groups take turns, and
the producer refills a slot as soon as it may.
"""

from copy import copy
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tcjit.codegen.cost.limits import register_budget
from tcjit.codegen.device import WARP
from tcjit.codegen.ir.statements import If, Instruction, statements_in
from tcjit.lang import numerics
from tcjit.lang.dtypes import DType
from tests.harness.interpreter import NOBODY, SEVERAL, require
from tests.harness.turns import Turns

TYPES = {"f16": DType.FLOAT16, "bf16": DType.BFLOAT16, "tf32": DType.FLOAT32}
TYPES |= {"s8": DType.INT8, "u8": DType.UINT8, "f64": DType.FLOAT64}
TYPES |= {"e4m3": DType.FLOAT8_E4M3, "e5m2": DType.FLOAT8_E5M2}
SUMS = {"s8": np.int32, "u8": np.int32, "f64": np.float64}
GROUP, IN_GROUP = np.divmod(np.arange(WARP), 4)
GROUP_THREADS = 4 * WARP
BY_ANY_THREADS = {"copy_async", "copy_box", "open_arrival", "seal_arrival", "wait_for_arrival", "publish_shared"}


def run_blocks(grid):
    body = grid.kernel.body
    fork = next((at for at, each in enumerate(body) if isinstance(each, If) and _has_roles(each)), len(body))
    for number in range(grid.blocks):
        block, everyone = _Block(), grid.block == number
        _run(grid, block, body[:fork], everyone)
        if body[fork:]:
            groups = reversed(range(grid.kernel.thread.extent // GROUP_THREADS))
            masks = (everyone & (grid.thread // GROUP_THREADS == each) for each in groups)
            block.turns.run([partial(_run, _forked(grid), block, body[fork:], each) for each in masks])
        require(not any(each.started or each.complete for each in block.arrivals.values()), "a copy is never awaited")
        require(not block.batons, "a baton is never taken")


def _has_roles(statement):
    return any(isinstance(each, Instruction) and each.name == "vacate" for each in statements_in(statement.otherwise))


def _forked(grid):
    own = copy(grid)
    own.variables, own.memories = dict(grid.variables), dict(grid.memories)
    return own


def _run(grid, block, body, everyone):
    cores = _TensorCores(grid, block, everyone)
    grid.execute = cores.execute
    grid.run(body, everyone)
    require(not any([*cores.copies, *cores.products]), "a block ends with work in flight")


@dataclass
class _Arrival:
    count: int
    seals: int = 0
    phase: int = 0
    started: list = field(default_factory=list)  # the landings of this phase
    complete: list = field(default_factory=list)  # and of the last one, until it is waited for


@dataclass
class _Block:
    turns: Turns = field(default_factory=Turns)
    arrivals: dict = field(default_factory=dict)
    batons: set = field(default_factory=set)
    free_registers: int = 0


def swizzled(addresses, span_bytes):
    return addresses ^ ((addresses >> 7) % (span_bytes // 16) << 4)


def as_numbers(values, kind):
    """The tensor cores ignore the last 13 bits of a float32."""
    if kind == "tf32":
        values = (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    return values.view(TYPES[kind].numpy).astype(SUMS.get(kind, np.float32))


def unpack(words, kind):
    """From words by lane and register, to numbers by lane, register and element."""
    return as_numbers(np.ascontiguousarray(words), kind).reshape(*words.shape, -1)


def left_matrix(words, kind):
    """Registers 0 to 3 hold the top left, bottom left, top right and bottom right quarters."""
    values = unpack(words, kind)
    per_word = values.shape[-1]
    matrix = np.empty((16, 8 * per_word), values.dtype)
    for register, element in np.ndindex(4, per_word):
        column = (register // 2 * 4 + IN_GROUP) * per_word + element
        matrix[GROUP + 8 * (register % 2), column] = values[:, register, element]
    return matrix


def right_matrix(words, kind):
    values = unpack(words, kind)
    per_word = values.shape[-1]
    matrix = np.empty((8 * per_word, 8), values.dtype)
    for register, element in np.ndindex(2, per_word):
        matrix[(register * 4 + IN_GROUP) * per_word + element, GROUP] = values[:, register, element]
    return matrix


def sum_fragments(matrix):
    """A matrix of 16 rows, by lane and register."""
    register = np.arange(matrix.shape[1] // 2)
    return matrix[GROUP[:, None] + 8 * (register // 2 % 2), register // 4 * 8 + 2 * IN_GROUP[:, None] + register % 2]


def multiply(left, right):
    with np.errstate(all="ignore"):
        return (left[:, :, None] * right[None]).sum(1, left.dtype)  # BLAS may skip zeros, and so lose a NaN


class _Place:
    """Some memory as one block sees it. `offsets` has an entry for each of the threads that take part."""

    def __init__(self, grid, buffer, offsets, active):
        self.grid, self.buffer, self.active = grid, buffer, active
        self.memory, self.offsets = grid.memories[buffer], np.broadcast_to(offsets, active.shape)[active]
        self.ids = grid.ids[active]

    def positions(self, offsets):
        require((offsets >= 0) & (offsets < self.buffer.size), f"access outside {self.buffer.name}")
        if self.buffer.space.value == "shared":
            return offsets + self.buffer.size * self.grid.block[self.ids[0]]
        return offsets + self.buffer.size * self.ids[:, None]

    def run(self, length):
        return self.positions(self.offsets[:, None] + np.arange(length))

    @property
    def addresses(self):
        return self.memory.address + self.offsets * self.buffer.dtype.itemsize

    def at_addresses(self, addresses):
        return self.positions((addresses - self.memory.address) // self.buffer.dtype.itemsize)

    def read(self, positions):
        require(self.memory.written[positions], f"read of unwritten {self.buffer.name}")
        if self.buffer in self.grid.writers:
            require(
                self.grid.writers[self.buffer][positions] == NOBODY, f"read races with a write of {self.buffer.name}"
            )
            self.grid.readers[self.buffer][positions] = SEVERAL
        return self.memory.values[positions]

    def begin_write(self, positions):
        for accessors in (self.grid.readers, self.grid.writers):
            require(accessors[self.buffer][positions] == NOBODY, f"a copy races on {self.buffer.name}")
        self.memory.written[positions] = False

    def write(self, positions, values, writer=None):
        self.memory.values[positions], self.memory.written[positions] = values, True
        if writer is not None:
            self.grid.writers[self.buffer][positions] = writer


class _TensorCores:
    def __init__(self, grid, block, everyone):
        self.grid, self.block, self.everyone = grid, block, everyone
        self.copies, self.products = [[]], [[]]  # groups of deferred work, the last of them still open
        self.in_flight = {}  # the sums of unfinished products, by buffer and offset
        self.is_fenced = False
        self.has_loads_in_flight = False

    def execute(self, instruction, active):
        grid = self.grid
        if instruction.name not in BY_ANY_THREADS:
            require(active == self.everyone, f"only some threads reach {instruction.name}")
        places = [_Place(grid, each.buffer, grid.value(each.offset, active), active) for each in instruction.places]
        values = [np.broadcast_to(grid.value(each, active), active.shape)[active] for each in instruction.values]
        extra = [instruction.tensor_map] if instruction.tensor_map else []
        getattr(self, instruction.name)(*places, *values, *instruction.modifiers, *extra)

    @staticmethod
    def _finish(groups, pending):
        while len(groups) > pending + 1:
            for work in groups.pop(0):
                work()

    def copy_async(self, target, source, is_inside, nbytes):
        lanes, active = nbytes // target.buffer.dtype.itemsize, target.active
        require((target.addresses % nbytes == 0) & (source.addresses % nbytes == 0), "a misaligned copy")
        offsets = np.zeros(active.shape, int)
        offsets[active] = source.offsets
        loaded = np.stack([self.grid._load(source, offsets + lane, active)[active] for lane in range(lanes)], 1)
        loaded[~is_inside] = 0
        target.begin_write(positions := target.run(lanes))
        self.copies[-1].append(partial(target.write, positions, loaded, writer=target.ids[:, None]))

    def commit_copies(self):
        self.copies.append([])

    def wait_for_copies(self, pending):
        self._finish(self.copies, pending)

    def publish_shared(self):
        self.has_loads_in_flight = False

    def open_arrival(self, arrival, count):
        self.block.arrivals[arrival.buffer, arrival.offsets.item()] = _Arrival(count)

    def _arrival(self, place):
        [slot] = set(place.offsets)
        return self.block.arrivals[place.buffer, slot]

    def copy_box(self, target, arrival, x, y, z, u, v, rank, nbytes, layout):
        itemsize = layout.buffer.dtype.itemsize
        span_bytes, source = layout.box[0] * itemsize, self.grid.memories[layout.buffer]
        require(np.prod(layout.box) * itemsize == nbytes and max(layout.box) <= 256, "a wrong box")
        require(target.addresses % (8 * span_bytes) == 0, "a box is not aligned to its swizzle")
        require([each * itemsize % 16 == 0 for each in layout.strides[1:]], "a tensor map has a misaligned stride")
        require((source.address + layout.offset * itemsize) % 16 == 0, "a tensor map is misaligned")
        corner = np.array([x, y, z, u, v][:rank])
        coordinates = np.indices(layout.box[::-1]).reshape(rank, -1)[::-1] + corner
        inside = ((coordinates >= 0) & (coordinates < np.array(layout.extents)[:, None])).all(0)
        origins = (source.origin + layout.offset + np.array(layout.strides) @ coordinates)[inside]
        require((origins >= 0) & (origins < source.values.size), f"access outside {layout.buffer.name}")
        require([each is None or each[origins].all() for each in (source.usable, source.written)], "a bad bulk read")
        loaded = np.zeros(inside.size, source.values.dtype)
        loaded[inside] = source.values[origins]
        positions = target.at_addresses(swizzled(target.addresses + itemsize * np.arange(inside.size), span_bytes))
        target.begin_write(positions)
        self._arrival(arrival).started.append(lambda: target.write(positions, loaded))

    def add_copies_to_arrival(self, arrival):
        """What the threads have stored themselves is seen from the same moment on."""
        started, grid = self._arrival(arrival).started, self.grid
        started += [partial(each, writer=None) for each in self.copies[-1]]
        self.copies[-1] = []
        for writers in (grid.writers[each] for each in grid.shared_extents):
            started.append(partial(writers.put, stored := np.flatnonzero(writers >= 0), NOBODY))
            writers[stored] = SEVERAL

    def seal_arrival(self, arrival):
        self._seal(self._arrival(arrival), arrival.ids.size)

    def vacate(self, arrival, by_each_lane):
        require(not self.has_loads_in_flight, "a slot is vacated with no fence after its loads")
        self._seal(self._arrival(arrival), arrival.ids.size // (1 if by_each_lane else WARP))
        self.block.turns.wait_until(lambda: True)

    def _seal(self, arrival, times):
        arrival.seals += times
        require(arrival.seals <= arrival.count, "an arrival is sealed too often")
        if arrival.seals == arrival.count:
            require(not arrival.complete, "a phase is never waited for")
            arrival.seals, arrival.phase, arrival.started, arrival.complete = 0, arrival.phase + 1, [], arrival.started

    def wait_for_arrival(self, place, parity):
        arrival, [parity] = self._arrival(place), set(parity)
        self.block.turns.wait_until(lambda: arrival.phase % 2 != parity)
        while arrival.complete:
            arrival.complete.pop()()
        if "vacancies" in place.buffer.name:  # a reader that still needs the slot will find it unwritten
            for buffer in self.grid.shared_extents:
                self.grid.readers[buffer][:] = NOBODY

    def pass_baton(self, group):
        require(group[0] not in self.block.batons, "a baton is passed twice")
        self.block.batons.add(group[0])

    def take_baton(self, group):
        self.block.turns.wait_until(lambda: group[0] in self.block.batons)
        self.block.batons.remove(group[0])

    def give_registers(self, left):
        require(24 <= left <= register_budget(self.grid.kernel) and left % 8 == 0, "a wrong number of registers")
        self.block.free_registers += register_budget(self.grid.kernel) - left

    def take_registers(self, total):
        more = total - register_budget(self.grid.kernel)
        require(more >= 0 and total <= 256 and total % 8 == 0, "a wrong number of registers")
        self.block.turns.wait_until(lambda: self.block.free_registers >= more)
        self.block.free_registers -= more

    def load_matrices(self, target, row, transposed):
        require(row.addresses % 16 == 0, "a misaligned row")
        banks = np.sort((row.addresses // 16 % 8).reshape(-1, 8))
        require(banks == np.arange(8), "the rows of a matrix share banks")
        matrices = row.read(row.run(16 // row.buffer.dtype.itemsize)).view(np.uint16).reshape(-1, 4, 8, 8)
        matrices = matrices.swapaxes(2, 3) if transposed else matrices
        words = np.ascontiguousarray(matrices).view(np.uint32).reshape(-1, 4, WARP)
        target.write(target.run(4), words.swapaxes(1, 2).reshape(-1, 4))

    def mma(self, sums, left, right, shape, kinds):
        _, first, second = kinds.split(".")
        self.has_loads_in_flight = True
        lefts, rights = left.read(left.run(4)).reshape(-1, WARP, 4), right.read(right.run(2)).reshape(-1, WARP, 2)
        products = [
            multiply(left_matrix(a, first), right_matrix(b, second)) for a, b in zip(lefts, rights, strict=True)
        ]
        require(shape in ("m8n8k4", f"m16n8k{left_matrix(lefts[0], first).shape[1]}"), "a wrong shape")
        with np.errstate(all="ignore"):
            sums.write(sums.run(4), sums.read(sums.run(4)) + np.concatenate(list(map(sum_fragments, products))))

    @staticmethod
    def _described(tile, lines, span, panel):
        """The positions of each warp group's matrix, by line and depth."""
        itemsize = tile.buffer.dtype.itemsize
        starts = tile.addresses.reshape(-1, 4 * WARP)
        require(starts == starts[:, :1], "the threads of a warp group name different tiles")
        require(starts % (8 * span) < (1 if panel else span), "a tile does not start a swizzle pattern")
        line, depth = np.indices((lines, 32 // itemsize))
        if panel:
            require(itemsize == 2, "only 16-bit tiles can be transposed")
            within = line * itemsize // span * panel + line * itemsize % span + depth * span
        else:
            within = line * span + depth * itemsize
        return [tile.at_addresses(swizzled(start + within, span)) for start in starts[:, 0]]

    def wgmma(self, sums, left, right, adds, columns, depth, kinds, left_span, left_panel, span, panel):
        positions, kind = self._described(left, 64, left_span, left_panel), kinds.split(".")[1]

        def lefts():
            return np.concatenate([as_numbers(left.read(each), kind) for each in positions]).reshape(
                len(positions) * 4, 16, -1
            )

        self._start_product(sums, lefts, right, adds, columns, depth, kinds, span, panel)

    def wgmma_from_registers(self, sums, left, right, adds, columns, depth, kinds, span, panel):
        kind = kinds.split(".")[1]
        matrices = np.array([left_matrix(words, kind) for words in left.read(left.run(4)).reshape(-1, WARP, 4)])
        self._start_product(sums, lambda: matrices, right, adds, columns, depth, kinds, span, panel)

    def _start_product(self, sums, lefts, right, adds, columns, depth, kinds, span, panel):
        kind = kinds.split(".")[2]
        require(depth * right.buffer.dtype.itemsize == 32 and kind != "f64", "a wrong shape")
        require(self.is_fenced, "a wgmma has no fence before it")
        positions, places = self._described(right, columns, span, panel), sums.run(columns // 2)

        def operands():
            return lefts(), np.array([as_numbers(right.read(each), kind).T for each in positions])

        first, key = operands(), (sums.buffer, sums.offsets[0])
        products = [multiply(left, first[1][warp // 4]) for warp, left in enumerate(first[0])]
        total = np.concatenate(list(map(sum_fragments, products)))
        if adds[0]:
            with np.errstate(all="ignore"):
                total += self.in_flight[key] if key in self.in_flight else sums.read(places)
        self.in_flight[key], sums.memory.written[places] = total, False

        def finish():
            for before, after in zip(first, operands(), strict=True):
                require(np.array_equal(before, after, equal_nan=True), "a tile changes under a wgmma")
            if self.in_flight.get(key) is total:
                sums.write(places, self.in_flight.pop(key))

        self.products[-1].append(finish)

    def begin_products(self):
        self.is_fenced = True

    def commit_products(self):
        self.products.append([])
        self.is_fenced = False

    def wait_for_products(self, pending):
        self._finish(self.products, pending)

    def pin(self, registers, length):
        require(not any(buffer == registers.buffer for buffer, _ in self.in_flight), "pinned sums are still in flight")

    def pack_pairs(self, words, floats, length, kind):
        words.write(words.run(length), numerics.cast(floats.read(floats.run(2 * length)), TYPES[kind]).view(np.uint32))

    def scale_pair(self, word, numbers, scales, lift, kind):
        whole, factors = numbers.read(numbers.run(2)), scales.read(scales.run(2))
        first = {"f16": 1024, "bf16": 128}[kind]
        require((first <= whole + lift) & (whole + lift < 2 * first), "an integer does not fit the fraction")
        with np.errstate(all="ignore"):
            products = np.float32(whole) * numerics.cast(factors, TYPES[kind]).astype(np.float32)
        word.write(word.run(1), numerics.cast(products, TYPES[kind]).view(np.uint32))

    def take_piece(self, word, floats, kind):
        with np.errstate(all="ignore"):
            pieces = numerics.cast(values := floats.read(floats.run(2)), TYPES[kind])
            floats.write(floats.run(2), values - pieces.astype(np.float32))
        word.write(word.run(1), pieces.view(np.uint32))

    def transpose_quads(self, halves, lane):
        require(lane == np.arange(lane.size) % WARP, "a wrong lane")
        halves.write(halves.run(8), halves.read(halves.run(8)).reshape(-1, 4, 4, 2).swapaxes(1, 2).reshape(-1, 8))
