"""The order in which blocks take tiles."""

from tcjit.codegen import algebra as al
from tcjit.codegen.expr import Expr


def banded(number: Expr, down: int, across: int, band: int) -> tuple[Expr, Expr]:
    """The row and column of a tile. Tiles go down a band of rows before they go across; the last may be narrower."""
    band = min(band, down)
    whole, rest = divmod(down, band)
    row, column, which = al.unflatten(number, (band, across, whole))
    row = al.linear([(which, band), (row, 1)])
    if not rest:
        return row, column
    start = whole * band * across
    last_row, last_column = al.unflatten(al.maximum(al.sub(number, start), 0), (rest, across))
    is_last = al.compare("ge", number, start)
    return al.select(is_last, al.add(last_row, whole * band), row), al.select(is_last, last_column, column)
