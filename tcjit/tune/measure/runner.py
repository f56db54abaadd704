"""Inside a measuring worker or a benchmark: its own copy of the inputs, and checking and timing recipes on them."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from tcjit.errors import IndexOutOfRange
from tcjit.lang.dtypes import Array
from tcjit.lang.reference import evaluator
from tcjit.lang.reference.rounding import Estimate
from tcjit.runtime.recipe import Recipe
from tcjit.tune.measure.backends import CpuBackend, GpuBackend, Timer
from tcjit.tune.measure.fixture import Case, Fixture, loosely
from tcjit.tune.measure.random_inputs import Stored

StandIn = Mapping[int, Mapping[str, Estimate] | None] | None  # by case: what to expect in its place; None leaves it out

_POISONS = (0xFF, 0xA5)  # the first is a NaN in every float type
_HOPELESS = 6  # times the best so far
_CHECKING_SHARE, _CHECKING_START_S = 0.25, 0.25  # of the time, for checking candidates that do not lead
_BRIEF_US = 10_000
_ROUNDS, _COMPARING_US = 7, 100_000  # a comparison ends with whichever comes first, for each trial
_SCAN_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Trial:
    """A compiled candidate, and which of its launches are timed."""

    recipe: Recipe
    timed: slice  # of its launches


class WrongAnswer(Exception):
    pass


def in_turn(timers: Sequence[Timer]) -> list[float]:
    """The median of each. They take turns, so that a drifting clock treats them alike."""
    rounds = [[timer() for timer in timers]]
    while len(rounds) < _ROUNDS and sum(map(sum, rounds)) < _COMPARING_US * len(timers):
        rounds.append([timer() for timer in timers])
    return list(map(statistics.median, zip(*rounds, strict=True)))


class Runner:
    def __init__(self, ordinal: int | None, is_guest: bool = False) -> None:
        self.backend = CpuBackend() if ordinal is None else GpuBackend(ordinal, is_guest)
        self._workspace, self._workspace_bytes = self.backend.allocate(0), 0
        self._opened, self._checking_s = time.monotonic(), 0.0

    def load(self, fixture: Fixture) -> None:
        self.fixture = fixture
        new = {name: each for name, each in fixture.results.items() if name not in fixture.updated}
        self.nbytes = {name: prod(shape) * dtype.itemsize for name, (shape, dtype) in new.items()}
        self.addresses = {name: self.backend.allocate(nbytes) for name, nbytes in self.nbytes.items()}
        stored = {id(each): each for case in fixture.cases for each in case.inputs if isinstance(each, Stored)}
        self._copies = {key: self._own_copy(each) for key, each in stored.items()}

    def _loaded(self, recipe: Recipe, case: Case | None = None) -> AbstractContextManager[Callable[..., None]]:
        """The recipe, ready to run on the timed case or on the one given."""
        given = (case or self.fixture.cases[0]).inputs
        inputs = [self._copies[id(each)] if isinstance(each, Stored) else each for each in given]
        return self.backend.loaded(recipe, [*inputs, *self.addresses.values()], self._workspace)

    def _own_copy(self, stored: Stored) -> int:
        address = self.backend.allocate(stored.memory.size)
        self.backend.write(address, stored.memory)
        return address + stored.first

    def _updated(self, case: Case) -> dict[str, Stored]:
        inputs = {name: case.inputs[at] for name, at in self.fixture.updated.items()}
        return {name: each for name, each in inputs.items() if isinstance(each, Stored)}

    def _restore(self, case: Case) -> None:
        """Undoes all updates in place. Timing does without, and so runs on what earlier runs have left."""
        for stored in self._updated(case).values():
            self.backend.write(self._copies[id(stored)] - stored.first, stored.memory)

    def _timed(self, run: Callable[..., None], launches: slice) -> Callable[[], None]:
        """An index that is updated again and again may leave its range, which does a kernel no harm."""

        def forgiving() -> None:
            with suppress(IndexOutOfRange):
                run(launches)

        return forgiving if self.fixture.updated else partial(run, launches)

    def _reserve(self, recipes: Sequence[Recipe]) -> None:
        if (needed := max(recipe.workspace_bytes for recipe in recipes)) > self._workspace_bytes:
            larger = self.backend.allocate(needed)
            self.backend.free(self._workspace)
            self._workspace, self._workspace_bytes = larger, needed

    def measure(self, trial: Trial, best_us: float, stand_in: StandIn) -> tuple[float, bool]:
        """The time, and whether the trial was checked, as it always is if it beats `best_us`. Raises WrongAnswer."""
        self._reserve([trial.recipe])
        with self._loaded(trial.recipe) as run:
            self._timed(run, slice(trial.timed.start))()
            once_us = self.backend.once_us(timed := self._timed(run, trial.timed))
            if once_us < _BRIEF_US:  # a first launch, or a busy host, can add milliseconds
                once_us = min(once_us, self.backend.once_us(timed))
            if once_us > _HOPELESS * best_us + _BRIEF_US / 10:
                return once_us, False
            with self.backend.timer(timed, once_us) as timer:
                time_us = statistics.median(timer() for _ in range(3 if once_us < _BRIEF_US else 1))
        now = time.monotonic()
        if time_us > best_us and self._checking_s > _CHECKING_START_S + _CHECKING_SHARE * (now - self._opened):
            return time_us, False
        self.check(trial.recipe, stand_in)
        self._checking_s += time.monotonic() - now
        return time_us, True

    def compare(self, trials: Sequence[Trial]) -> list[float]:
        self._reserve([trial.recipe for trial in trials])
        with ExitStack() as stack:
            return in_turn([self._timer(stack, trial) for trial in trials])

    def profile(self, recipe: Recipe, stops: Sequence[int]) -> list[float]:
        """The time of the launches before each stop. One launch alone could meet stale counters and offsets."""
        self._reserve([recipe])
        with self._loaded(recipe) as run, ExitStack() as stack:
            run()
            self.backend.wait()
            parts = [self._timed(run, slice(stop)) for stop in stops]
            return in_turn([stack.enter_context(self.backend.timer(x, self.backend.once_us(x))) for x in parts])

    def _timer(self, stack: ExitStack, trial: Trial) -> Timer:
        run = stack.enter_context(self._loaded(trial.recipe))
        self._timed(run, slice(None))()
        timed = self._timed(run, trial.timed)
        return stack.enter_context(self.backend.timer(timed, self.backend.once_us(timed)))

    def stand_in(self, default: Recipe) -> StandIn:
        """The default's results, for the cases with no reference.

        A random mask can expose indices that the caller's hides, in elements that the reference did not sample.
        """
        self._reserve([default])
        found: dict[int, Mapping[str, Estimate] | None] = {}
        for number, case in enumerate(self.fixture.cases):
            try:
                with self._loaded(default, case) as run:
                    self._restore(case)
                    run()
                    sample = {
                        name: np.array(evaluator.take(self._result(name, case), at)) for name, at in case.wanted.items()
                    }
            except IndexOutOfRange:
                if not number:
                    raise
                found[number] = None
            else:
                if case.expected is None:
                    found[number] = {name: loosely(values) for name, values in sample.items()}
        return found

    def check(self, recipe: Recipe, stand_in: StandIn) -> None:
        self._reserve([recipe])
        for number, case in enumerate(self.fixture.cases):
            if not stand_in or number not in stand_in:
                self._check_case(recipe, case)
            elif stand_in[number]:
                self._check_case(recipe, replace(case, expected=stand_in[number]))

    def _check_case(self, recipe: Recipe, case: Case) -> None:
        """An element was never written if it keeps two different poisons in two runs."""
        suspects: dict[str, Array | None] = dict.fromkeys(self.fixture.results)
        with self._loaded(recipe, case) as run:
            for poison in _POISONS:
                self.backend.fill(self._workspace, poison, recipe.workspace_bytes)
                for name, address in self.addresses.items():
                    self.backend.fill(address, poison, self.nbytes[name])
                self._restore(case)
                run()
                suspects = {name: self._inspect(name, poison, case, suspects[name]) for name in suspects}
                suspects = {name: found for name, found in suspects.items() if found is not None and found.size}
                if not suspects:
                    return
        raise WrongAnswer(f"it leaves elements of '{next(iter(suspects))}' unwritten")

    def _result(self, name: str, case: Case) -> Array:
        shape, dtype = self.fixture.results[name]
        if stored := self._updated(case).get(name):
            memory = self.backend.read(self._copies[id(stored)] - stored.first, stored.memory.size)
            return np.ndarray(shape, dtype.numpy, memory, stored.first, stored.strides)
        return self.backend.read(self.addresses[name], self.nbytes[name]).view(dtype.numpy).reshape(shape)

    def _inspect(self, name: str, poison: int, case: Case, among: Array | None) -> Array:
        """Compares the sample, and gives the flat positions that still hold the poison."""
        assert case.expected
        result, selection, want = self._result(name, case), case.wanted[name], case.expected[name]
        got = evaluator.take(result, selection)
        if (wrong := want.mismatches(got)).any():
            at = tuple(np.argwhere(wrong)[0])
            place = ", ".join(str(positions[each]) for positions, each in zip(selection, at, strict=True))
            raise WrongAnswer(f"{name}({place}) is {got[at]}, and should be {want.value[at]}")
        if name in self.fixture.updated:
            return np.zeros(0, np.int64)
        words = result.reshape(-1).view(f"u{result.itemsize}")
        pattern = int.from_bytes(bytes([poison]) * result.itemsize)
        if among is not None:
            return np.asarray(among[words[among] == pattern])
        pieces = range(0, max(words.size, 1), _SCAN_ELEMENTS)
        return np.concatenate([at + np.flatnonzero(words[at : at + _SCAN_ELEMENTS] == pattern) for at in pieces])
