"""Moving statements into a loop, so that they need no array of all steps, and out of it, to take all steps at once."""

from collections.abc import Sequence
from dataclasses import replace

from tcjit.codegen.loops.statements import Setting, stacks, with_indices_swapped
from tcjit.lang.loops import Item, Nest, declare, flattened, in_loops, index, nested, overwrites, sliced_dims, value_of
from tcjit.lang.program import Index, Read, Start, Statement, Tensor, indices_in

_MAX_REDUCED_IN_A_STEP = 256  # terms; more would leave a block too much of a row
_MIN_HOISTED_TERMS = 16
_MAX_SLICES_IN_A_STATE = 256
_MAX_HOISTED_EXCESS = 8  # times the program's own data


def moved(items: Sequence[Item], setting: Setting) -> list[Item]:
    """Of the loops that are in no other."""
    done, waiting = list[Item](), list(items)
    while waiting:
        item = waiting.pop(0)
        if isinstance(item, Nest):
            while waiting and isinstance(waiting[0], Statement) and (after := _as_epilogue(waiting[0], item, setting)):
                item, waiting = Nest(item.loop, (*item.body, *after)), waiting[1:]
            for at in reversed(range(len(done))):
                if before := _as_prologue(done[at], [*done[:at], *waiting], done[at + 1 :], item, setting):
                    item, done = Nest(item.loop, (*before, *item.body)), done[:at] + done[at + 1 :]
            hoisted = [_hoisted(each, item, setting) for each in item.body]
            done += [each[0] for each in hoisted if each[1:]]
            item = Nest(item.loop, tuple(each[-1] for each in hoisted))
        done.append(item)
    return done


def with_starters_last(items: Sequence[Item], setting: Setting) -> tuple[list[Statement], set[Statement]]:
    """Puts just before each loop the first values of its states, which its kernel can then keep to itself."""
    done, starters = list[Statement](), set[Statement]()
    for item in items:
        own: list[Statement] = []
        for at in reversed(range(len(done))) if isinstance(item, Nest) else ():
            if done[at] not in starters and _is_starter(done[at], done[at + 1 :], list(flattened([item])), setting):
                own.insert(0, done.pop(at))
        starters |= set(own)
        done += [*own, *flattened([item])]
    return done, starters


def _is_starter(
    statement: Statement, between: Sequence[Statement], body: Sequence[Statement], setting: Setting
) -> bool:
    target, writes = setting.tensors[statement.target], [each for each in body if each.target == statement.target]
    if statement.loops or statement.reduced or not (writes and _is_plain(statement) and overwrites(statement, target)):
        return False
    if any(setting.points([target.box[dim] for dim in sliced_dims(each)]) > _MAX_SLICES_IN_A_STATE for each in writes):
        return False
    used = {target.name, *(read.tensor for read in statement.reads)}
    return not any(each.target in used or any(x.tensor == target.name for x in each.reads) for each in between)


def _is_plain(statement: Statement) -> bool:
    return not (statement.scatter or statement.bounds or statement.rank or statement.start is Start.CALLER)


def _bare_names(read: Read) -> list[str]:
    """Nothing, unless every subscript is an index."""
    names = [each.name for each in read.operands if isinstance(each, Index)]
    return names if len(names) == len(read.operands) else []


def _inside(statement: Statement, name: str, nest: Nest, setting: Setting) -> Sequence[Item]:
    """With the loop in the place of one of its indices, if that has the loop's range."""
    if name not in statement.indices or not setting.same(statement.ranges[name], nest.loop.hull):
        return ()
    swapped = with_indices_swapped(statement, name, nest.loop.index)
    return nested(in_loops(swapped, (nest.loop,), setting.tensors), depth=1)


def _as_epilogue(statement: Statement, nest: Nest, setting: Setting) -> Sequence[Item]:
    """It has to read only what each step has just written, and to need no other axis."""
    own, written = stacks(nest.statements, nest.loop), {each.target for each in nest.statements}
    used = written | {read.tensor for each in nest.statements for read in each.reads}
    reads = [read for read in statement.reads if read.tensor in written]
    if not reads or not _is_plain(statement) or statement.target in used:
        return ()
    steps = set()
    for read in reads:
        write, dim = own.get(read.tensor, (statement, 0))
        if not (write.scatter and isinstance(write.scatter.operands[dim], Index) and _bare_names(read)):
            return ()
        steps.add(_bare_names(read)[dim])
    terms = setting.points([statement.ranges[each] for each in statement.reduced])
    rows = setting.points([statement.ranges[each] for each in statement.indices if each not in steps])
    has_no_new_axis = statement.ranges.keys() <= set(indices_in(reads))
    is_worthwhile = len(steps) == 1 and has_no_new_axis and terms <= min(rows, _MAX_REDUCED_IN_A_STEP)
    return _inside(statement, steps.pop(), nest, setting) if is_worthwhile else ()


def _as_prologue(
    item: Item, others: Sequence[Item], between: Sequence[Item], nest: Nest, setting: Setting
) -> Sequence[Item]:
    """It has to be pointwise, and read only by the loop, at the step in hand."""
    if isinstance(item, Nest) or not _is_plain(item) or item.reducer or item.target in setting.results:
        return ()
    passed, outside = list(flattened([*between, nest])), list(flattened([*others, *between]))
    touched = {name for each in outside for name in (each.target, *(read.tensor for read in each.reads))}
    changed = {each.target for each in passed}
    if item.target in touched or not changed.isdisjoint([item.target, *(read.tensor for read in item.reads)]):
        return ()
    reads = [_bare_names(read) for each in nest.statements for read in each.reads if read.tensor == item.target]
    dims = {names.index(nest.loop.index) if nest.loop.index in names else -1 for names in reads}
    return _inside(item, item.indices[dims.pop()], nest, setting) if len(dims) == 1 and -1 not in dims else ()


def _hoisted(item: Item, nest: Nest, setting: Setting) -> Sequence[Item]:
    """A reduction that waits for no step becomes one for all steps, and a read of that. Anything else stays."""
    if isinstance(item, Nest) or not _is_plain(item) or not item.reduced:
        return [item]
    if {each.target for each in nest.statements} & {read.tensor for read in item.reads}:
        return [item]
    steps = [nest.loop.index] if nest.loop.index in indices_in([item.value]) else []
    indices = (*item.indices[:-1], *steps, *item.indices[-1:]) if item.indices[1:] else (*item.indices, *steps)
    dtype = setting.tensors[item.target].dtype.computed_as
    stack = Tensor(item.target, dtype, tuple(item.ranges[each] for each in indices))
    is_small = setting.points(stack.box) * dtype.itemsize <= _MAX_HOISTED_EXCESS * setting.data_bytes
    if not is_small or setting.points([item.ranges[each] for each in item.reduced]) < _MIN_HOISTED_TERMS:
        return [item]
    stack = declare(setting.tensors, stack, "ahead")
    ranges = {each: item.ranges[each] for each in (*indices, *item.reduced)}
    ahead = replace(item, target=stack.name, indices=indices, ranges=ranges, start=Start.IDENTITY, loops=())
    ranges = {each: found for each, found in item.ranges.items() if each not in item.reduced}
    reducer = item.reducer if item.start is Start.CONTENTS else None
    value = value_of(stack, list(map(index, indices)), item)
    return [ahead, replace(item, reduced=(), ranges=ranges, reducer=reducer, value=value, gives_position=False)]
