"""Finding the reader that a rewritten scatter can take over as its epilogue."""

from collections.abc import Sequence

from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.planner.context import Context


def sole_reader(target: str, groups: Sequence[Group], context: Context) -> Group | None:
    """None if it reads or fills another scatter's target too, since that one's rewrite could take it as well."""
    readers = [each for each in groups if any(read.tensor == target for read in each.reads)]
    if len(readers) != 1 or target in context.results:
        return None
    others = {each.scatter.target for each in groups if each.scatter} - {target}
    used = [each.tensor for each in readers[0].outputs] + [each.tensor for each in readers[0].reads]
    return readers[0] if others.isdisjoint(used) else None
