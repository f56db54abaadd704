"""Upstream's mapping options: a tcjit Options with setters, whose values are hints for its schedules."""

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Self

import yaml

from tcjit.compat.switches import ignore
from tcjit.errors import OptionsError
from tcjit.options import options as core

_IGNORED = """useReadOnlyCache unrollCopyShared matchLibraryCalls scheduleFusionStrategy outerScheduleFusionStrategy
    intraTileScheduleFusionStrategy fixParametersBeforeScheduling tileImperfectlyNested outerScheduleAllowSkewing
    outerSchedulePositiveOrthant intraTileScheduleAllowSkewing intraTileSchedulePositiveOrthant privateDepth
    sharedDepth""".split()
_MAX_THREADS = 1024


class Options(core.Options):
    """Mapping options, from a preset's name or what `serialize` gave. Setters change the object, and return it."""

    def __init__(self, preset: str | bytes | None = "naive") -> None:
        super().__init__(None if isinstance(preset, bytes) else preset)
        self.hints: dict[str, Any] = {}
        if isinstance(preset, bytes):
            try:
                name, hints, data = yaml.safe_load(preset)
                self.hints = dict(hints)
            except (yaml.YAMLError, TypeError, ValueError):
                raise OptionsError("these bytes are not options that tcjit serialized") from None
            vars(self).update(vars(core.Options.from_dict(data)), preset=name)

    @classmethod
    def of(cls, options: core.OptionsLike) -> "Options":
        if isinstance(options, cls):
            return options
        made = cls()
        vars(made).update(vars(core.Options().updated_with(core.as_options(options))))
        return made

    def mapToThreads(self, *shape: Any) -> Self:
        numbers = _numbers("mapToThreads", shape, least=1, most_count=3)
        if prod(numbers) > _MAX_THREADS:
            raise OptionsError(f"mapToThreads: a block has at most {_MAX_THREADS} threads, not {prod(numbers)}")
        return self._hint("mapToThreads", numbers)

    def mapToBlocks(self, *shape: Any) -> Self:
        return self._hint("mapToBlocks", _numbers("mapToBlocks", shape, least=1, most_count=3))

    def tile(self, *sizes: Any) -> Self:
        return self._hint("tile", _numbers("tile", sizes, least=0))

    def unroll(self, factor: int) -> Self:
        return self._hint("unroll", _numbers("unroll", [factor], least=0, most_count=1)[0])

    def useSharedMemory(self, on: bool) -> Self:
        return self._hint("useSharedMemory", bool(on))

    def maxSharedMemory(self, size: int) -> Self:
        return self._hint("maxSharedMemory", _numbers("maxSharedMemory", [size], least=0, most_count=1)[0])

    def usePrivateMemory(self, on: bool) -> Self:
        return self._hint("usePrivateMemory", bool(on))

    def _hint(self, name: str, value: Any) -> Self:
        self.hints[name] = value
        return self

    def __getattr__(self, name: str) -> Callable[..., "Options"]:
        if name not in _IGNORED:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

        def setter(*_values: Any) -> "Options":
            ignore(name)
            return self

        return setter

    def serialize(self) -> bytes:
        return yaml.safe_dump([self.preset, self.hints, self.to_dict()], sort_keys=False).encode()

    serializeToProtobuf = serialize

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and self.hints == getattr(other, "hints", {})

    def __str__(self) -> str:
        calls = "".join(f".{name}({value})" for name, value in self.hints.items())
        return f"# {type(self).__name__}({self.preset!r}){calls}\n{super().__str__()}"


MappingOptions = Options


def _numbers(setter: str, given: Sequence[Any], least: int, most_count: int | None = None) -> list[int]:
    """Scripts pass a list, or the numbers one by one."""
    values = given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given
    are_whole = all(hasattr(each, "__index__") and each >= least for each in values)
    if not are_whole or (most_count and not 1 <= len(values) <= most_count):
        count = {None: "whole numbers", 1: "a whole number"}.get(most_count, f"1 to {most_count} whole numbers")
        raise OptionsError(f"{setter} takes {count} from {least}, not {list(values)}")
    return list(map(operator.index, values))
