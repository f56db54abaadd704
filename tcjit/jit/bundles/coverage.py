"""Choosing the sizes to compile at, so that the builds together serve whole ranges."""

from collections.abc import Callable, Mapping, Sequence

from tcjit.codegen.translate.sizes import Guards, hold_at
from tcjit.errors import OptionsError
from tcjit.lang.sizes import Size

Box = Mapping[str, range]
Interval = tuple[int, int]

_MAX_BOXES = 50_000


def cover(box: Box, excesses: Sequence[Size], build_at: Callable[[dict[str, int]], Guards]) -> None:
    """Builds until every point of the box meets the guards of some build, unless it has an excess above 0.

    A box is halved until interval arithmetic decides that for all of its points at once.
    """
    built: list[Guards] = []
    boxes = [box]
    for _ in range(_MAX_BOXES):
        if not boxes:
            return
        box = boxes.pop()
        corner = {name: span[-1] for name, span in box.items()}
        if broken := [each - 1 for each in excesses if each.evaluate(corner) > 0]:
            doubtful = min(([] if _interval(each, box)[0] >= 0 else [each] for each in broken), key=len)
        else:
            if (guards := next((each for each in reversed(built) if hold_at(each, corner)), None)) is None:
                built.append(guards := build_at(corner))
            doubtful = [each for each, answer in guards.items() if not _is_certain(each, answer, box)]
        if names := [name for name in box if len(box[name]) > 1 and any(name in each.names for each in doubtful)]:
            name = max(names, key=lambda name: len(box[name]))
            span, half = box[name], len(box[name]) // 2
            boxes += [{**box, name: span[:half]}, {**box, name: span[half:]}]
    raise OptionsError(f"the program's forms cut these ranges into over {_MAX_BOXES:,} parts, the limit; narrow them")


def _is_certain(guard: Size, answer: bool, box: Box) -> bool:
    lowest, highest = _interval(guard, box)
    return lowest >= 0 if answer else highest < 0


def _interval(size: Size, box: Box) -> Interval:
    return size.fold(lambda leaf: (box[leaf][0], box[leaf][-1]) if isinstance(leaf, str) else (leaf, leaf), _apply)


def _apply(operation: str, left: Interval, right: Interval) -> Interval:
    if operation == "mod" and right[0] > 0:
        is_in_one_period = right[0] == right[1] and left[0] // right[0] == left[1] // right[0]
        return (left[0] % right[0], left[1] % right[0]) if is_in_one_period else (0, right[1] - 1)
    if operation == "mod" or (operation == "div" and right[0] <= 0 <= right[1]):
        most = max(map(abs, right if operation == "mod" else left))
        return -most, most
    combine = {"add": int.__add__, "mul": int.__mul__, "div": int.__floordiv__, "min": min, "max": max}[operation]
    corners = [combine(a, b) for a in left for b in right]  # type: ignore[operator]
    return min(corners), max(corners)
