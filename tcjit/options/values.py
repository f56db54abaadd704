"""Reading single values the same way from files, flags and keywords. Each raises ValueError with what it expected."""

import math
import re
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

Gpus = tuple[int, ...] | str  # the string is "all"


def whole_number(value: Any, least: int = 0) -> int:
    """Also `1e3`, `1_024` and `"128"`."""
    number = value
    if isinstance(value, str) and re.fullmatch(r"\+?[0-9][0-9_]*(\.[0-9]*)?([eE]\+?[0-9]{1,2})?", value.strip()):
        digits = value.strip().replace("_", "")
        number = int(digits) if digits.isdigit() and len(digits) < 30 else float(digits)
    if isinstance(number, bool) or not isinstance(number, Real) or not least <= float(number) < 2**64 or number % 1:
        raise ValueError(f"a whole number from {least}")
    return int(number)  # type: ignore[call-overload, no-any-return]


def seconds(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError("a number of seconds above 0")
    return value if type(value) is int else number


def percentage(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= 100:
        raise ValueError("a percentage from 0 to 100")
    return int(value)


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def gpus(value: Any) -> Gpus:
    if isinstance(value, str) and value.strip().lower() == "all":
        return "all"
    parts = (
        value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple | range) else [value]
    )
    try:
        if parts:
            return tuple(whole_number(part) for part in parts)
    except ValueError:
        pass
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
PRECISION_SETTINGS: dict[str, Callable[[Any], Any]] = {"tf32": flag, "fast_math": flag}
