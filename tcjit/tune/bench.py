"""Inside a measuring worker: its own copy of the inputs, and checking and timing recipes on them."""

import mmap
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod

import numpy as np

from tcjit.lang import reference
from tcjit.lang.binding import Shape
from tcjit.lang.dtypes import Array, DType
from tcjit.lang.rounding import Estimate
from tcjit.runtime.compiler import Recipe
from tcjit.tune.rigs import CpuRig, GpuRig, Timer

Expected = Mapping[str, tuple[reference.Selection, Estimate]]

_POISONS = (0xFF, 0xA5)  # the first is a NaN in every float type
_HOPELESS, _WORTH_CHECKING = 6, 2  # times the best so far
_SCAN_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Stored:
    """An input in the shared file: its bytes, and where among them its first element is."""

    start: int
    nbytes: int
    first: int


@dataclass(frozen=True)
class Setup:
    ordinal: int | None
    descriptor: int
    inputs: Sequence[Stored | int | float]
    results: Mapping[str, tuple[Shape, DType]]


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    timed: slice  # of its launches


class WrongAnswer(Exception):
    pass


class Bench:
    def __init__(self, setup: Setup) -> None:
        self.rig = CpuRig() if setup.ordinal is None else GpuRig(setup.ordinal)
        shared = np.frombuffer(mmap.mmap(setup.descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
        self.results = setup.results
        self.nbytes = {name: prod(shape) * dtype.itemsize for name, (shape, dtype) in setup.results.items()}
        self.addresses = {name: self.rig.allocate(nbytes) for name, nbytes in self.nbytes.items()}
        inputs = [self._own_copy(shared, each) if isinstance(each, Stored) else each for each in setup.inputs]
        self.arguments = [*inputs, *self.addresses.values()]
        self._shared = shared
        self._workspace, self._workspace_bytes = self.rig.allocate(0), 0

    def _own_copy(self, shared: Array, stored: Stored) -> int:
        address = self.rig.allocate(stored.nbytes)
        self.rig.write(address, shared[stored.start : stored.start + stored.nbytes])
        return address + stored.first

    def _reserve(self, recipes: Sequence[Recipe]) -> None:
        if (needed := max(recipe.workspace_bytes for recipe in recipes)) > self._workspace_bytes:
            larger = self.rig.allocate(needed)
            self.rig.free(self._workspace)
            self._workspace, self._workspace_bytes = larger, needed

    def measure(self, trial: Trial, expected: Expected, best_us: float) -> float:
        """Raises WrongAnswer. A trial far too slow to win is timed once, and not checked."""
        self._reserve([trial.recipe])
        with self.rig.loaded(trial.recipe, self.arguments, self._workspace) as run:
            run(slice(trial.timed.start))
            once_us = self.rig.once_us(lambda: run(trial.timed))
            if once_us > _HOPELESS * best_us + 300:
                return once_us
            with self.rig.timer(lambda: run(trial.timed), once_us) as timer:
                time_us = statistics.median(timer() for _ in range(3 if once_us < 1e4 else 1))
        if time_us <= _WORTH_CHECKING * best_us:
            self.check(trial.recipe, expected)
        return time_us

    def compare(self, trials: Sequence[Trial], rounds: int) -> list[float]:
        """Times the trials in turn, so that a drifting clock treats them alike."""
        self._reserve([trial.recipe for trial in trials])
        with ExitStack() as stack:
            timers = [self._timer(stack, trial) for trial in trials]
            return list(
                map(statistics.median, zip(*([timer() for timer in timers] for _ in range(rounds)), strict=True))
            )

    def _timer(self, stack: ExitStack, trial: Trial) -> Timer:
        run = stack.enter_context(self.rig.loaded(trial.recipe, self.arguments, self._workspace))
        run()
        return stack.enter_context(self.rig.timer(lambda: run(trial.timed), self.rig.once_us(lambda: run(trial.timed))))

    def sample(self, recipe: Recipe, wanted: Mapping[str, reference.Selection]) -> dict[str, Array]:
        self._reserve([recipe])
        with self.rig.loaded(recipe, self.arguments, self._workspace) as run:
            run()
            return {name: np.array(reference.take(self._result(name), selection)) for name, selection in wanted.items()}

    def check(self, recipe: Recipe, expected: Expected) -> None:
        """An element was never written if it keeps two different poisons in two runs."""
        self._reserve([recipe])
        suspects: dict[str, Array | None] = dict.fromkeys(self.results)
        with self.rig.loaded(recipe, self.arguments, self._workspace) as run:
            for poison in _POISONS:
                self.rig.fill(self._workspace, poison, recipe.workspace_bytes)
                for name, address in self.addresses.items():
                    self.rig.fill(address, poison, self.nbytes[name])
                run()
                suspects = {name: self._inspect(name, poison, *expected[name], suspects[name]) for name in suspects}
                suspects = {name: found for name, found in suspects.items() if found is not None and found.size}
                if not suspects:
                    return
        raise WrongAnswer(f"it leaves elements of '{next(iter(suspects))}' unwritten")

    def _result(self, name: str) -> Array:
        shape, dtype = self.results[name]
        return self.rig.read(self.addresses[name], self.nbytes[name]).view(dtype.numpy).reshape(shape)

    def _inspect(
        self, name: str, poison: int, selection: reference.Selection, want: Estimate, among: Array | None
    ) -> Array:
        """Compares the sample, and gives the flat positions that still hold the poison."""
        result = self._result(name)
        got = reference.take(result, selection)
        if (wrong := want.mismatches(got)).any():
            at = tuple(np.argwhere(wrong)[0])
            place = ", ".join(str(positions[each]) for positions, each in zip(selection, at, strict=True))
            raise WrongAnswer(f"{name}({place}) is {got[at]}, and should be {want.value[at]}")
        words = result.reshape(-1).view(f"u{result.itemsize}")
        pattern = int.from_bytes(bytes([poison]) * result.itemsize)
        if among is not None:
            return np.asarray(among[words[among] == pattern])
        pieces = range(0, max(words.size, 1), _SCAN_ELEMENTS)
        return np.concatenate([at + np.flatnonzero(words[at : at + _SCAN_ELEMENTS] == pattern) for at in pieces])
