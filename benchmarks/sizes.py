"""The suite at other sizes: `python measure.py --sizes off_by_one` or `tenfold`."""

import re
from collections.abc import Callable
from dataclasses import replace

from workloads import Workload

import tcjit


def _resized(workload: Workload, length_of: Callable[[str, int], int]) -> Workload:
    """`length_of` maps a size's name and length to its new length."""
    program = tcjit.define(workload.source).__tcjit__.parsed.declared
    inputs = []
    for name, spec in zip(program.inputs, workload.inputs, strict=True):
        sizes = [dim.hi for dim in program.tensors[name].box]
        shape = tuple(size.constant or length_of(str(size), n) for size, n in zip(sizes, spec.shape, strict=True))
        inputs.append(replace(spec, shape=shape, below=spec.below and min(spec.below, length_of("", spec.below))))
    return replace(workload, inputs=tuple(inputs))


def off_by_one(workload: Workload) -> Workload:
    """Every length from 100 up loses one. If there is none, the longest does."""
    least = min(100, max(length for spec in workload.inputs for length in spec.shape))
    return _resized(workload, lambda _, length: length - (length >= least))


def tenfold(workload: Workload) -> Workload:
    """The first dimension of the first result grows ten times, and the work with it."""
    program = tcjit.define(workload.source).__tcjit__.parsed.declared
    grown = re.findall(r"[A-Z]\w*", str(program.tensors[program.results[0]].box[0]))[0]
    return _resized(workload, lambda size, length: length * (10 if size == grown else 1))


SIZES = {"usual": lambda workload: workload, "off_by_one": off_by_one, "tenfold": tenfold}
