"""The convergence plot, as SVG: the best time so far, over the candidates that were measured."""

import math

from tcjit.tune.report.progress import format_time
from tcjit.tune.task import Outcome

_WIDTH, _HEIGHT = 960, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 940, 16, 300
_HEADROOM = 2  # times the default; slower candidates are left out


def convergence_plot(outcome: Outcome) -> str:
    """A candidate is drawn only if its time is the whole program's, as it is when there is one kernel."""
    history, final = outcome.history, outcome.best
    is_whole = len({record.family for record in outcome.records if record.time_us}) == 1
    dots = [(each.at_s, each.time_us) for each in outcome.records if each.time_us and is_whole]
    slowest_us = max(final.default_us, history[0].best_us)
    dots = [(at_s, time_us) for at_s, time_us in dots if time_us <= _HEADROOM * slowest_us]
    times = [slowest_us, *(each.best_us for each in history), *(time_us for _, time_us in dots)]
    low, high = min(times) * 0.95, max(times) * 1.05

    def x(at_s: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * at_s / outcome.seconds, 1)

    def y(time_us: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (time_us - low) / (high - low), 1)

    def across(time_us: float, kind: str) -> str:
        return f'<line class="{kind}" x1="{_LEFT}" x2="{_RIGHT}" y1="{y(time_us)}" y2="{y(time_us)}"/>'

    def label(text: str, at_x: float, at_y: float, anchor: str) -> str:
        return f'<text x="{at_x}" y="{at_y}" text-anchor="{anchor}">{text}</text>'

    shapes = []
    for tick in _ticks(low, high):
        shapes += [across(tick, "grid"), label(format_time(tick), _LEFT - 8, y(tick) + 4, "end")]
    shapes += [label(f"{tick:g} s", x(tick), _BOTTOM + 26, "middle") for tick in _ticks(0, outcome.seconds)]
    shapes += [f'<circle class="candidate" cx="{x(at_s)}" cy="{y(time_us)}" r="3"/>' for at_s, time_us in dots]
    failed = (x(each.at_s) for each in outcome.records if each.cause)
    shapes += [f'<line class="failure" x1="{at}" x2="{at}" y1="{_BOTTOM}" y2="{_BOTTOM + 8}"/>' for at in failed]
    shapes += [across(final.default_us, "default"), label("default", _LEFT + 4, y(final.default_us) - 6, "start")]
    steps = "".join(f"H{x(each.at_s)}V{y(each.best_us)}" for each in history[1:])
    shapes.append(f'<path class="best" d="M{x(history[0].at_s)} {y(history[0].best_us)}{steps}H{_RIGHT}"/>')
    described = 'role="img" aria-label="The best time so far, against the time spent tuning"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {described}>\n' + "\n".join(shapes) + "\n</svg>"


def _ticks(low: float, high: float) -> list[float]:
    """Three to seven round numbers."""
    unit = 10 ** math.floor(math.log10((high - low) / 7))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= (high - low) / 7)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
