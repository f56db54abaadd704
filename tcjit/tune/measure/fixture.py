"""The inputs that candidates run on, and what they must give."""

import contextlib
import math
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tcjit.codegen.planner.plan import Plan
from tcjit.errors import IndexOutOfRange
from tcjit.lang.binding import Shape
from tcjit.lang.dtypes import Array, DType
from tcjit.lang.reference import evaluator
from tcjit.lang.reference.rounding import Estimate
from tcjit.support.host_memory import require_host_memory
from tcjit.tune.measure.random_inputs import Stored, blaming_random_inputs, lay_out, random_inputs

UsersInputs = Callable[[Container[str]], dict[str, Array]]  # those of the named ones that have values

_USUAL_TERMS, _MAX_TERMS = 4_000_000, 200_000_000  # for the reference to evaluate
_MIN_S = 2  # that the reference gets, however late it is; compiling the default takes about as long
_PACE_KNOWN_S = 0.5


@dataclass(frozen=True)
class Case:
    """One set of inputs. Cases share the `Stored` objects that they have in common."""

    inputs: Sequence[Stored | int | float]
    wanted: Mapping[str, evaluator.Sample]  # the elements that are compared
    expected: Mapping[str, Estimate] | None  # None if even one element is too much for the reference


@dataclass(frozen=True)
class Fixture:
    """The test data that candidates are timed and checked on."""

    cases: Sequence[Case]  # candidates are timed on the first, and checked on all
    results: Mapping[str, tuple[Shape, DType]]
    updated: Mapping[str, int] = field(default_factory=dict)  # the position among the inputs of some results

    @property
    def has_reference(self) -> bool:
        return any(case.expected is not None for case in self.cases)

    @property
    def needs_stand_in(self) -> bool:
        """Whether the default schedule must run before anything can be checked."""
        return len(self.cases) > 1 or not self.has_reference


def make_fixture(
    plan: Plan,
    users_inputs: UsersInputs,
    seed: int,
    deadline: float = math.inf,
    progress: evaluator.Progress = lambda share: None,
) -> tuple[Fixture, dict[str, Array]]:
    """Also gives the caller's inputs that it kept. `deadline` is for the reference, on the monotonic clock.

    Lengths and masks decide how long a kernel takes, so the timed case has the caller's integers and booleans. But
    people tune on zeros and ones, which hide bugs, so another case keeps only the caller's indices and scalars.
    """
    bound, program, rng = plan.bound, plan.bound.program, np.random.default_rng(seed)
    on_host = program.inputs + (() if plan.device.is_gpu else program.new_results)
    require_host_memory(sum(map(bound.nbytes, on_host)), "the data to tune on")
    kept: dict[str, Array] = {}
    values: dict[str, Array] = {}
    arguments: dict[str, Stored | int | float] = {}

    def use(inputs: Mapping[str, Array]) -> None:
        for name, each in inputs.items():
            values[name], arguments[name] = lay_out(each, plan.variant.layouts.get(name))
            if name in plan.variant.scalars:
                arguments[name] = float(each) if bound.dtype(name).is_float else int(each)

    def keep_too(names: Iterable[str]) -> bool:
        use(more := users_inputs(set(names) - set(kept)))
        kept.update(more)
        return bool(more)

    def case() -> Case:
        return Case(list(arguments.values()), *_expectations(plan, values, rng, deadline, progress))

    kept |= users_inputs(program.index_tensors | plan.variant.scalars | set(program.scalar_sizes))
    use(random_inputs(bound, kept, rng))
    deadline, cases = max(deadline, time.monotonic() + _MIN_S), []
    with contextlib.suppress(IndexOutOfRange):  # other data may decide which reads happen
        cases.append(case())
    try:
        if keep_too(name for name in program.inputs if not bound.dtype(name).is_float) or not cases:
            cases.insert(0, case())
    except IndexOutOfRange:
        has_more = keep_too(program.inputs)
        with blaming_random_inputs(bound, kept):
            if not has_more:
                raise
            cases.insert(0, case())
    results = {name: (bound.shape(name), bound.dtype(name)) for name in program.results}
    return Fixture(cases, results, {name: program.inputs.index(name) for name in program.updated}), kept


class _TooSlow(Exception):
    def __init__(self, share: float) -> None:
        self.share = share  # of the work, that the time left would allow


def _expectations(
    plan: Plan, inputs: Mapping[str, Array], rng: np.random.Generator, deadline: float, progress: evaluator.Progress
) -> tuple[dict[str, evaluator.Sample], dict[str, Estimate] | None]:
    """A sample, and its values. One that would pass the deadline gives way to a smaller one, while that saves work."""

    marks: list[tuple[float, float]] = []  # the pace counts from the first report, since imports come before it

    def watch(done: float) -> None:
        progress(done)
        now = time.monotonic()
        marks[1:] = [(now, done)]
        spent_s, gained, left_s = now - marks[0][0], done - marks[0][1], deadline - now
        if done < 1 and left_s < 0:
            raise _TooSlow(0)
        if done < 1 and spent_s > _PACE_KNOWN_S and spent_s * (1 - done) > 2 * left_s * gained:
            raise _TooSlow(left_s * gained / spent_s)

    wanted, terms = first = evaluator.affordable_sample(plan.bound, _USUAL_TERMS, rng)
    most_terms = float(_MAX_TERMS)
    while terms <= most_terms:
        marks.clear()
        try:
            return wanted, evaluator.estimate(plan.bound, inputs, wanted, plan.tf32, watch)
        except _TooSlow as pace:
            most_terms = terms * pace.share
            wanted, terms = evaluator.affordable_sample(plan.bound, int(min(most_terms / 2, _USUAL_TERMS)), rng)
    return first[0], None


def loosely(values: Array) -> Estimate:
    """What to expect where the default schedule's results stand in for the reference."""
    if values.dtype.kind in "biu":
        return Estimate(values)
    sizes = np.nan_to_num(np.abs(values.astype(np.float64)), posinf=0)
    return Estimate(values, (sizes + sizes.max(initial=0)) * (1e-3 if values.itemsize > 2 else 2e-2))
