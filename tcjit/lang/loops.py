"""The loops of a checked program: their nesting, their slices, and what they carry from step to step."""

from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby

from tcjit.lang.dtypes import DType
from tcjit.lang.program import (
    Expr,
    Index,
    Loop,
    Read,
    Reducer,
    Start,
    Statement,
    Tensor,
    cast,
    indices_in,
    written_name,
)


@dataclass(frozen=True)
class Nest:
    """A loop with what it repeats."""

    loop: Loop
    body: tuple["Statement | Nest", ...]

    @property
    def statements(self) -> list[Statement]:
        return list(flattened(self.body))


Item = Statement | Nest


def nested(statements: Sequence[Statement], depth: int = 0) -> tuple[Item, ...]:
    items: list[Item] = []
    for loops, run in groupby(statements, lambda each: each.loops[depth : depth + 1]):
        own = list(run)
        items += [Nest(loops[0], nested(own, depth + 1))] if loops else own
    return tuple(items)


def flattened(items: Sequence[Item]) -> Iterator[Statement]:
    for item in items:
        yield from flattened(item.body) if isinstance(item, Nest) else [item]


def overwrites(statement: Statement, target: Tensor) -> bool:
    """Whether nothing is left of what its target held."""
    if statement.start is not Start.IDENTITY or statement.reducer is Reducer.ANY:
        return False
    is_whole = tuple(statement.ranges[index] for index in statement.indices) == target.box
    return bool(statement.scatter) or (is_whole and bool(statement.reducer or not statement.bounds))


def live_before(
    items: Sequence[Item], after: Collection[str], tensors: Mapping[str, Tensor], may_skip_any: bool = False
) -> set[str]:
    """The tensors whose contents matter before the items, if these matter after. A dependent loop may be skipped."""
    live = set(after)
    for item in reversed(items):
        if isinstance(item, Nest):
            may_skip = may_skip_any or item.loop.is_dependent
            live = live_before(item.body, live, tensors, may_skip_any) | (live if may_skip else set())
        else:
            live = live - {item.target} if overwrites(item, tensors[item.target]) else live | {item.target}
            live |= {read.tensor for read in item.reads}
    return live


def index(name: str) -> Index:
    return Index(DType.INT64, (), name)


def value_of(tensor: Tensor, subscripts: Sequence[Expr], statement: Statement) -> Expr:
    """A read, in the type that it is computed in."""
    return cast(Read(tensor.dtype, tuple(subscripts), tensor.name, statement.span), tensor.dtype.computed_as)


def declare(tensors: MutableMapping[str, Tensor], like: Tensor, role: str) -> Tensor:
    """Adds a tensor that the compiler makes from another."""
    names = (f"{written_name(like.name)}.{role}{number or ''}" for number in count())
    tensor = replace(like, name=next(name for name in names if name not in tensors))
    return tensors.setdefault(tensor.name, tensor)


def on_slice(
    statement: Statement, left: Sequence[Expr], sliced: Collection[int], tensors: MutableMapping[str, Tensor]
) -> list[Statement]:
    """The statement on a temporary, and the slice write of that. Only loops decide the `sliced` subscripts."""
    target = tensors[statement.target]
    kept = [dim for dim in range(len(left)) if dim not in sliced]
    names = [f"{statement.target}.{dim}" for dim in kept] if statement.scatter else statement.indices
    box = [target.box[dim] for dim in kept] if statement.scatter else [statement.ranges[name] for name in names]
    temporary, own = declare(tensors, replace(target, box=tuple(box)), "slice"), list(map(index, names))
    place = [own[kept.index(dim)] if dim in kept else subscript for dim, subscript in enumerate(left)]
    ranges = {loop.index: loop.hull for loop in statement.loops} | dict(zip(names, box, strict=True))
    old, new = value_of(target, place, statement), value_of(temporary, own, statement)
    fetch = Statement(
        statement.span, temporary.name, tuple(names), (), ranges, None, Start.IDENTITY, old, loops=statement.loops
    )
    element = Read(target.dtype, tuple(place), target.name, statement.span)
    write = replace(fetch, target=target.name, reducer=Reducer.ANY, start=Start.CONTENTS, value=new, scatter=element)
    main = replace(statement, target=temporary.name)
    if statement.scatter:
        main = replace(
            main, scatter=replace(statement.scatter, tensor=main.target, operands=tuple(left[x] for x in kept))
        )
    return [main, write] if overwrites(main, temporary) else [fetch, main, write]


def in_loops(statement: Statement, loops: tuple[Loop, ...], tensors: MutableMapping[str, Tensor]) -> list[Statement]:
    """One that is no scatter, with loops over some of its left-hand indices."""
    steps = {loop.index: loop.hull for loop in loops}
    sliced = [dim for dim, name in enumerate(statement.indices) if name in steps]
    kept = tuple(name for name in statement.indices if name not in steps)
    inner = replace(statement, indices=kept, ranges={**statement.ranges, **steps}, loops=(*statement.loops, *loops))
    return on_slice(inner, list(map(index, statement.indices)), sliced, tensors)


def sliced_dims(statement: Statement) -> list[int]:
    """Of a slice write. Other statements have none."""
    subscripts = statement.scatter.operands if statement.scatter and statement.reducer is Reducer.ANY else ()
    found = [
        dim for dim, each in enumerate(subscripts) if not set(statement.loop_indices).isdisjoint(indices_in([each]))
    ]
    is_slice = len(found) + len(statement.indices) == len(subscripts) and not statement.reduced and not statement.bounds
    return found if is_slice else []
