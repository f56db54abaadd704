"""How many measurements each search needs to come within 5% of the best, on recorded timings. It needs no GPU.

    python -m benchmarks.tuner.replay

For each seed, every search starts from the same few random points, which count as measurements.
"""

import itertools
import json
import random
import statistics
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from tcjit.codegen.schedule import Knob, Schedule
from tcjit.tune.search.genetic import GeneticSearch, Settings

RECORDINGS = sorted(Path(__file__).with_name("timings").glob("*.json"))
SEEDS, STARTING_POINTS, NEAR = range(20), 4, 1.05


class Recording:
    """Stands in for a family. It has its own knobs, so it outlasts any change to the real ones."""

    def __init__(self, path: Path) -> None:
        data, self.name = json.loads(path.read_text()), path.stem
        self.knobs = [
            Knob(tuple(each["path"]), tuple(each["choices"]), tuple(map(tuple, each["factor_of"])))
            for each in data["knobs"]
        ]
        points = itertools.product(*([(knob.path, choice) for choice in knob.choices] for knob in self.knobs))
        pairs = zip(points, data["times_us"], strict=True)
        self.times_us = {Schedule(dict(point)): time_us for point, time_us in pairs if time_us}
        self.goal_us = NEAR * min(self.times_us.values())

    def repair(self, schedule: Schedule) -> Schedule:
        return schedule

    def shuffled(self, seed: int) -> list[Schedule]:
        return random.Random(seed).sample(list(self.times_us), len(self.times_us))

    def genetic(self, seed: int, at_once: int = 1, uses_surrogate: bool = True) -> Iterator[Schedule]:
        """With `at_once`, a result arrives only after that many more have been proposed, as with parallel compilers."""
        starts, pending = self.shuffled(seed)[:STARTING_POINTS], deque()
        search = GeneticSearch(self, starts, Schedule(), Settings(seed=seed), uses_surrogate)
        while (schedule := next(filter(self.times_us.__contains__, search.untried()), None)) is not None:
            yield schedule
            pending.append(schedule)
            if len(pending) == at_once:
                search.tell(done := pending.popleft(), self.times_us[done])

    def needed(self, search, seeds=SEEDS, **details) -> float:
        """The median over the seeds. A search that gives up counts as having tried everything."""

        def count(seed: int) -> int:
            hits = (at for at, each in enumerate(search(seed, **details), 1) if self.times_us[each] <= self.goal_us)
            return next(hits, len(self.times_us))

        return statistics.median(map(count, seeds))


def main() -> None:
    print("| workload | schedules | within 5% | random | genetic | with the surrogate | the last two, 16 at once |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for space in map(Recording, RECORDINGS):
        near = sum(time_us <= space.goal_us for time_us in space.times_us.values())
        found = [
            f"{space.needed(space.genetic, at_once=at_once, uses_surrogate=uses_surrogate):g}"
            for at_once in (1, 16)
            for uses_surrogate in (False, True)
        ]
        cells = [len(space.times_us), near, f"{space.needed(space.shuffled):g}", *found[:2], ", ".join(found[2:])]
        print(f"| `{space.name}` |", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
