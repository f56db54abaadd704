"""Choosing a plan's schedules: what the user pinned, then what tuning found, then the cost model's favourite."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from math import inf

from tcjit.codegen.cost.gpu import issuing_us
from tcjit.codegen.families.defaults import check_knobs, default_schedule, seed_estimates_us
from tcjit.codegen.families.fused.family import FusedFamily
from tcjit.codegen.planner.plan import Plan
from tcjit.codegen.planner.regions import Alternative, Region, comparable
from tcjit.codegen.schedule import NAME, Choice, Family, Knob, Path, Schedule, Setting
from tcjit.errors import ScheduleError
from tcjit.support.messages import suggest

SWITCHES = ("fuse", "tensor_cores", "recompute")  # they choose among alternatives, and are no family's knobs


class Pins:
    """The user's settings, read against a plan. `stale` has the kernels whose pins are for another grouping."""

    def __init__(self, plan: Plan, settings: Mapping[Path, Setting]) -> None:
        self.plan, self.knobs, self.stale = plan, dict[str, Schedule](), set[str]()
        self._switches: dict[str, bool] = {}
        for path, value in settings.items():
            if path[0] not in SWITCHES or path[1:]:
                name, knob = self._owner(path)
                self.knobs[name] = self.knobs.get(name, Schedule()) | {knob: value}
            elif isinstance(value, bool):
                self._switches[path[0]] = value
            else:
                raise ScheduleError(f"'{path[0]}' must be true or false, not {value!r}")
        for name, knobs in self.knobs.items():
            if name not in plan.families or any(self._is_for_others(name, *pin) for pin in knobs.items()):
                self.stale.add(name)
            else:
                check_knobs(plan.families[name], knobs)
        self.knobs = {name: knobs for name, knobs in self.knobs.items() if name not in self.stale}

    def of(self, family: Family) -> Schedule:
        return self.knobs.get(family.name, Schedule())

    def _owner(self, path: Path) -> tuple[str, Path]:
        """The family that a pin is for, and its knob. A program of one kernel needs no name for it."""
        families, program = self.plan.families, self.plan.bound.program
        is_kernel = path[0] in families or set() < set(NAME.findall(path[0])) <= program.tensors.keys() - program.inputs
        if singles := self._single_kernels:
            for depth in (None, 1):  # the knob itself, or else one that makes for a useful error
                for family in reversed(singles):
                    has_knob = any(knob.path[:depth] == path[:depth] for knob in family.knobs)
                    if has_knob and (depth is None or path[0] not in families):
                        return family.name, path
            if not is_kernel:
                knobs = {".".join(knob.path): each.name for each in singles for knob in each.knobs}
                return knobs[get_close_matches(".".join(path), knobs, 1, 0)[0]] if knobs else singles[0].name, path
        if not is_kernel:
            hint = suggest(path[0], families) or f"put knobs under one of {', '.join(families)}"
            raise ScheduleError(f"the schedule names '{path[0]}', which is not one of this program's kernels; {hint}")
        return path[0], path[1:]

    @property
    def _single_kernels(self) -> list[Family]:
        """Those that are the whole program, if that is one kernel without any fusing."""
        regions = self.plan.regions
        whole = [each for each in regions[0].alternatives if len(each.families) == 1] if len(regions) == 1 else []
        return [each.families[0] for each in whole] if any(not each.is_fused for each in whole) else []

    def _is_for_others(self, name: str, path: Path, value: Setting) -> bool:
        """Whether a pin is wrong only in naming an axis or a tensor that another of the program's kernels has."""
        knobs, words, program = self.plan.families[name].knobs, (*path, value), self.plan.bound.program
        if self._single_kernels or any(knob.path == path and knob.accepts(value) for knob in knobs):
            return False
        own = {*program.tensors, *(index for statement in program.statements for index in statement.ranges)}

        def fits(knob: Knob) -> bool:
            keys = (key == words[at] for at, key in enumerate(knob.path) if at not in knob.named)
            names = {each for at in knob.named if (word := words[at]) for each in NAME.findall(str(word)) or [""]}
            return all(keys) and set() < names <= own and (len(path) in knob.named or knob.accepts(value))

        return any(fits(knob) for knob in knobs if len(knob.path) == len(path))

    def _allowed(self, region: Region) -> list[Alternative]:
        return region.allowed(self.knobs, self._switches.get("fuse"), self._switches.get("tensor_cores"))

    def alternatives(self, region: Region) -> list[Sequence[Family]]:
        """Those that the pins allow, and that are worth comparing."""
        return [each.families for each in comparable(self._allowed(region))]

    def _rivals(self, offered: Sequence[Alternative]) -> list[Alternative]:
        """Where none of those worth comparing keeps to the device's limits, the next best do."""
        rivals = comparable(offered)
        if (rest := [each for each in offered if each not in rivals]) and not any(map(self._can_run, rivals)):
            return [each for each in self._rivals(rest) if self._can_run(each)] or rivals
        return rivals

    def _can_run(self, alternative: Alternative) -> bool:
        try:
            return all(seed_estimates_us(family, self.of(family)) for family in alternative.families)
        except ScheduleError:
            return False

    def choose(self, winners: Mapping[str, Schedule] | None = None) -> Choice:
        """The winners, wherever they fit this variant and the pins, and otherwise the model's favourite."""
        chosen = (self.reused(region, winners or {}) or self._default(region) for region in self.plan.regions)
        return {name: schedule for choice in chosen for name, schedule in choice.items()}

    def reused(self, region: Region, winners: Mapping[str, Schedule]) -> Choice:
        """The winners for a region, or nothing if they do not fit."""
        return next(filter(None, (self._reuse(each.families, winners) for each in self._allowed(region))), {})

    def _reuse(self, families: Sequence[Family], winners: Mapping[str, Schedule]) -> Choice | None:
        choice = Choice()
        for family in families:
            winner, knobs = winners.get(family.name), {knob.path: knob for knob in family.knobs}
            # Other strides can merge other axes, and then the winner's tiles mean nothing here.
            if winner is None or any(knob.factor_of and path not in winner for path, knob in knobs.items()):
                return None
            valid = {path: value for path, value in winner.items() if path in knobs and knobs[path].accepts(value)}
            choice[family.name] = family.repair(Schedule(valid) | self.of(family))
            try:
                family.lower(choice[family.name])
            except ScheduleError:
                return None
        return choice

    def _default(self, region: Region) -> Choice:
        best, least_us, alternatives = None, inf, self._rivals(self._allowed(region))
        for each in alternatives:
            choice, time_us = Choice(), 0.0
            if best is not None and self._is_slower(each, least_us):
                continue
            try:
                for family in each.families:
                    choice[family.name] = default_schedule(family, self.of(family))
                    time_us += seed_estimates_us(family, self.of(family))[choice[family.name]]
                    if best is not None and time_us >= least_us:
                        break  # it has lost, whatever its other kernels take
                else:
                    best, least_us = choice, time_us
            except ScheduleError:
                if best is None and each is alternatives[-1]:
                    raise
        assert best is not None
        return best

    def _is_slower(self, alternative: Alternative, time_us: float) -> bool:
        """Whether that shows before all its seeds are ranked."""
        if self.plan.device.is_gpu and issuing_us(alternative.least_instructions, self.plan.device) > time_us:
            return True
        fused = (each for each in alternative.families if isinstance(each, FusedFamily) and not self.of(each))
        return any(each.is_slower_than(time_us) for each in fused)
