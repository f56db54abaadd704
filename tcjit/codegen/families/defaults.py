"""Choosing a schedule without running anything."""

from collections.abc import Mapping
from functools import lru_cache

from tcjit.codegen.cost.gpu import estimate_us
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.schedule import Family, Schedule
from tcjit.errors import ScheduleError
from tcjit.support.messages import suggest

_NO_PINS = Schedule()


def ranked_seeds(family: Family, pins: Schedule = _NO_PINS) -> list[Schedule]:
    """The family's legal seeds with `pins` applied, the most promising first."""
    estimates = seed_estimates_us(family, pins)
    return sorted(estimates, key=estimates.__getitem__)


def default_schedule(family: Family, pins: Schedule = _NO_PINS) -> Schedule:
    return ranked_seeds(family, pins)[0]


@lru_cache(maxsize=128)  # the tuner asks for what the default has just ranked
def seed_estimates_us(family: Family, pins: Schedule) -> Mapping[Schedule, float]:
    check_knobs(family, pins)
    seeds = [*family.seeds(), _NO_PINS] if pins else family.seeds()
    estimates, reason = dict[Schedule, float](), ""
    # Seeds share their small kernels. Each is kept here, so that its id stays its own.
    costed: dict[int, tuple[float, DeviceKernel]] = {}
    for schedule in dict.fromkeys(family.repair(seed | pins) for seed in seeds):
        try:
            kernels = family.lower(schedule)
        except ScheduleError as failure:
            reason = str(failure)
        else:
            costed |= {id(x): (estimate_us([x], family.device), x) for x in kernels if id(x) not in costed}
            estimates[schedule] = sum(costed[id(each)][0] for each in kernels)
    if not estimates:
        raise ScheduleError(f"the schedule of '{family.name}' cannot run on {family.device.name}: {reason}")
    # A seed's other knobs may force a change of a pin, where another seed's would not.
    changes = {each: sum(each.get(path, value) != value for path, value in pins.items()) for each in estimates}
    fewest = min(changes.values())
    return {each: time_us for each, time_us in estimates.items() if changes[each] == fewest}


def check_knobs(family: Family, settings: Schedule) -> None:
    knobs = {".".join(knob.path): knob for knob in family.knobs}
    for path, value in settings.items():
        name = ".".join(path)
        if name not in knobs:
            hint = suggest(name, knobs) or f"its knobs are {', '.join(knobs) or 'none'}"
            raise ScheduleError(f"the schedule of '{family.name}' on {family.device.name} has no knob '{name}'; {hint}")
        knob = knobs[name]
        if not knob.accepts(value):
            allowed = f"a whole number from {knob.choices[0]}" if knob.is_number else f"one of {list(knob.choices)}"
            raise ScheduleError(f"'{name}' in the schedule of '{family.name}' must be {allowed}, not {value!r}")
