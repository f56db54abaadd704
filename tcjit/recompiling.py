"""Noticing a kernel that keeps compiling for new sizes."""

from collections.abc import Mapping

from tcjit.errors import RecompilationWarning
from tcjit.lang.binding import Bound
from tcjit.messages import warn

_RECOMPILATIONS_TO_WARN = 8


class Recompilations:
    """A new bucket of a dynamic size does not count, and nor does a new device, dtype, layout or schedule."""

    def __init__(self) -> None:
        self._seen: list[Mapping[str, int]] = []

    def note(self, bound: Bound, dynamic: Mapping[str, object]) -> None:
        sizes = {name: size for name, size in bound.sizes.items() if name not in dynamic}
        if len(self._seen) > _RECOMPILATIONS_TO_WARN or sizes in self._seen:
            return
        self._seen.append(sizes)
        if len(self._seen) <= _RECOMPILATIONS_TO_WARN:
            return
        values = {
            name: list(dict.fromkeys(each[name] for each in self._seen if name in each))
            for each in self._seen
            for name in each
        }
        most = max(map(len, values.values()))
        names = [name for name, seen in values.items() if len(seen) == most]
        changing = f"size {names[0]} keeps" if len(names) == 1 else f"sizes {' and '.join(names)} keep"
        warn(
            f"{bound.program.name} has been recompiled {_RECOMPILATIONS_TO_WARN} times, because the"
            f" {changing} changing ({', '.join(map(str, values[names[0]]))});"
            f" define it with dynamic={tuple(names)} to compile once for each power of two",
            RecompilationWarning,
        )
