"""Deciding which temporaries are computed where they are read, and so never stored."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Checked, Confined, Element, Expr, Op, Reduce, Scatter, Var
from tcjit.codegen.ir.instruction_count import instruction_count
from tcjit.codegen.translate.definitions import AFFORDABLE_EXCESS, Definition, is_worth_storing
from tcjit.codegen.translate.ranking import STRIP_BYTES, has_costly_scores, ranks_all_or_most
from tcjit.lang.program import Reducer
from tcjit.support.forking import cached_property
from tcjit.support.graph import fold, walk

_MAX_NODES = 1500  # in one kernel's expression, to bound compile time
_MAX_REDUCTIONS = 8
_DEEPEST_NESTING = 3
_DEEPEST_GATHER = 16  # lowering x(p(p(...))) takes time that grows with the square of its depth
_USES_IN_A_BLOCK = 128  # of a recomputed element; further uses compute it again
_NEGLIGIBLE_EXCESS = 1 / 16  # of the program's own data
_SPARSE_EXCESS = 4  # from which a temporary that counts only within ragged ranges is never stored
_FEW_ELEMENTS, _MANY_TERMS = 1 << 18, 1 << 10
_FREE_INSTRUCTIONS = 2  # what may be repeated at every use, however many there are
_CHEAP_INSTRUCTIONS = 48  # what costs less to repeat than to store and load again


@dataclass(frozen=True)
class _Use:
    reader: Definition
    element: Element
    copies: float  # evaluations for each element of the tensor, if it were inlined here
    is_reduced: bool  # whether the reader reduces over one of the subscripts


@dataclass(frozen=True)
class _Inlinable:
    """A temporary, with the earlier ones that it inlines expanded."""

    definition: Definition
    nodes: Sequence[Expr]
    uses: Sequence[_Use]
    is_only_reduced: bool
    sweeps: int  # that read it, each of which has to wait for the one before

    @cached_property
    def elements(self) -> list[Element]:
        return [node for node in self.nodes if isinstance(node, Element)]

    @cached_property
    def reductions(self) -> list[Reduce]:
        return [node for node in self.nodes if isinstance(node, Reduce)]


def inline(definitions: Sequence[Definition], footprint_bytes: int, largest_stored: int | None) -> list[Definition]:
    """The definitions that have to be stored. `footprint_bytes` is the size of all inputs and results.

    A temporary that outgrows those is recomputed if it has more points than `largest_stored`.
    """
    uses: dict[str, list[_Use]] = defaultdict(list)
    sizes = {definition.tensor: al.points(definition.axes) for definition in definitions}
    live, only_reduced, sparse, sweeps = [], set(), set(), dict[str, set[int]]()
    waits: dict[str, int] = {}  # for how many reductions, one after another
    for definition in definitions:
        earlier = max((waits.get(each.tensor, 0) for each in elements(definition.value)), default=0)
        waits[definition.tensor] = earlier + bool(reductions(definition.value))
    for definition in reversed(definitions):
        own = uses[definition.written]
        if sizes[definition.written] and (definition.is_result or own):
            live.append(definition)
            readers = ({waits[use.reader.tensor]} if use.is_reduced else sweeps[use.reader.tensor] for use in own)
            sweeps[definition.tensor] = set[int]().union(*readers)
            for use in _uses_by(definition, sizes):
                uses[use.element.tensor].append(use)
            if not definition.is_result and all(use.is_reduced or use.reader.tensor in only_reduced for use in own):
                only_reduced.add(definition.tensor)
            if definition.nbytes > _SPARSE_EXCESS * footprint_bytes and not definition.is_result:
                is_read_sparsely = all(x.reader.tensor in sparse or _has_offsets(x.reader, [x.element]) for x in own)
                sparse |= (
                    {definition.tensor} if is_read_sparsely or _has_offsets(definition, definition.axes) else set()
                )

    stored, inlined = [], dict[str, Definition]()
    for definition in reversed(live):
        name = definition.tensor
        if not (definition.is_result or definition.is_stored or isinstance(definition.value, Scatter)):
            expanded = expand(_over_producers_axes(definition, inlined), inlined)
            found = _Inlinable(
                expanded, list(walk([expanded.value])), uses[name], name in only_reduced, len(sweeps[name])
            )
            is_better_stored = _is_better_stored(found, sizes, footprint_bytes)
            is_mostly_unused = name in sparse and len(found.nodes) < _MAX_NODES
            if is_mostly_unused or (not is_better_stored and _should_inline(found, footprint_bytes, largest_stored)):
                inlined[name] = expanded
                continue
        stored.append(expand(definition, inlined))
    return stored


def _has_offsets(definition: Definition, values: Sequence[Expr]) -> bool:
    """Whether, among the axes of the values, data at one tells where another starts."""
    axes = al.variables(values)
    starts = (node.operands for node in walk([definition.value]) if isinstance(node, Op) and node.name == "ge")
    return any(
        at.dtype is INDEX and not elements(at) and al.variables([at]) & axes and al.variables(elements(lo)) & axes
        for at, lo in starts
    )


def _over_producers_axes(definition: Definition, producers: Mapping[str, Definition]) -> Definition:
    """Its axes renamed, so that the latest producer needs no rewriting. Else a long chain would take quadratic time."""
    reads = [each for each in elements(definition.value) if each.tensor in producers]
    if not reads:
        return definition
    read = max(reads, key=lambda each: max(producers[each.tensor].statements))
    pairs = zip(read.operands, producers[read.tensor].axes, strict=True)
    pairs_of_axes = ((own, axis) for own, axis in pairs if isinstance(own, Var) and own in definition.axes)
    names = {own: axis for own, axis in pairs_of_axes if al.length(own) is al.length(axis)}
    axes = tuple(names.get(axis, axis) for axis in definition.axes)
    return replace(definition, axes=axes, value=definition.at(axes)) if len(set(axes)) == len(axes) else definition


def expand(definition: Definition, producers: Mapping[str, Definition]) -> Definition:
    """`definition`, with its reads of `producers` replaced by their values."""
    statements = set(definition.statements)

    def rule(_: Expr, node: Expr) -> Expr:
        if isinstance(node, Element) and node.tensor in producers:
            statements.update(producers[node.tensor].statements)
            return producers[node.tensor].at(node.operands)
        return node

    [value] = al.rewrite([definition.value], rule)
    return replace(definition, value=value, statements=frozenset(statements))


def elements(value: Expr) -> list[Element]:
    return [node for node in walk([value]) if isinstance(node, Element)]


def reductions(value: Expr) -> list[Reduce]:
    return [node for node in walk([value]) if isinstance(node, Reduce)]


def has_range_check(value: Expr) -> bool:
    """Such a value has to stay under its guard, so it cannot be computed elsewhere."""
    return any(isinstance(node, Checked) for node in walk([value]))


def terms(node: Reduce) -> int:
    """In one result, with those of the reductions inside it."""
    return al.points(node.axes) * max(map(terms, reductions(node.operands[0])), default=1)


def _uses_by(reader: Definition, sizes: Mapping[str, int]) -> Iterator[_Use]:
    scopes = [(set(node.axes), elements(node)) for node in reductions(reader.value)]
    for element in elements(reader.value):
        if element.tensor in sizes:
            reduced = next((axes for axes, inside in scopes if element in inside), set())
            copies = al.points([*reader.axes, *reduced]) / sizes[element.tensor]
            yield _Use(reader, element, copies, bool(reduced & al.variables(element.operands)))


def _is_better_stored(found: _Inlinable, sizes: Mapping[str, int], footprint_bytes: int) -> bool:
    definition, value, uses = found.definition, found.definition.value, found.uses
    if len(found.elements) > _DEEPEST_GATHER and fold(value, _gather_depth) > _DEEPEST_GATHER:
        return True
    share = sizes[definition.tensor] * value.dtype.itemsize / max(footprint_bytes, 1)
    if not found.reductions or share >= 1:
        return False
    if found.sweeps > 1:  # computing it again would read more than it holds
        return True
    # Nesting a small reduction of a huge stored temporary would keep it out of a chain.
    largest = max((sizes.get(each.tensor, 0) * each.dtype.itemsize for each in found.elements), default=0)
    if largest > footprint_bytes and any(use.is_reduced for use in uses):
        return True
    # Readers that keep different dimensions cannot share a sweep, so each would repeat a pass over the data.
    kept = {tuple(al.variables([each]) <= set(use.reader.axes) for each in use.element.operands) for use in uses}
    return len(kept) > 1 and share < _NEGLIGIBLE_EXCESS


def _should_inline(found: _Inlinable, footprint_bytes: int, largest_stored: int | None) -> bool:
    value, size = found.definition.value, al.points(found.definition.axes)
    inner, uses, only_reduced = found.reductions, found.uses, found.is_only_reduced
    if len(found.nodes) * len(uses) > _MAX_NODES or len(inner) * len(uses) > _MAX_REDUCTIONS:
        return False
    if inner and any(len(elements(use.element)) > 1 for use in uses):
        return False

    # Storing a temporary that outgrows the program's own data would make memory grow faster than the inputs.
    excess = size * value.dtype.itemsize / max(footprint_bytes, 1)
    most_copies = max(use.copies for use in uses)
    repeats_much = most_copies > 2 and any(terms(each) >= _CHEAP_INSTRUCTIONS for each in inner)
    allowed = AFFORDABLE_EXCESS if repeats_much else 1
    oversized = (excess > allowed and most_copies <= 16) or (excess > 32 and size > 1 << 28)
    if largest_stored is not None and size > largest_stored:
        oversized |= excess > max(most_copies / _USES_IN_A_BLOCK, 1)
    once = sum(use.copies for use in uses) <= 1

    if not inner:
        if once or oversized:
            return True
        clamps = sum(isinstance(node, Confined) for node in found.nodes)
        instructions, loads = instruction_count([value]) + 2 * clamps, len(found.elements)
        free = instructions <= _FREE_INSTRUCTIONS and loads <= 1
        cheap = most_copies <= 1 and (
            only_reduced or (instructions + 8 * loads) * (len(uses) - 1) <= _CHEAP_INSTRUCTIONS
        )
        return free or cheap
    most_terms = max(map(terms, inner))
    if once and not any(use.is_reduced for use in uses):
        return not (any(_stays_scattered(x.reader) for x in uses) and is_worth_storing(size, most_terms, excess))
    has_room = largest_stored != 0 and (excess <= AFFORDABLE_EXCESS or found.definition.nbytes <= 2 * STRIP_BYTES)
    if has_room and has_costly_scores(most_terms, size) and any(ranks_all_or_most(use.reader) for use in uses):
        return False
    # A reduction inside another cannot be split across blocks, and a long one costs far more than storing it.
    # One around a product could be a chain, but not inside a third.
    is_few = size < _FEW_ELEMENTS or excess < (1 if _depth(value) > 1 else _NEGLIGIBLE_EXCESS)
    few_and_long = is_few and most_terms > _MANY_TERMS
    return only_reduced and (most_copies <= 1 or oversized) and not few_and_long and _depth(value) < _DEEPEST_NESTING


def _stays_scattered(definition: Definition) -> bool:
    """A sum at affine subscripts may yet become a gather."""
    value = definition.value
    return isinstance(value, Scatter) and (value.reducer is Reducer.ANY or any(map(elements, value.operands[2:])))


def _gather_depth(node: Expr, depths: list[int]) -> int:
    return max(depths, default=0) + isinstance(node, Element)


def _depth(value: Expr) -> int:
    return max((1 + _depth(node.operands[0]) for node in reductions(value)), default=0)
