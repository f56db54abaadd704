"""Strip-mining: a huge temporary is made and used in a loop, a strip at a time, so that only one strip is stored.

Every element is still computed once. A reader that reduces across the strips adds to a total, and any other writes a
strip of its target.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.loops.statements import Setting, apply, assignment, size
from tcjit.lang.loops import declare, index, overwrites, value_of
from tcjit.lang.program import Expr, Index, Literal, Loop, Read, Reducer, Start, Statement, Tensor, rewritten
from tcjit.lang.sizes import Range, Size
from tcjit.support.graph import walk

_STRIPS_IN_THE_DATA = 2  # so many fit in the bytes of the inputs and results
_FEWEST_STRIPS = 4
_ALIGNMENT = 8  # elements, for wide copies


@dataclass(frozen=True)
class _Cut:
    """One axis of the huge temporaries, as each of them and each statement in the loop knows it."""

    dims: Mapping[str, int]
    indices: Mapping[Statement, str]
    extent: Range

    @property
    def readers(self) -> list[Statement]:
        """Those whose targets are whole."""
        return [each for each in self.indices if each.target not in self.dims]


def in_strips(statements: Sequence[Statement], stored: Sequence[str], setting: Setting) -> list[Statement] | None:
    """Along the axis that needs the smallest totals, if there is one that all readers of these temporaries allow."""
    huge = min(stored, key=lambda name: setting.points(setting.tensors[name].box))
    inside, nbytes = _inside(statements, stored, huge, setting), sum(_nbytes(name, setting) for name in stored)
    cuts = (_cut(inside, huge, dim, setting) for dim in range(len(setting.tensors[huge].box)))
    widths = {cut.dims[huge]: (cut, width) for cut in cuts if cut and (width := _width(cut, nbytes, setting))}
    if not widths:
        return None
    cut, width = min(widths.values(), key=lambda each: _total_points(each[0], setting))
    if 2 * _total_points(cut, setting) >= setting.points(setting.tensors[huge].box):
        return None
    around = _around(statements, cut)
    return around and [*around[0], *_looped(cut, width, statements, setting), *around[1]]


def _nbytes(name: str, setting: Setting) -> int:
    return setting.points(setting.tensors[name].box) * setting.tensors[name].dtype.itemsize


def _is_huge(name: str, like: str, setting: Setting) -> bool:
    points, enough = (setting.points(setting.tensors[each].box) for each in (name, like))
    return points >= enough and name not in (*setting.results, *setting.lengths.bound.program.inputs)


def _inside(statements: Sequence[Statement], stored: Sequence[str], huge: str, setting: Setting) -> list[Statement]:
    """All that reads them, directly or through other huge temporaries, and all the huge ones that those need."""

    def large(names: Sequence[str]) -> list[str]:
        return [name for name in names if _is_huge(name, huge, setting)]

    def reading(name: str) -> list[Statement]:
        return [each for each in statements if any(read.tensor == name for read in each.reads)]

    def sources(statement: Statement) -> list[Statement]:
        return [each for each in statements if each.target in large([read.tensor for read in statement.reads])]

    later = walk(stored, lambda name: large([each.target for each in reading(name)]))
    found = set(walk([each for name in later for each in reading(name)], sources))
    return [each for each in statements if each in found]


def _cut(inside: Sequence[Statement], huge: str, dim: int, setting: Setting) -> _Cut | None:
    targets = [each.target for each in inside]
    large = {name for name in targets if _is_huge(name, huge, setting)}
    if len(set(targets)) < len(targets) or not all(_can_be_cut(each, each.target in large, setting) for each in inside):
        return None
    dims, indices, extent = {huge: dim}, dict[Statement, str](), setting.tensors[huge].box[dim]
    for statement in [*inside, *reversed(inside)] * len(inside):
        accesses = [(x.tensor, list(map(_bare, x.operands))) for x in statement.reads if x.tensor in large]
        accesses += [(statement.target, list(statement.indices))] if statement.target in large else []
        if known := {names[dims[tensor]] for tensor, names in accesses if tensor in dims}:
            indices[statement] = name = known.pop()
            if known or not name or not setting.same(statement.ranges[name], extent):
                return None
            for tensor, names in accesses:
                if names.count(name) != 1 or not setting.same(setting.tensors[tensor].box[names.index(name)], extent):
                    return None
                dims.setdefault(tensor, names.index(name))
    return _Cut(dims, {each: indices[each] for each in inside}, extent) if len(indices) == len(inside) else None


def _bare(subscript: Expr) -> str:
    return subscript.name if isinstance(subscript, Index) else ""


def _can_be_cut(statement: Statement, is_large: bool, setting: Setting) -> bool:
    is_plain = not (statement.scatter or statement.bounds or statement.rank or statement.gives_position)
    if not is_plain or any(setting.lengths.length(each) is al.ZERO for each in statement.ranges.values()):
        return False
    return overwrites(statement, setting.tensors[statement.target]) if is_large else statement.value.dtype.is_float


def _width(cut: _Cut, nbytes: int, setting: Setting) -> int | None:
    """One that leaves no last, narrower strip, where there is one."""
    length = setting.lengths.length(cut.extent)
    line_bytes = nbytes // length.hi
    most = min(max(setting.data_bytes // _STRIPS_IN_THE_DATA // line_bytes, 1), length.hi // _FEWEST_STRIPS)
    if length.lo != length.hi or not most or most * line_bytes > setting.data_bytes:
        return None
    step = _ALIGNMENT if most >= _ALIGNMENT**2 else 1
    widths = range(most // step * step, most // 2, -step)
    return next((each for each in widths if length.hi % each == 0), widths[0])


def _total_points(cut: _Cut, setting: Setting) -> int:
    across = (each for each in cut.readers if cut.indices[each] in each.reduced)
    return sum(setting.points([each.ranges[name] for name in each.indices]) for each in across)


def _around(statements: Sequence[Statement], cut: _Cut) -> tuple[list[Statement], list[Statement]] | None:
    """What comes before the loop, and after it. The huge temporaries stay too, for whatever else reads them."""
    before, after, read, written = list[Statement](), list[Statement](), set[str](), set[str]()
    for statement in statements:
        reads = {each.tensor for each in statement.reads}
        waits = bool(reads & written) or statement.target in read | written
        if statement in cut.indices and (waits or statement.target in reads):
            return None
        if statement not in cut.readers:
            (after if waits else before).append(statement)
        if waits or statement in cut.indices:
            read |= reads - cut.dims.keys()
            written |= {statement.target} - cut.dims.keys()
        if statement.target in cut.dims and statement not in cut.indices:
            return None
    return before, after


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
            value = value_of(home, list(map(index, reader.indices)), reader)
            yield replace(reader, reduced=(), ranges={x: reader.ranges[x] for x in reader.indices}, value=value)


def _home(reader: Statement, cut: _Cut, statements: Sequence[Statement], setting: Setting) -> Tensor:
    """Where its values are gathered: in its own target, if they are all that is ever there."""
    target = setting.tensors[reader.target]
    is_only = sum(each.target == reader.target for each in statements) == 1 and overwrites(reader, target)
    if is_only and cut.indices[reader] in reader.indices and target.name not in setting.lengths.bound.program.inputs:
        return target
    box = tuple(reader.ranges[name] for name in reader.indices)
    return declare(setting.tensors, Tensor(target.name, reader.value.dtype, box), "total")


def _strip(
    cut: _Cut, homes: Mapping[Statement, Tensor], start: Expr, width: int, loops: tuple[Loop, ...], setting: Setting
) -> Iterator[Statement]:
    strips: dict[str, Tensor] = {}
    for statement, name in cut.indices.items():
        ranges = {x.index: x.hull for x in loops} | {**statement.ranges, name: Range(Size.of(0), Size.of(width))}
        position = apply("add", start, index(name))
        value = _moved(statement.value, name, position, strips, cut)
        inner, home = replace(statement, ranges=ranges, value=value, loops=loops), homes.get(statement)
        if home and name in statement.reduced:
            yield replace(inner, target=home.name, start=Start.CONTENTS)
            continue
        like = replace(home or setting.tensors[statement.target], box=tuple(ranges[x] for x in statement.indices))
        strip = declare(setting.tensors, like, "strip" if loops else "rest")
        yield replace(inner, target=strip.name, start=Start.IDENTITY)
        if not home:
            strips[statement.target] = strip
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
