"""Rounding whole numbers."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def even_parts(steps: int, parts: int) -> int:
    """The fewest parts that are no longer than those of a split into `parts`."""
    return ceil_div(steps, ceil_div(steps, parts))
