"""Sums across a loop's rows that no step waits for. Each step sums only tiles of rows, and the rest follows the loop.

The tiles are then independent, so the loop can still be one kernel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcjit.codegen.loops.statements import Setting, apply, assignment, size
from tcjit.lang.loops import Item, Nest, declare, flattened, index, nested, overwrites, sliced_dims, value_of
from tcjit.lang.program import Apply, Expr, Index, Read, Reducer, Statement, substituted
from tcjit.lang.sizes import Range, Size

_TILE = 32  # rows
_MIN_ROWS = 256
_PART = "rows.part"


def with_partial_sums(items: Sequence[Item], inputs: Sequence[str], setting: Setting) -> Iterator[Item]:
    everything = list(flattened(items))
    for item in items:
        if not isinstance(item, Nest):
            yield item
            continue
        body, after = item.statements, list[Statement]()
        for total in item.statements:
            path, axis = _path(total, everything, item, inputs, setting), _row_axis(total, item, setting)
            if path and axis:
                *changed, last = _in_parts(path, axis, setting)
                body, after = [dict(zip(path, changed, strict=True)).get(each, each) for each in body], [*after, last]
        yield from nested([*body, *after])


def _row_axis(total: Statement, nest: Nest, setting: Setting) -> str | None:
    """A long reduced index that stands bare in something that the loop writes."""
    if total.reducer is not Reducer.SUM or total.scatter or total.bounds or not total.value.dtype.is_float:
        return None
    written = {each.target for each in nest.statements}
    bare = {x.name for read in total.reads if read.tensor in written for x in read.operands if isinstance(x, Index)}
    lengths = {name: setting.lengths.length(total.ranges[name]) for name in total.reduced if name in bare}
    return next((name for name, n in lengths.items() if n.lo == n.hi >= _MIN_ROWS and n.lo % _TILE == 0), None)


def _path(
    total: Statement, everything: Sequence[Statement], nest: Nest, inputs: Sequence[str], setting: Setting
) -> list[Statement]:
    """The sum, and the copies that take it to a slice of a tensor which only code after the loop reads."""
    path, body = [total], nest.statements
    while True:
        last = path[-1]
        readers = [each for each in everything if any(read.tensor == last.target for read in each.reads)]
        if last.target in inputs or sum(each.target == last.target for each in everything) > 1:
            return []
        if sliced_dims(last):
            return path if all(everything.index(each) > everything.index(body[-1]) for each in readers) else []
        if len(readers) != 1 or last.target in setting.results or not overwrites(last, setting.tensors[last.target]):
            return []
        [copy] = readers
        if copy.loops != last.loops or body.index(copy) <= body.index(last) or not _is_copy(copy, last, setting):
            return []
        path.append(copy)


def _is_copy(statement: Statement, source: Statement, setting: Setting) -> bool:
    read = (
        statement.value.operands[0]
        if isinstance(statement.value, Apply) and statement.value.op == "cast"
        else statement.value
    )
    is_aligned = isinstance(read, Read) and [getattr(x, "name", None) for x in read.operands] == list(statement.indices)
    boxes = ([each.ranges[name] for name in each.indices] for each in (statement, source))
    is_plain = (not statement.reducer or bool(sliced_dims(statement))) and not statement.bounds
    return is_aligned and is_plain and statement.value.dtype is source.value.dtype and all(map(setting.same, *boxes))


def _in_parts(path: Sequence[Statement], axis: str, setting: Setting) -> list[Statement]:
    """The same statements with a first dimension for the tiles, and the sum over that."""
    total, write, dtype = path[0], path[-1], path[0].value.dtype
    rows, made = total.ranges[axis], list[Statement]()
    parts = Range(Size.of(0), Size.of(setting.lengths.length(rows).lo // _TILE))
    row = apply("add", apply("add", apply("mul", size(_TILE), index(_PART)), index(axis)), size(rows.lo))
    value: Expr = substituted(total.value, {axis: row})
    for statement in path:
        whole = setting.tensors[statement.target]
        tensor = declare(setting.tensors, replace(whole, dtype=dtype, box=(parts, *whole.box)), "parts")
        value = (
            value_of(setting.tensors[made[-1].target], list(map(index, (_PART, *statement.indices))), total)
            if made
            else value
        )
        ranges = {_PART: parts, **statement.ranges} | ({} if made else {axis: Range(Size.of(0), Size.of(_TILE))})
        element = statement.scatter and Read(
            dtype, (index(_PART), *statement.scatter.operands), tensor.name, total.span
        )
        made.append(
            replace(
                statement,
                target=tensor.name,
                indices=(_PART, *statement.indices),
                ranges=ranges,
                value=value,
                scatter=element,
            )
        )
    names = [f"dim{dim}" for dim in range(len(whole.box))]
    last = assignment(
        total, setting.tensors[write.target], names, value_of(tensor, list(map(index, (_PART, *names))), total), ()
    )
    return [*made, replace(last, reducer=Reducer.SUM, reduced=(_PART,), ranges={**last.ranges, _PART: parts})]
