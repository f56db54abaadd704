"""Which schedules a call gets, given its options and all that tuning has found."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, prod
from pathlib import Path

from tcjit.codegen.cost.gpu import estimate_us
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.prepared import unprepared
from tcjit.codegen.families.tensor.family import TensorCoreFamily
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.planner.pins import Pins
from tcjit.codegen.planner.plan import Plan, make_plan, storage_limit
from tcjit.codegen.planner.variant import Variant
from tcjit.codegen.schedule import Choice, Schedule
from tcjit.errors import ScheduleError
from tcjit.lang.binding import Bound
from tcjit.lang.syntax import Function
from tcjit.options import store
from tcjit.options.options import Options
from tcjit.options.winners import Problem, Winner, merged
from tcjit.runtime.binaries.build import remembered_choice

_BORROWING_STRETCH = 2  # the most that any extent may differ from those that a winner was tuned for
_MAX_NEARBY = 6
_GAIN_WORTH_TUNING = 1.5


@dataclass(frozen=True)
class Selection:
    """A call's merged options, and the lookup of the pins and the winners that apply to a plan."""

    function: Function
    options: Options  # the kernel's, updated with its own tuning and then with the call's

    @property
    def pins(self) -> Schedule:
        return Schedule.from_nested(self.options.schedule)

    @property
    def fast_math(self) -> bool:
        return self.options.precision.get("fast_math", False)

    @property
    def store_path(self) -> Path:
        return store.path_of(self.function.identity[0], self.pins)

    def read_pins(self, plan: Plan) -> Pins:
        """Knobs depend on the program, so a file's mistakes in them come to light only now."""
        for path, value in self.pins.items():
            try:
                Pins(plan, {path: value})
            except ScheduleError as mistake:
                raise ScheduleError(str(self.options.origin.error(("schedule", *path), str(mistake)))) from None
        return Pins(plan, self.pins)

    def plan(self, bound: Bound, variant: Variant, device: DeviceModel, follows_winner: bool = True) -> Plan:
        """Unless `recompute` is pinned, a gradient stores its temporaries where the pins or the winner name them."""
        recompute = self.pins.get(("recompute",))
        limit = storage_limit(bound, None if recompute is None else bool(recompute))
        plan = make_plan(bound, variant, device, self.tf32, limit)
        if recompute is not None or limit is None or self._fits(plan, follows_winner):
            return plan
        storing = make_plan(bound, variant, device, self.tf32)
        return storing if self._fits(storing, follows_winner) else plan

    def _fits(self, plan: Plan, with_winner: bool) -> bool:
        try:
            return not Pins(plan, self.pins).stale and not (with_winner and self._winner_misfit(plan))
        except ScheduleError:
            return False

    def problem(self, plan: Plan) -> Problem:
        inputs = tuple(map(plan.bound.describe, plan.bound.program.inputs))
        precision = tuple(sorted(switch for switch, is_on in self.options.precision.items() if is_on))
        return Problem(self.function.identity[0], inputs, precision, plan.device.target, plan.device.name)

    @property
    def tf32(self) -> bool:
        return self.options.precision.get("tf32", False)

    def _relatives(self, plan: Plan, most_stretch: float) -> list[Winner]:
        """Winners on any device, at sizes within a factor of these: the nearest first, then the most authoritative."""
        if self.options.preset == "default":
            return []
        wanted = self.problem(plan)
        paths = dict.fromkeys([self.store_path, store.path_of(wanted.program)])
        known = [*reversed(self.options.tuned), *(each for path in paths for each in store.winners_in(path))]
        near = [
            (prod(stretches), each)
            for each in known
            if (stretches := wanted.stretches(each.problem)) is not None and max(stretches, default=1) <= most_stretch
        ]
        return [each for _, each in sorted(near, key=lambda pair: pair[0])]

    def winners(self, plan: Plan) -> Sequence[Winner]:
        """The winners that these sizes could use, on any device."""
        return self._relatives(plan, _BORROWING_STRETCH)

    def winner(self, plan: Plan) -> Winner | None:
        """This device's own, or else one from a file that the user gave, for another device of its kind.

        One for these very sizes comes before any that would be borrowed.
        """
        wanted = self.problem(plan)
        usable = [
            each
            for each in self.winners(plan)
            if each.problem.target == wanted.target
            and (each.problem.device == wanted.device or each in self.options.tuned)
        ]
        return min(
            usable,
            key=lambda each: (each.problem.inputs != wanted.inputs, each.problem.device != wanted.device),
            default=None,
        )

    def choice_of(self, winner: Winner, plan: Plan) -> Choice:
        return winner.choice_for(self.function.identity[1], plan.families)

    def tuned_choice(self, plan: Plan) -> Choice:
        winner = self.winner(plan)
        return self.choice_of(winner, plan) if winner else {}

    def nearby_choices(self, plan: Plan) -> list[Choice]:
        """For a search to start from. A poor one costs only a measurement, so they may come from further away."""
        alike = [each for each in self._relatives(plan, inf) if each.problem.target == plan.device.target]
        return [self.choice_of(each, plan) for each in merged(alike)[:_MAX_NEARBY]]

    def _winner_misfit(self, plan: Plan) -> str | None:
        tuned = self.tuned_choice(plan)
        if lacking := [name for name in tuned if name not in plan.families]:
            return f"was tuned with kernels that it does not have here ({', '.join(lacking)})"
        is_covered = not tuned or all(each.name in tuned for each in plan.in_use(tuned))
        return None if is_covered else "has kernels here that it was not tuned with"

    def misfit(self, pins: Pins) -> str | None:
        """What to tell the user if the pins or the winner are for other kernels than the plan has."""
        if pins.stale:
            stale = f"has pins for {', '.join(sorted(pins.stale))} that fit none of its kernels here"
            return f"{stale} ({', '.join(pins.plan.families)}), so they are passed over: pin or tune it again"
        problem = self._winner_misfit(pins.plan)
        return problem and f"{problem}, so default schedules stand in: tune it again"

    def outdated(self, pins: Pins, kernels: Sequence[DeviceKernel]) -> str | None:
        """What to tell the user if a winner's `kernels` do without tensor cores, and the default gains much by them."""
        plan, winner = pins.plan, self.winner(pins.plan)
        rivals = (unprepared(x) for region in plan.regions for own in pins.alternatives(region) for x in own)
        if (
            not winner
            or any(each.own_demand for each in kernels)
            or not any(isinstance(x, TensorCoreFamily) for x in rivals)
        ):
            return None
        default = plan.lower(remembered_choice(plan, self.pins, pins.choose))
        tuned_us = winner.best_us if winner.problem == self.problem(plan) else estimate_us(kernels, plan.device)
        gain = tuned_us / estimate_us(default, plan.device)
        if gain < _GAIN_WORTH_TUNING or not any(each.own_demand for each in default):
            return None
        return f"was tuned without the tensor cores, which should be about {gain:.1f} times as fast: tune it again"

    def other_device(self, plan: Plan) -> str | None:
        """What to tell the user if the tuning was done elsewhere."""
        winners, used = self.winners(plan), self.winner(plan)
        if winners and not plan.device.is_gpu and all(winner.problem.target == "cuda" for winner in winners):
            return "was tuned on a GPU, but this call runs on the CPU: pass device='cuda', or GPU arrays"
        if used and used.problem.device != plan.device.name:
            return f"was tuned on {used.problem.device}; tune it again to get the most from {plan.device.name}"
        return None

    def choice(self, pins: Pins) -> Choice:
        tuned = self.tuned_choice(pins.plan)
        return pins.choose(tuned) if tuned else remembered_choice(pins.plan, self.pins, pins.choose)
