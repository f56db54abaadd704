"""A candidate that gives a wrong answer is a bug in tcjit, and leaves the files that reproduce it."""

from tcjit.codegen.plan import Choice
from tcjit.errors import FileError, TuningWarning
from tcjit.files import write_atomically
from tcjit.messages import warn
from tcjit.options.document import dump
from tcjit.runtime import cache
from tcjit.tune.lab import Task


def report_wrong_answer(task: Task, choice: Choice, detail: str) -> None:
    plan, bound = task.plan, task.plan.bound
    inputs = ", ".join(f"{name}={bound.describe(name)}" for name in bound.program.inputs)
    notes = [detail, f"device: {plan.device.name}", f"inputs: {inputs}", *task.text.splitlines()]
    options = {
        "sizes": dict(bound.sizes),
        "precision": {"fast_math": task.fast_math},
        "schedule": {name: schedule.to_nested() for name, schedule in choice.items()},
    }
    text = "".join(f"# {note}\n" for note in notes) + dump(options)
    path = cache.root() / "bugs" / f"{cache.key_of(text)[:12]}.yaml"
    try:
        write_atomically(path, text.encode())
        where = f"these options reproduce it: {path}"
    except FileError:
        where = f"these options reproduce it:\n{text}"
    warn(f"a candidate was discarded because {detail}. That is a bug in tcjit; {where}", TuningWarning)
