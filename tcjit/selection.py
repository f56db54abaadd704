"""Which schedules a call gets, given its options and all that tuning has found."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, prod
from pathlib import Path

from tcjit.codegen.plan import Choice, Plan
from tcjit.codegen.schedule import Schedule
from tcjit.errors import ScheduleError
from tcjit.lang.syntax import Function
from tcjit.options import store
from tcjit.options.options import Options
from tcjit.options.winners import Problem, Winner, merged
from tcjit.runtime.compiler import remembered_choice

_BORROWING_STRETCH = 2  # the most that any extent may differ from those that a winner was tuned for
_MOST_NEARBY = 6


@dataclass(frozen=True)
class Selection:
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

    def check_pins(self, plan: Plan) -> None:
        """Knobs depend on the program, so a file's mistakes in them come to light only now."""
        for path, value in self.pins.items():
            try:
                plan.read_pins(Schedule({path: value}))
            except ScheduleError as mistake:
                raise ScheduleError(str(self.options.origin.error(("schedule", *path), str(mistake)))) from None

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
        """Those that these sizes could use, on any device."""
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

    def tuned_choice(self, plan: Plan) -> Choice:
        winner = self.winner(plan)
        return winner.choice_for(self.function.identity[1]) if winner else {}

    def nearby_choices(self, plan: Plan) -> list[Choice]:
        """For a search to start from. A poor one costs only a measurement, so they may come from further away."""
        alike = [each for each in self._relatives(plan, inf) if each.problem.target == plan.device.target]
        return [each.choice_for(self.function.identity[1]) for each in merged(alike)[:_MOST_NEARBY]]

    def fitted(self, plan: Plan) -> Plan:
        return plan.fitted(self.pins, self.tuned_choice(plan))

    def misfit(self, plan: Plan) -> str | None:
        """What to tell the user if the winner is for other kernels than the plan has."""
        tuned = self.tuned_choice(plan)
        if lacking := [name for name in tuned if name not in plan.families]:
            problem = f"was tuned with kernels that it does not have here ({', '.join(lacking)})"
        elif tuned and not plan.is_covered_by(tuned):
            problem = "has kernels here that it was not tuned with"
        else:
            return None
        return f"{problem}, so default schedules stand in: tune it again"

    def other_device(self, plan: Plan) -> str | None:
        """What to tell the user if the tuning was done elsewhere."""
        winners, used = self.winners(plan), self.winner(plan)
        if winners and not plan.device.is_gpu and all(winner.problem.target == "cuda" for winner in winners):
            return "was tuned on a GPU, but this call runs on the CPU: pass device='cuda', or GPU arrays"
        if used and used.problem.device != plan.device.name:
            return f"was tuned on {used.problem.device}; tune it again to get the most from {plan.device.name}"
        return None

    def choice(self, plan: Plan) -> Choice:
        self.check_pins(plan)
        if tuned := self.tuned_choice(plan):
            return plan.choose(self.pins, tuned)
        return remembered_choice(plan, self.pins, lambda: plan.choose(self.pins))
