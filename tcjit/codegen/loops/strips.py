"""Strip-mining: a huge temporary is made and used in a loop, a strip at a time, so that only one strip is stored.

Every element is still computed once. A reader that reduces across the strips adds to a total, and any other writes a
strip of its target.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.loops.statements import Setting, apply, assignment, mapped, needed, size
from tcjit.lang.loops import declare, index, overwrites, value_of
from tcjit.lang.program import Expr, Index, Literal, Loop, Read, Reducer, Start, Statement, Tensor, rewritten
from tcjit.lang.sizes import Range, Size
from tcjit.support.graph import walk

_FEWEST_STRIPS = 4
_ALIGNMENT = 8  # elements, for wide copies


@dataclass(frozen=True)
class _Cut:
    """One axis, as each statement in the loop knows it, and each tensor that they make for one another."""

    large: frozenset[str]
    dims: Mapping[str, int]
    indices: Mapping[Statement, str]
    extent: Range

    @property
    def readers(self) -> list[Statement]:
        """Those whose targets are whole."""
        return [each for each in self.indices if each.target not in self.large]


def in_strips(
    statements: Sequence[Statement], stored: Sequence[str], strip_bytes: int, setting: Setting
) -> list[Statement] | None:
    """Along the axis that needs the smallest totals, if there is one that all readers of these temporaries allow."""
    huge = min(stored, key=lambda name: setting.points(setting.tensors[name].box))
    inside, nbytes = _inside(statements, stored, huge, setting), sum(map(setting.nbytes, stored))
    cuts = (_cut(inside, huge, dim, setting) for dim in range(len(setting.tensors[huge].box)))
    widths = {
        cut.dims[huge]: (cut, width) for cut in cuts if cut and (width := _width(cut, nbytes, strip_bytes, setting))
    }
    if not widths:
        return None
    cut, width = min(widths.values(), key=lambda each: _total_points(each[0], setting))
    if 2 * _total_points(cut, setting) >= setting.points(setting.tensors[huge].box):
        return None
    around = _around(statements, cut)
    return around and needed([*around[0], *_looped(cut, width, statements, setting), *around[1]], setting.results)


def _is_huge(name: str, like: str, setting: Setting) -> bool:
    points, enough = (setting.points(setting.tensors[each].box) for each in (name, like))
    return points >= enough and name not in (*setting.results, *setting.lengths.bound.program.inputs)


def _inside(statements: Sequence[Statement], stored: Sequence[str], huge: str, setting: Setting) -> list[Statement]:
    """All that reads them, directly or through huge temporaries, all between those, and the huge ones they need."""

    def large(names: Sequence[str]) -> list[str]:
        return [name for name in names if _is_huge(name, huge, setting)]

    def reading(name: str) -> list[Statement]:
        return [each for each in statements if any(read.tensor == name for read in each.reads)]

    def writing(reader: Statement) -> list[Statement]:
        return [each for each in statements if any(read.tensor == each.target for read in reader.reads)]

    later = walk(stored, lambda name: large([each.target for each in reading(name)]))
    readers = [each for name in later for each in reading(name)]
    between = set(walk(readers, writing)) & set(walk(readers, lambda each: reading(each.target)))
    found = set(walk(between, lambda reader: [each for each in writing(reader) if large([each.target])]))
    return [each for each in statements if each in found]


def _cut(inside: Sequence[Statement], huge: str, dim: int, setting: Setting) -> _Cut | None:
    targets = [each.target for each in inside]
    large = frozenset(name for name in targets if _is_huge(name, huge, setting))
    made = large | {read.tensor for each in inside for read in each.reads if read.tensor in targets}
    if len(set(targets)) < len(targets) or not all(_can_be_cut(each, each.target in made, setting) for each in inside):
        return None
    dims, indices, extent = {huge: dim}, dict[Statement, str](), setting.tensors[huge].box[dim]
    for statement in [*inside, *reversed(inside)] * len(inside):
        accesses = [(x.tensor, list(map(_bare, x.operands))) for x in statement.reads if x.tensor in made]
        accesses += [(statement.target, list(statement.indices))] if statement.target in made else []
        if known := {names[dims[tensor]] for tensor, names in accesses if tensor in dims}:
            indices[statement] = name = known.pop()
            if known or not name or not setting.same(statement.ranges[name], extent) or _is_whole(statement, name):
                return None
            for tensor, names in accesses:
                if names.count(name) != 1 or not setting.same(setting.tensors[tensor].box[names.index(name)], extent):
                    return None
                dims.setdefault(tensor, names.index(name))
    return _Cut(large, dims, {x: indices[x] for x in inside}, extent) if len(indices) == len(inside) else None


def _is_whole(statement: Statement, name: str) -> bool:
    """Whether it has to take all of an index at once."""
    has_total = statement.value.dtype.is_float and not (statement.rank or statement.gives_position or statement.bounds)
    return name in (statement.rank, *statement.bounds) or (name in statement.reduced and not has_total)


def _bare(subscript: Expr) -> str:
    return subscript.name if isinstance(subscript, Index) else ""


def _can_be_cut(statement: Statement, is_read: bool, setting: Setting) -> bool:
    if statement.scatter or any(setting.lengths.length(each) is al.ZERO for each in statement.ranges.values()):
        return False
    is_plain = not (is_read or statement.rank or statement.gives_position or statement.bounds)
    return is_plain or overwrites(statement, setting.tensors[statement.target])


def _width(cut: _Cut, nbytes: int, strip_bytes: int, setting: Setting) -> int | None:
    """One that leaves no last, narrower strip, where there is one."""
    length = setting.lengths.length(cut.extent)
    line_bytes = nbytes // length.hi
    most = min(max(strip_bytes // line_bytes, 1), length.hi // _FEWEST_STRIPS)
    if length.lo != length.hi or not most or most * line_bytes > 2 * strip_bytes:
        return None
    step = _ALIGNMENT if most >= _ALIGNMENT**2 else 1
    widths = range(most // step * step, most // 2, -step)
    return next((each for each in widths if length.hi % each == 0), widths[0])


def _total_points(cut: _Cut, setting: Setting) -> int:
    across = (each for each in cut.readers if cut.indices[each] in each.reduced)
    return sum(setting.points([each.ranges[name] for name in each.indices]) for each in across)


def _around(statements: Sequence[Statement], cut: _Cut) -> tuple[list[Statement], list[Statement]] | None:
    """What comes before the loop, and after it. The huge temporaries stay too, for whatever else reads them."""
    before, after = list[Statement](), list[Statement]()
    read, written, made = set[str](), set[str](), set[str]()
    for statement in statements:
        reads, target = {each.tensor for each in statement.reads}, statement.target
        waits = bool(reads & written) or target in read | written
        if statement in cut.indices:
            if target in read | written or not (reads - made).isdisjoint([target, *written, *cut.dims]):
                return None
            made |= {target} & cut.dims.keys()
        elif target in cut.dims:
            return None
        if statement not in cut.readers:
            (after if waits else before).append(statement)
        read |= reads - cut.large if waits or statement in cut.indices else set()
        written |= {target} if waits or statement in cut.readers else set()
    # The filling of a later scatter's target would be copied if the loop came between them.
    used = Counter(name for x in (*before, *cut.indices) for name in {x.target, *(read.tensor for read in x.reads)})
    fills = [each for each in before if not each.reads and used[each.target] == 1]
    return [each for each in before if each not in fills], [*fills, *after]


def _looped(cut: _Cut, width: int, statements: Sequence[Statement], setting: Setting) -> Iterator[Statement]:
    steps, rest = divmod(setting.lengths.length(cut.extent).hi, width)
    homes = {each: _home(each, cut, statements, setting) for each in cut.readers}
    for reader, home in homes.items():
        if reader.reducer and cut.indices[reader] in reader.reduced:
            identity = Literal(home.dtype, (), reader.reducer.identity(home.dtype))
            yield assignment(reader, home, reader.indices, identity, ())
    loop = Loop(next(iter(cut.indices)).span, "strip.at", (size(0), size(steps)), Range(Size.of(0), Size.of(steps)))
    start = apply("add", apply("mul", size(width), index(loop.index)), size(cut.extent.lo))
    if rest:  # it comes first, or a reader fused with it would load elements that nothing has written
        yield from _strip(cut, homes, size(cut.extent.lo + steps * width), rest, (), setting)
    yield from _strip(cut, homes, start, width, (loop,), setting)
    for reader, home in homes.items():
        if home.name != reader.target:
            value, ranges = value_of(home, list(map(index, reader.indices)), reader), reader.ranges
            if _is_by_rows(reader, cut, setting):
                yield assignment(reader, setting.tensors[reader.target], reader.indices, value, ())
            else:
                yield replace(reader, reduced=(), ranges={x: ranges[x] for x in reader.indices}, value=value)


def _is_by_rows(reader: Statement, cut: _Cut, setting: Setting) -> bool:
    """Whether each strip gives a slice of its target, and they are all of it."""
    return cut.indices[reader] in reader.indices and overwrites(reader, setting.tensors[reader.target])


def _home(reader: Statement, cut: _Cut, statements: Sequence[Statement], setting: Setting) -> Tensor:
    """Where its values are gathered: in its own target, if they are all that is ever there."""
    target = setting.tensors[reader.target]
    if not _is_by_rows(reader, cut, setting):
        box = tuple(reader.ranges[name] for name in reader.indices)
        return declare(setting.tensors, Tensor(target.name, reader.value.dtype, box), "total")
    is_only = sum(each.target == reader.target for each in statements) == 1
    is_new = is_only and target.name not in setting.lengths.bound.program.inputs
    return target if is_new else declare(setting.tensors, target, "total")


def _strip(
    cut: _Cut, homes: Mapping[Statement, Tensor], start: Expr, width: int, loops: tuple[Loop, ...], setting: Setting
) -> Iterator[Statement]:
    strips: dict[str, Tensor] = {}
    for statement, name in cut.indices.items():
        ranges = {x.index: x.hull for x in loops} | {**statement.ranges, name: Range(Size.of(0), Size.of(width))}
        position = apply("add", start, index(name))
        moved = mapped(statement, partial(_moved, name=name, position=position, strips=strips, cut=cut))
        inner, home = replace(moved, ranges=ranges, loops=loops), homes.get(statement)
        if home and name in statement.reduced:
            yield replace(inner, target=home.name, start=Start.CONTENTS)
            continue
        like = replace(home or setting.tensors[statement.target], box=tuple(ranges[x] for x in statement.indices))
        strip = declare(setting.tensors, like, "strip" if loops else "rest")
        yield replace(inner, target=strip.name, start=Start.IDENTITY)
        if statement.target in cut.dims:
            strips[statement.target] = strip
        if not home:
            continue
        own = [index(each) for each in statement.indices]
        place = Read(home.dtype, tuple(position if x.name == name else x for x in own), home.name, statement.span)
        copy = assignment(statement, strip, statement.indices, value_of(strip, own, statement), loops)
        yield replace(copy, target=home.name, reducer=Reducer.ANY, start=Start.CONTENTS, scatter=place)


def _moved(value: Expr, name: str, position: Expr, strips: Mapping[str, Tensor], cut: _Cut) -> Expr:
    """The index now counts within a strip."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and node.tensor in strips:
            subscripts = (index(name) if at == cut.dims[node.tensor] else x for at, x in enumerate(node.operands))
            return replace(node, tensor=strips[node.tensor].name, operands=tuple(subscripts))
        return position if _bare(node) == name else node

    return rewritten(value, rule)
