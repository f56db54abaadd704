"""A genetic search over one family's knobs. It is steady-state: each result joins the population as it arrives."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from deap import base, tools

from tcjit.codegen.schedule import Family, Knob, Schedule, Setting
from tcjit.support.forking import child_safe_lock
from tcjit.tune.search.surrogate import Genes, Surrogate

_TOURNAMENT_SIZE = 3
_BROOD, _BROODS = 32, 10  # children to choose from, and how often to try again with more changes
_SEEDS_ALONE = 8  # after this many results, children take turns with the seeds that are left

_global_random = child_safe_lock()


@dataclass(frozen=True)
class Settings:
    budget: float | None = None  # seconds
    generations: int | None = None  # a generation is `pop_size` candidates
    pop_size: int = 24
    crossover_rate: int = 25  # the percentage of children that have two parents
    mutation_rate: int = 3  # for each knob, beside the one change that every child gets
    number_elites: int = 3  # the best few, who are the parents half of the time
    threads: int | None = None
    seed: int = 0
    least_threads: int = 1  # of a GPU candidate's largest launch


class _Time(base.Fitness):  # type: ignore[misc]
    weights = (-1.0,)


class _Individual(list[Setting]):
    def __init__(self, genes: Sequence[Setting], time_us: float) -> None:
        super().__init__(genes)
        self.fitness = _Time((time_us,))


class GeneticSearch:
    def __init__(
        self, family: Family, seeds: Sequence[Schedule], pins: Schedule, settings: Settings, uses_surrogate: bool = True
    ) -> None:
        self.family, self.pins, self.settings = family, pins, settings
        self.knobs = [knob for knob in family.knobs if knob.path not in pins and len(knob.choices) > 1]
        self.times_us: dict[Schedule, float] = {}
        self._seeds = list(dict.fromkeys(seeds))
        self._surrogate = Surrogate(self.knobs) if uses_surrogate else None
        self._timed_genes: dict[Genes, float] = {}
        self._bred: set[Genes] = set()
        self._is_childs_turn = False
        self._proposed: set[Schedule] = set()
        self._population: list[_Individual] = []
        self._random_state = random.Random(settings.seed).getstate()

    def best(self, count: int = 1) -> list[Schedule]:
        return sorted(self.times_us, key=self.times_us.__getitem__)[:count]

    @property
    def best_us(self) -> float:
        return min(self.times_us.values(), default=math.inf)

    def fits(self, schedule: Schedule) -> bool:
        """Whether a schedule from elsewhere is one of this family's."""
        knobs = self.family.knobs
        return len(schedule) == len(knobs) and all(k.path in schedule and k.accepts(schedule[k.path]) for k in knobs)

    def reserve(self, schedule: Schedule) -> None:
        """It will not be proposed."""
        self._proposed.add(schedule)

    def tell(self, schedule: Schedule, time_us: float | None) -> None:
        """A schedule that failed has no time. A later result replaces an earlier one."""
        self.reserve(schedule)
        self.times_us.pop(schedule, None)
        genes = self._genes(schedule)
        self._population = [each for each in self._population if each != genes]
        if time_us is not None:
            self.times_us[schedule] = self._timed_genes[tuple(genes)] = time_us
            self._population = tools.selBest([*self._population, _Individual(genes, time_us)], self.settings.pop_size)

    def untried(self) -> Iterator[Schedule]:
        """Seeds and children, for the caller to take the first that will do. None is ever offered again."""
        self._is_childs_turn = len(self.times_us) >= _SEEDS_ALONE and not self._is_childs_turn
        order = (self._children(), iter(self._seeds))
        for schedule in itertools.chain(*(order if self._is_childs_turn else order[::-1])):
            if schedule not in self._proposed:
                self.reserve(schedule)
                yield schedule

    def _children(self) -> Iterator[Schedule]:
        for attempt in range(_BROODS if self.knobs else 0):
            with self._own_random_stream():
                brood = [self._child(changes=1 + attempt) for _ in range(_BROOD)]
            brood = [genes for genes in dict.fromkeys(brood) if genes not in self._bred]
            for genes in self._surrogate.ranked(brood, self._timed_genes) if self._surrogate else brood:
                self._bred.add(genes)
                settings = {knob.path: gene for knob, gene in zip(self.knobs, genes, strict=True)}
                yield self.family.repair(self._seeds[0] | settings | self.pins)

    @contextmanager
    def _own_random_stream(self) -> Iterator[None]:
        """DEAP draws on the global generator, which belongs to the user."""
        with _global_random:
            users = random.getstate()
            random.setstate(self._random_state)
            try:
                yield
            finally:
                self._random_state = random.getstate()
                random.setstate(users)

    def _genes(self, schedule: Schedule) -> list[Setting]:
        return [schedule[knob.path] for knob in self.knobs]

    def _parent(self) -> list[Setting]:
        if not self._population:
            return self._genes(random.choice(self._seeds[:3]))
        elites = self._population[: min(self.settings.number_elites, max(self.settings.pop_size // 2, 1))]
        if elites and random.random() < 0.5:
            return list(tools.selTournament(elites, 1, 2)[0])
        return list(tools.selTournament(self._population, 1, _TOURNAMENT_SIZE)[0])

    def _child(self, changes: int) -> Genes:
        genes: Any = self._parent()
        if random.random() * 100 < self.settings.crossover_rate:
            genes, _ = tools.cxUniform(genes, self._parent(), 0.5)
        for _ in range(changes + (random.random() < 0.3)):
            self._mutate(genes, random.randrange(len(genes)))
        for at in range(len(genes)):
            if random.random() * 100 < self.settings.mutation_rate:
                self._mutate(genes, at)
        return tuple(genes)

    def _mutate(self, genes: list[Setting], at: int) -> None:
        knob, old = self.knobs[at], genes[at]
        if not knob.is_number or not knob.factor_of:
            near = (
                sorted(knob.choices, key=lambda each: abs(int(each) - int(old)))[:4] if knob.is_number else knob.choices
            )
            genes[at] = random.choice([each for each in near if each != old] or [old])
            return
        genes[at] = _scaled(knob, int(old), random.choice((0.5, 0.5, 0.75, 1.4, 2, 2, 4)))
        # Half of the time, a related knob makes up for the change, so that the tile or the block keeps its size.
        quantity, growth = random.choice(knob.factor_of), int(genes[at]) / int(old)
        related = [
            other
            for other, each in enumerate(self.knobs)
            if other != at and quantity in each.factor_of and (growth < 1 or genes[other] != 1)
        ]
        if related and random.random() < 0.5:
            other = random.choice(related)
            genes[other] = _scaled(self.knobs[other], int(genes[other]), 1 / growth)


def _scaled(knob: Knob, value: int, factor: float) -> int:
    """The choice, other than `value` itself, that is nearest to `value * factor`."""
    others = [int(each) for each in knob.choices if each != value]
    return min(others, key=lambda each: abs(math.log(each / (value * factor))))
