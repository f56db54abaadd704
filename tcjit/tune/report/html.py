"""One HTML page about a tuning run. It has no scripts, and fetches nothing."""

from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources

from tcjit.codegen.schedule import Schedule
from tcjit.options.document import dump
from tcjit.support.files import StrPath, write_atomically
from tcjit.tune.measure.work import float_operations, least_bytes
from tcjit.tune.report.plot import convergence_plot
from tcjit.tune.report.progress import format_counts, format_rate, format_time
from tcjit.tune.task import Outcome, Record, measured_by_device

_BEST_SHOWN = 8


def write_report(path: StrPath, name: str, text: str, outcomes: Sequence[Outcome]) -> None:
    style = resources.files(__package__).joinpath("report.css").read_text()
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Tuning {escape(name)}</title>\n<style>\n{style}</style>",
        _tag("h1", f"Tuning {name}"),
        _tag("pre", text),
        *(line for outcome in outcomes for line in _section(outcome)),
        "</html>\n",
    ]
    write_atomically(path, "\n".join(lines).encode())


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML."""
    body = "".join("\n<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table>\n<tr>" + "".join(_tag("th", head) for head in heads) + f"</tr>{body}\n</table>"


def _section(outcome: Outcome) -> Iterator[str]:
    plan, best = outcome.task.plan, outcome.best
    inputs = ", ".join(f"{name}: {plan.bound.describe(name)}" for name in plan.bound.program.inputs)
    yield _tag("h2", plan.device.name) + _tag("p", inputs)
    if not best.best_us:
        yield _tag("p", "At these sizes there is nothing to compute.")
        return
    yield from _summary(outcome)
    yield _tag("h3", "Convergence") + convergence_plot(outcome)
    yield _tag("p", "The line is the best time so far. Its last step is the final round, and red marks are failures.")
    families = dict.fromkeys([*best.choice, *(record.family for record in outcome.records if record.time_us)])
    for family in families:
        yield _tag("h3", f"Best schedules of {family}" + ("" if family in best.choice else " (not in the winner)"))
        yield _best_schedules([each for each in outcome.records if each.family == family], best.choice.get(family))
    yield _tag("h3", "Failures") + _failures(outcome)
    schedule = dump({"schedule": {name: each.to_nested() for name, each in best.choice.items()}})
    yield _tag("h3", "The winner") + _tag("pre", schedule)
    yield from (_tag("pre", job.source) for job in best.jobs)


def _summary(outcome: Outcome) -> Iterator[str]:
    plan, best = outcome.task.plan, outcome.best
    nbytes, operations = least_bytes(plan.bound), float_operations(plan.bound)
    figures = {
        "default": format_time(best.default_us),
        "best": format_time(best.best_us),
        "speed-up": f"{best.default_us / best.best_us:.2f}x",
        "bandwidth": format_rate(nbytes / best.best_us / 1e3, "B/s"),
        "arithmetic": format_rate(operations / best.best_us / 1e3, "FLOP/s"),
    }
    yield "<dl>" + "".join(f"<div>{_tag('dt', k)}{_tag('dd', v)}</div>" for k, v in figures.items()) + "</dl>"
    counts = format_counts(measured_by_device(outcome.records), " on ")
    resumed = f", after {outcome.resumed} in an earlier run" if outcome.resumed else ""
    ending = ", until it was interrupted" if outcome.is_unfinished else ""
    yield _tag("p", f"Candidates measured in {outcome.seconds:.1f} s{ending}: {counts}{resumed}.")
    yield _tag("p", f"The winner was checked against {outcome.checked_against}.")
    yield _tag("p", f"The rates count {nbytes:,} bytes of inputs and results, and {operations:,} operations.")


def _best_schedules(records: Sequence[Record], winner: Schedule | None) -> str:
    """The first row has every knob, and the others only where they differ from it."""
    timed = [each for each in records if each.time_us]
    shown = sorted(timed, key=lambda each: (each.schedule != winner, each.time_us))[:_BEST_SHOWN]
    rows = []
    for record in shown:
        above = Schedule() if record is shown[0] else shown[0].schedule
        knobs = [pair for pair in record.schedule.items() if pair not in above.items()]
        cells = (escape(".".join(path)) + "=" + _tag("b", _yaml(value)) for path, value in knobs)
        note = " (winner)" if record.schedule == winner else ""
        rows.append([format_time(record.time_us or 0) + note, f"{record.at_s:.1f} s", "  ".join(cells)])
    return _table(["time in the search", "found at", "knobs, and below the first row, those that differ"], rows)


def _yaml(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _failures(outcome: Outcome) -> str:
    details = {record.cause: record.detail for record in outcome.records}
    rows = [[escape(cause), str(count), escape(details[cause])] for cause, count in outcome.failures.items()]
    return _table(["cause", "candidates", "the last message"], rows) if rows else _tag("p", "None.")
