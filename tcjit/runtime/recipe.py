"""A compiled program as plain data: all that running it takes."""

from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from tcjit.codegen.ir.statements import TensorMap
from tcjit.codegen.translate.sizes import Guards, hold_at
from tcjit.lang.dtypes import DType
from tcjit.lang.sizes import Size
from tcjit.support.forking import cached_property


@dataclass(frozen=True)
class Binary:
    """A cubin, or an object file for the CPU."""

    code: bytes
    entry: str


@dataclass(frozen=True)
class HostLoop:
    """It repeats the neighbouring launches that name it, and passes them `step`."""

    step: str
    start: Size
    stop: Size


@dataclass(frozen=True)
class Launch:
    """One kernel, with its grid and its parameters."""

    binary: Binary
    parameters: Mapping[str, DType | None]  # in the kernel's order: a scalar's type, or None for an address
    blocks: int
    threads: int
    shared_bytes: int
    cpu_threads: int  # that it has work enough for
    tensor_maps: tuple[TensorMap, ...] = ()
    grid: Size | None = None  # the blocks, in terms of dynamic sizes; `blocks` is then the most
    loops: tuple[HostLoop, ...] = ()
    name: str = ""


@dataclass(frozen=True)
class Sizing:
    """The dynamic sizes and strides of one call, and the blocks that they give each launch."""

    values: list[int]
    blocks: list[int]


@dataclass(frozen=True)
class Recipe:
    """Plain data, so that it can go to another process."""

    arguments: Mapping[str, DType | None]  # in a call's order: a scalar's type, or None for an address
    launches: tuple[Launch, ...]
    temporaries: Mapping[str, int]  # byte offsets in the workspace
    workspace_bytes: int
    faults: tuple[str, ...]
    sizes: Mapping[str, int] = field(default_factory=dict)  # the dynamic launch arguments, as they were planned for
    guards: Guards = field(default_factory=dict)

    @cached_property
    def steps(self) -> list[str]:
        return list(dict.fromkeys(loop.step for launch in self.launches for loop in launch.loops))

    def order(self, sizing: Sizing | None, only: slice | None, steps: MutableSequence[int]) -> Iterator[int]:
        """The number of each launch in turn, while `steps` has the values that it is to get."""
        values = dict(zip(self.sizes, sizing.values if sizing else (), strict=True))

        def run(numbers: Sequence[int], depth: int) -> Iterator[int]:
            for loops, group in groupby(numbers, lambda at: self.launches[at].loops[depth : depth + 1]):
                body = list(group)
                if not loops:
                    yield from body
                    continue
                name, is_innermost = loops[0].step, all(len(self.launches[at].loops) == depth + 1 for at in body)
                slot = self.steps.index(name)
                for step in range(loops[0].start.evaluate(values), loops[0].stop.evaluate(values)):
                    steps[slot] = values[name] = step
                    yield from body if is_innermost else run(body, depth + 1)

        return run(range(len(self.launches))[only or slice(None)], 0)

    def admits(self, sizes: Mapping[str, int]) -> bool:
        """Whether it is right for these sizes of the program, given that they lie in its bucket."""
        return hold_at(self.guards, sizes)

    def sizing(self, arguments: Mapping[str, int]) -> Sizing:
        blocks = [each.grid.evaluate(arguments) if each.grid else each.blocks for each in self.launches]
        return Sizing([arguments[name] for name in self.sizes], blocks)
