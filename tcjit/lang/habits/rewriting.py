"""Matching habits against a lenient tree, and writing it out in the language with the parentheses that it needs."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tcjit.lang.habits.scene import Scene
from tcjit.lang.habits.tree import ATOM, TYPE_NAMES, Node, NoHelp, Reader, tokens_of
from tcjit.support.graph import walk

_LONGEST_TEXT = 2000  # a template that repeats an operand doubles with each level of nesting


class Help(NamedTuple):
    """For the text from `start` to `end`. With no `message`, the failure keeps its own."""

    start: int
    end: int
    message: str
    replacement: str | None
    note: str = ""


class Text(NamedTuple):
    """Code in the language, and the level of its loosest operator."""

    code: str
    level: int = ATOM

    def at_level(self, needed: int) -> str:
        return self.code if self.level >= needed else f"({self.code})"


Bindings = dict[str, Node]
Maker = Callable[["Rewriter", Node, Bindings], Text | None]


@dataclass(frozen=True)
class Habit:
    """A `pattern` as people write it, and a `template` of what the language has for it, or a function that makes that.

    In both, `A` to `D` stand for any value, `S` for a name or a read, `X` for a tensor, `N` for a whole number and `T`
    for a type. `f(A)` also matches `np.f(A)` and `A.f()`, and `np.f(A)` matches only those two, with any module.
    A pattern may instead be a kind of node. A function may decline.
    """

    pattern: str
    template: str | Maker
    message: str
    note: str = ""


@cache
def _parsed(text: str) -> Node:
    return Reader(tokens_of(text)).whole()


class Rewriter:
    def __init__(self, scene: Scene, habits: Sequence[Habit]) -> None:
        self.scene, self._habits = scene, habits
        self.given: dict[Node, Text] = {}  # what has been decided elsewhere
        self._found: dict[Node, tuple[Habit, Text] | None] = {}

    def habit(self, node: Node) -> tuple[Habit, Text] | None:
        """The first that fits, and the node rewritten by it."""
        if node not in self._found:
            texts = ((habit, self._applied(habit, node)) for habit in self._habits)
            self._found[node] = next(((habit, text) for habit, text in texts if text), None)
        return self._found[node]

    def text(self, node: Node) -> Text:
        """With every habit in it rewritten."""
        if node in self.given:
            return self.given[node]
        return found[1] if (found := self.habit(node)) else _spliced(self.scene.code, node, self.text)

    def filled(self, template: str, parts: Mapping[str, Node | Text]) -> Text | None:
        """None if the program has taken one of the template's names for something else."""
        root = _parsed(template)
        if any(node.kind == "name" and node.text in self.scene.own - parts.keys() for node in walk([root])):
            return None

        def visit(node: Node) -> Text:
            if node.kind != "name" or node.text not in parts:
                return _spliced(template, node, visit)
            part = parts[node.text]
            return part if isinstance(part, Text) else self.text(part.inner)

        return visit(root)

    def _applied(self, habit: Habit, node: Node) -> Text | None:
        bound: Bindings = {}
        if habit.pattern != node.kind and not self._matches(_parsed(habit.pattern), node, bound):
            return None
        if callable(habit.template):
            return habit.template(self, node, bound)
        types = {"T": Text(TYPE_NAMES[bound["T"].text.strip('"')])} if "T" in bound else {}
        return self.filled(habit.template, {**bound, **types})

    def _matches(self, pattern: Node, node: Node, bound: Bindings) -> bool:
        scene = self.scene
        if pattern.kind == "name" and pattern.text in "ABCDSXNT":
            bound[pattern.text] = node.inner
            return self._fits(pattern.text, node.inner)
        wanted, found = pattern.operands, node.operands
        if pattern.kind == "call":
            callee, call = wanted[0], scene.foreign_call(node)
            module = callee.operands[0].text if callee.operands else ""
            if not call or call.name != callee.text or module not in ("", call.module, call.module and "np"):
                return False
            wanted, found = wanted[1:], call.arguments
        elif pattern.kind == "name" or (pattern.kind == "attribute" and wanted[0].text == "np"):
            if node.text != pattern.text:
                return False
            if node.kind == "attribute":
                return bool(scene.module_of(node))
            return pattern.kind == node.kind and node.text not in scene.own and not scene.is_index(node.text)
        elif (pattern.kind, pattern.text) != (node.kind, node.text):
            return False
        return len(wanted) == len(found) and all(
            self._matches(*pair, bound) for pair in zip(wanted, found, strict=True)
        )

    def _fits(self, variable: str, node: Node) -> bool:
        match variable:
            case "X":
                return self.scene.is_tensor(node)
            case "N":
                return node.integer is not None
            case "T":
                return node.text.strip('"') in TYPE_NAMES and node.text not in self.scene.own
            case "S":
                return node.kind in ("name", "length") or bool(self.scene.access(node))
        is_none = (node.kind, node.text) == ("name", "None")
        return not is_none and node.kind not in ("keyword", "slice", "string", "tuple", "generator")


def _spliced(code: str, node: Node, text_of: Callable[[Node], Text]) -> Text:
    """The node as it is written in `code`, around new operands."""
    pieces, done = [], node.start
    for position, operand in enumerate(node.operands):
        text = text_of(operand)
        is_same = text.level == operand.level
        pieces += [code[done : operand.start], text.code if is_same else text.at_level(node.level_of_operand(position))]
        done = operand.end
    if len(joined := re.sub(r"\s+", " ", "".join([*pieces, code[done : node.end]]))) > _LONGEST_TEXT:
        raise NoHelp
    return Text(joined, node.level)
