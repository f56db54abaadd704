"""Reading single values the same way from files, flags and keywords. Each raises ValueError with what it expected."""

import contextlib
import math
import re
from collections.abc import Callable
from numbers import Real
from typing import Any

Gpus = tuple[int, ...] | str  # the string is "all"


def whole_number(value: Any, least: int = 0) -> int:
    """Also `1e3`, `1_024` and `"128"`."""
    number = value
    if isinstance(value, str) and re.fullmatch(r"\+?[0-9][0-9_]*(\.[0-9]*)?([eE]\+?[0-9]{1,2})?", value.strip()):
        digits = value.strip().replace("_", "")
        number = int(digits) if digits.isdigit() and len(digits) < 30 else float(digits)
    if isinstance(number, bool) or not isinstance(number, Real) or number < least or not number < 2**64 or number % 1:
        raise ValueError(f"a whole number from {least}")
    return int(number)  # type: ignore[call-overload, no-any-return]


def seconds(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError("a number of seconds above 0")
    return value if type(value) is int else number


def percentage(value: Any) -> int:
    with contextlib.suppress(ValueError):
        if (number := whole_number(value)) <= 100:
            return number
    raise ValueError("a percentage from 0 to 100")


def flag(value: Any) -> bool:
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def setting(value: Any) -> int | str:
    """A knob's value. Names never start with a digit, so text that does is a number."""
    if isinstance(value, bool) or (isinstance(value, str) and not value[:1].isdigit()):
        return value
    if isinstance(value, int) and abs(value) < 2**64:
        return value
    try:
        return whole_number(value)
    except ValueError:
        raise ValueError("a whole number, a name, true or false") from None


def gpus(value: Any) -> Gpus:
    if isinstance(value, str) and value.strip().lower() == "all":
        return "all"
    listed = value if isinstance(value, list | tuple | range) else [value]
    with contextlib.suppress(ValueError):
        if ordinals := tuple(map(whole_number, value.split(",") if isinstance(value, str) else listed)):
            return ordinals
    raise ValueError("GPU numbers such as 0 or 0,1, or 'all'")


TUNER_SETTINGS: dict[str, Callable[[Any], Any]] = {
    "gpus": gpus,
    "budget": seconds,
    "pop_size": lambda value: whole_number(value, 1),
    "generations": lambda value: whole_number(value, 1),
    "threads": lambda value: whole_number(value, 1),
    "seed": whole_number,
    "crossover_rate": percentage,
    "mutation_rate": percentage,
    "number_elites": whole_number,
}
# Tensor Comprehensions' tuner took these as well. None of them has a meaning here.
IGNORED_TUNER_KEYWORDS = "restore_from_proto restore_number proto log_generations logtostderr stderrthreshold".split()
PRECISION_SETTINGS: dict[str, Callable[[Any], Any]] = {"tf32": flag, "fast_math": flag}
