"""Rewriting a statement about whole arrays, such as `y = (a @ b.T).sum(1)`, in index notation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tcjit.lang.builtins import is_built_in
from tcjit.lang.habits.expressions import HABITS, MEASURES
from tcjit.lang.habits.rewriting import Help, Rewriter, Text
from tcjit.lang.habits.scene import Scene
from tcjit.lang.habits.tree import COMPARISON, LEVELS, Node, NoHelp
from tcjit.support.graph import walk
from tcjit.support.messages import counted

_SIGNS = {"sum": "+=!", "mean": "+=!", "prod": "*=!", "argmax": "argmax=!", "argmin": "argmin=!"}
_SIGNS |= dict.fromkeys(["max", "amax", "any"], "max=!") | dict.fromkeys(["min", "amin", "all"], "min=!")
_ByRanks = dict[tuple[int, ...], str]
_PRODUCTS: _ByRanks = {(1, 1): "k,k->", (2, 1): "ik,k->i", (1, 2): "k,kj->j", (2, 2): "ik,kj->ij"}
_BATCHED: _ByRanks = {(3, 2): "bik,kj->bij", (3, 3): "bik,bkj->bij"}
# Each is an einsum, which the ranks of its operands choose.
_EINSUMS: dict[str, _ByRanks] = {
    **dict.fromkeys(["@", "matmul"], _PRODUCTS | _BATCHED),
    **dict.fromkeys(["dot", "mm"], _PRODUCTS),
    **{name: {(2,): "ij->ji"} for name in ("T", "t", "transpose")},
    "bmm": _BATCHED,
    "outer": {(1, 1): "i,j->ij"},
    "trace": {(2,): "kk->"},
}
_LETTERS = "ijklmnpqrs"


@dataclass
class _Operation:
    """A reduction of one operand, or an einsum of several."""

    name: str
    operands: Sequence[Node]
    einsum: str = ""
    axes: list[int] | None = None
    keeps_axes: bool = False
    clauses: Sequence[Node] = field(default_factory=list)  # of a generator


def with_indices(scene: Scene) -> Help | None:
    node = scene.statement
    if not node or node.kind != "statement" or scene.is_value_function:
        return None
    return _Indexer(scene, node).help()


def einsum_labels(spec: str, count: int) -> tuple[list[str], str]:
    """Those of each operand, and of the result."""
    given, arrow, result = spec.replace(" ", "").partition("->")
    result = result if arrow else "".join(sorted(x for x in given if x != "," and given.count(x) == 1))
    is_plain = re.fullmatch(r"[A-Za-z,]+", given) and len(set(result)) == len(result) and set(result) <= set(given)
    if not is_plain or given.count(",") + 1 != count:
        raise NoHelp
    return given.split(","), result


def subscripted(name: str, subscripts: Sequence[str]) -> str:
    return f"{name}({', '.join(subscripts)})" if subscripts else name


class _Indexer:
    """Array dimensions line up from the last, as in broadcasting. An inner reduction gets a statement of its own."""

    def __init__(self, scene: Scene, statement: Node) -> None:
        self.scene, self.statement, self.rewriter = scene, statement, Rewriter(scene, HABITS)
        self.left, self.value, *self.clauses = statement.operands
        self.operations = {node: found for node in walk([self.value]) if (found := self._operation(node))}
        self.ranks, self.assumed = dict(scene.ranks), dict[str, int]()
        self.causes: list[Node] = []  # what is not index notation
        self.earlier: list[str] = []
        self.lengths: dict[str, str] = {}  # of the indices that stand bare in a read
        self._ranks_of_nodes: dict[Node, int] = {}
        self._plain = Rewriter(scene, HABITS)  # which knows no indices, and only tells what has a habit
        self.taken = scene.own | {node.text for node in scene.nodes}

    def help(self) -> Help | None:
        scene, statement, value = self.scene, self.statement, self.value.inner
        if statement.text.partition("=")[0] not in ("", "+", "*", "min", "max", "argmin", "argmax"):
            return None
        call, is_bare = scene.call(value), statement.text == "=" and self.left.kind != "call"
        if is_bare and call and not call.module and call.name in scene.functions and not scene.is_syntax:
            return None  # a function of tensors takes them whole
        self._assume_ranks()
        axes, left = self._left(self._rank(value))
        if value in self.operations and statement.text == "=" and self._is_direct(value):
            code = f"{left} {self._reduction(value, axes, self.clauses)[1]}"
        else:
            code = f"{left} {statement.text} {self._element(value, axes).code}{self._where(self.clauses)}"
        if not any(map(scene.touches, self.causes)) or (self.earlier and self.clauses):
            return None
        names = [self.operations[each].name for each in self.causes if each in self.operations]
        message = "a statement is about elements, so each dimension needs an index" if scene.is_syntax else ""
        message = (
            f"'{names[0]}' is written with indices; those that are not on the left are reduced" if names else message
        )
        ranks = " and ".join(f"'{name}' has {counted(rank, 'dimension')}" for name, rank in self.assumed.items())
        return Help(statement.start, statement.end, message, "  ".join([*self.earlier, code]), ranks and f"if {ranks}")

    def _operation(self, node: Node) -> _Operation | None:
        if (node.kind, node.text) in (("binary", "@"), ("attribute", "T")):
            return _Operation(node.text, node.operands)
        if not (call := self.scene.foreign_call(node)) or not call.arguments:
            return None
        first, *rest = call.arguments
        if call.name == "einsum" and first.kind == "string":
            return _Operation(call.name, rest, first.text.strip('"'))
        if call.name in _EINSUMS:
            return _Operation(call.name, call.arguments)
        is_pair = rest and rest[0].kind != "keyword" and (not call.module or rest[0].integer is None)
        if call.name not in _SIGNS or (call.name in ("min", "max") and is_pair):
            return None
        found = _Operation(call.name, [first])
        if first.kind == "generator":
            found.operands, found.clauses = first.operands[:1], first.operands[1:]
        for each in rest:
            word, given = (each.text, each.operands[0]) if each.kind == "keyword" else ("axis", each)
            axes = [x.integer for x in (given.operands if given.kind == "tuple" else [given])]
            if call.name in ("min", "max") and each is given and self.scene.free_names(first):
                raise NoHelp  # an axis, or the other value
            if word in ("axis", "dim") and None not in axes:
                found.axes = [x or 0 for x in axes]
            elif word in ("keepdim", "keepdims") and given.text in ("True", "False"):
                found.keeps_axes = given.text == "True"
            else:
                raise NoHelp
        return found

    def _assume_ranks(self) -> None:
        """Where the text does not tell one. A wrong guess is refused at the call."""
        for node in self.scene.nodes:
            if (access := self.scene.access(node)) and self.ranks[access[0]] is None and node is not self.left:
                given = [each for each in access[1] if not _is_new_axis(each)]
                self.ranks[access[0]] = None if any(each.text == "..." for each in given) else len(given)
        for found in self.operations.values():
            labels = einsum_labels(found.einsum, len(found.operands))[0] if found.einsum else []
            for at, operand in enumerate(found.operands):
                if any(map(self.scene.is_index, self.scene.free_names(operand))):
                    continue
                if found.name in _SIGNS:
                    rank = max(2, *(max(x + 1, -x) for x in found.axes)) if found.axes else 1
                else:
                    rank = len(labels[at]) if labels else {"dot": 1, "outer": 1, "bmm": 3}.get(found.name, 2)
                for name in (x.text for x in walk([operand], self._parts) if self.scene.is_tensor(x)):
                    if self.ranks[name] is None and rank <= len(_LETTERS):
                        self.ranks[name] = self.assumed[name] = rank

    def _parts(self, node: Node) -> Sequence[Node]:
        """The operands that it acts on element by element."""
        call = self.scene.call(node)
        if node in self.operations or self.scene.access(node) or (call.name if call else node.text) in MEASURES:
            return ()
        if call:
            is_known = is_built_in(call.name) and not call.module
            if is_known or self._plain.habit(node):
                return call.arguments
            if call.name not in self.scene.functions or any(map(self.scene.is_tensor, call.arguments)):
                raise NoHelp  # it may be a function of whole tensors
            return call.arguments
        return node.operands

    def _rank(self, node: Node) -> int:
        """How many dimensions it has that no index is written for."""
        if node not in self._ranks_of_nodes:
            self._ranks_of_nodes[node] = self._count_dimensions(node)
        return self._ranks_of_nodes[node]

    def _count_dimensions(self, node: Node) -> int:
        if found := self.operations.get(node):
            ranks = [self._rank(each) for each in found.operands]
            if found.name not in _SIGNS:
                return len(self._labels(found)[1]) if any(ranks) else 0
            return ranks[0] if found.keeps_axes else max(ranks[0] - len(found.axes), 0) if found.axes else 0
        if access := self.scene.access(node):
            return sum(each.kind == "slice" or _is_new_axis(each) for each in access[1])
        if self.scene.is_tensor(node):
            return self.ranks[node.text] or 0
        return max(map(self._rank, self._parts(node)), default=0)

    def _labels(self, found: _Operation) -> tuple[list[str], str]:
        ranks = tuple(map(self._rank, found.operands))
        labels, result = einsum_labels(found.einsum or _EINSUMS[found.name].get(ranks, ""), len(ranks))
        if tuple(map(len, labels)) != ranks:
            raise NoHelp
        return labels, result

    def _index(self, wanted: str = "i") -> str:
        name = next((each for each in wanted + _LETTERS if each not in self.taken), None) or self.scene.fresh("i")
        self.taken.add(name)
        return name

    def _left(self, rank: int) -> tuple[list[str], str]:
        """The indices for the value's dimensions, and the left side that has them."""
        access, is_plain = self.scene.access(self.left), self.statement.text == "="
        if not access:
            if not self.scene.is_tensor(self.left):
                raise NoHelp
            axes = [self._index() for _ in range(rank)]
            is_whole = is_plain or (self.left.text != self.scene.new_target and self.ranks[self.left.text] == rank)
            return axes, subscripted(self.left.text, axes if is_whole else [])
        if own := self._rank(self.left):
            axes = [self._index() for _ in range(max(own, rank))]
            if own < rank:
                raise NoHelp
            return axes, self._element(self.left, axes).code
        names, used = [each.text for each in access[1] if each.kind == "name"], self.scene.free_names(self.value)
        unused = [name for name in names if name not in used and name not in self.scene.own]
        if len(unused) == rank or not rank:
            axes = unused[:rank]
        elif not unused and not is_plain and self._has_slices():
            axes = [self._index("k") for _ in range(rank)]
        elif is_plain and len(names) == len(access[1]) == rank and not self._has_slices() and not self.operations:
            axes = names
        else:
            raise NoHelp
        return axes, self.rewriter.text(self.left).code

    def _has_slices(self) -> bool:
        return any(node.kind == "slice" for node in walk([self.value]))

    def _element(self, root: Node, axes: Sequence[str]) -> Text:
        """Its value at these indices."""
        for node in walk([root], self._parts):
            rank = 0 if self._parts(node) else self._rank(node)
            own = list(axes[len(axes) - rank :]) if rank else []
            if node in self.operations:
                self.rewriter.given[node] = self._inner(node, own)
            elif access := self.scene.access(node):
                self._read(node, access[0], access[1], own)
            elif rank:
                self._read(node, node.text, None, own)
        return self.rewriter.text(root)

    def _read(self, node: Node, name: str, written: Sequence[Node] | None, axes: list[str]) -> None:
        subscripts, unused = list(axes) if written is None else [], iter(axes)
        for each in written or ():
            if (each.kind == "slice" and each.text != ":") or (each.kind != "slice" and self._rank(each)):
                raise NoHelp
            subscript = next(unused) if each.kind == "slice" or _is_new_axis(each) else self.rewriter.text(each).code
            subscripts += [] if _is_new_axis(each) else [subscript]
        if "..." not in subscripts:
            self.lengths |= {subscript: f"{name}.{dim}" for dim, subscript in enumerate(subscripts)}
        if axes:
            self.causes.append(node)
            self.rewriter.given[node] = Text(subscripted(name, subscripts))

    def _is_direct(self, node: Node) -> bool:
        """Whether the statement itself can do the reduction."""
        found, left = self.operations[node], self.scene.free_names(self.left)
        if found.keeps_axes:
            raise NoHelp
        access = self.scene.access(self.left)
        if access and any(each.kind not in ("name", "slice") and not self.scene.free_names(each) for each in access[1]):
            return False
        return self._rank(node) == len(left) + self._rank(self.left) or set(self._kept(node)) == set(left)

    def _inner(self, node: Node, axes: list[str]) -> Text:
        found = self.operations[node]
        if found.name not in _SIGNS and self._rank(node):
            labels, result = self._labels(found)
            if set("".join(labels)) == set(result):
                self.causes.append(node)
                return self._product(found, axes)
        kept, code = self._reduction(node, axes, ())
        read = subscripted(self.scene.fresh("t", "u", "v"), kept)
        self.earlier.append(f"{read} {code}")
        return Text(read)

    def _kept(self, node: Node) -> list[str]:
        """The written indices of a reduction's terms that it does not reduce."""
        found, scene = self.operations[node], self.scene
        inside = list(dict.fromkeys(name for each in found.operands for name in scene.free_names(each)))
        inside = list(filter(scene.is_index, inside))
        if found.clauses:
            return [name for name in inside if all(name != each.operands[0].text for each in found.clauses)]
        if any(map(self._rank, found.operands)):
            return inside
        if found.axes:  # only a plain read tells which index an axis has
            access = scene.access(found.operands[0].inner)
            names = [each.text for each in access[1]] if access else []
            if names != inside or not all(-len(names) <= axis < len(names) for axis in found.axes):
                raise NoHelp
            return [name for name in names if all(name != names[axis] for axis in found.axes)]
        around = [each for each in self.operations if each is node or node not in walk([each])]
        left = scene.free_names(self.left)
        for outside in ([*left, *scene.free_names(self.value, around)], left):
            if (kept := [name for name in inside if name in outside]) != inside:
                return kept
        if len(inside) != 1:
            raise NoHelp
        return []

    def _reduction(self, node: Node, axes: list[str], clauses: Sequence[Node]) -> tuple[list[str], str]:
        """The indices that it leaves, and the rest of a statement from the sign on."""
        found, kept = self.operations[node], self._kept(node)
        self.causes.append(node)
        where = self._where([*found.clauses, *clauses])
        if found.name not in _SIGNS:
            labels, result = self._labels(found) if any(map(self._rank, found.operands)) else (["k"], "")
            sign = "=" if set("".join(labels)) == set(result) else "+=!"
            return [*kept, *axes], f"{sign} {self._product(found, axes).code}{where}"
        operand, rank = found.operands[0].inner, self._rank(found.operands[0])
        if rank and not all(-rank <= axis < rank for axis in found.axes or ()):
            raise NoHelp
        dims = {axis % rank for axis in found.axes or range(rank)} if rank else set()
        outer = [axis for dim, axis in enumerate(axes) if not (found.keeps_axes and dim in dims)]
        unused = iter(outer)
        inner = [self._index("k") if dim in dims else next(unused) for dim in range(rank)]
        term = self._element(operand, inner)
        reduced = [x for x in self.scene.free_names(operand) if x not in kept and self.scene.is_index(x)]
        reduced += [inner[dim] for dim in sorted(dims)]
        if not reduced or (found.name.startswith("arg") and len(reduced) > 1):
            raise NoHelp
        return [*kept, *outer], f"{_SIGNS[found.name]} {self._term(found, term, reduced, bool(where))}{where}"

    def _term(self, found: _Operation, term: Text, reduced: Sequence[str], has_clauses: bool) -> str:
        operand = found.operands[0].inner
        if found.name in ("any", "all"):
            return term.code if term.level <= COMPARISON else f"{term.code} != 0"
        if found.name == "mean":
            if has_clauses or not self.lengths.keys() >= set(reduced):
                raise NoHelp
            count = Text(" * ".join(map(self.lengths.__getitem__, reduced)))
            divisor = count.code if not reduced[1:] else f"({count.code})"
            return (
                f"{term.at_level(LEVELS['*'])} / {divisor if self.scene.is_float(operand) else f'float({count.code})'}"
            )
        if found.name != "sum":
            return term.code
        if LEVELS["?"] < term.level <= COMPARISON:
            return f"int32({term.code})"
        return f"({term.code})" if term.level == LEVELS["+"] else term.code  # every part of it is to be summed

    def _product(self, found: _Operation, axes: Sequence[str]) -> Text:
        labels, names = [""] * len(found.operands), {}
        if any(map(self._rank, found.operands)):
            labels, result = self._labels(found)
            names = dict(zip(result, axes, strict=True))
            names |= {x: self._index(x) for x in dict.fromkeys("".join(labels)) if x not in result}
        elif len(found.operands) != 2 or found.name == "outer":
            raise NoHelp
        factors = [
            self._element(x.inner, [names[y] for y in own]) for x, own in zip(found.operands, labels, strict=True)
        ]
        if len(factors) == 1:
            return factors[0]
        return Text(" * ".join(each.at_level(LEVELS["*"] + 1) for each in factors), LEVELS["*"])

    def _where(self, clauses: Sequence[Node]) -> str:
        return " where " + ", ".join(self.rewriter.text(each).code for each in clauses) if clauses else ""


def _is_new_axis(node: Node) -> bool:
    return (node.kind, node.text) in (("name", "None"), ("attribute", "newaxis"))
