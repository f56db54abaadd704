"""Programs from many fields, each spelled as a user would first write it: `python measure.py --suite corpus`.

A workload's group is its kind. None is written to suit the compiler, so do not respell one to make it faster.
"""

from workloads import Workload

from . import composites, convolutions, graphs, layers, quantised, science, signals, training, vision

KINDS = layers.KINDS | training.KINDS | vision.KINDS | science.KINDS | signals.KINDS | graphs.KINDS | convolutions.KINDS
KINDS |= composites.KINDS | quantised.KINDS


def workloads(small: bool = False) -> list[Workload]:
    """With `small`, at sizes that the reference evaluator can afford."""
    return [each for kind, entries in KINDS.items() for entry in entries for each in entry.workloads(kind, small)]


WORKLOADS = workloads()
