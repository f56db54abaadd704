"""Giving a failure the help of the habit that caused it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tcjit.errors import Error
from tcjit.lang.habits import names
from tcjit.lang.habits.arrays import with_indices
from tcjit.lang.habits.expressions import ADVICE, HABITS
from tcjit.lang.habits.rewriting import Help, Rewriter
from tcjit.lang.habits.scene import Known, Scene
from tcjit.lang.habits.spellings import LAST_RESORTS, SPELLINGS, comment_help, spelling_help
from tcjit.lang.habits.tree import Node, NoHelp
from tcjit.lang.source import mistake_in, offer

Finder = Callable[[Scene], Help | None]


def with_habit_help(error: Error, known: Known, is_syntax: bool = False) -> Error:
    """An error of the same class that names the habit, or else `error` itself."""
    if not (mistake := mistake_in(error)):
        return error
    finders: list[Finder] = [names.returned_results, names.library_call, names.joined_indices, with_indices]
    finders += [_rewritten_expression, _advice, names.undeclared_value]
    if is_syntax:
        finders = [comment_help, partial(spelling_help, spellings=SPELLINGS), *finders]
        finders.append(partial(spelling_help, spellings=LAST_RESORTS))
    scene = Scene(mistake, known, is_syntax)
    for finder in finders:
        try:
            found = finder(scene)
        except (NoHelp, RecursionError):
            continue
        if found and (found.replacement or "").isprintable():
            fix = found.note if found.replacement is None else offer(found.replacement, found.note)
            span = replace(mistake.span, start=found.start, end=found.end)
            return span.error(found.message or mistake.message, fix, type(error))
    return error


def _suspects(scene: Scene) -> Iterator[Node]:
    """The nodes that may have caused the failure: the outermost first, and then from the left."""
    return filter(scene.touches, sorted(scene.nodes, key=lambda node: (node.start, -node.end)))


def _word(scene: Scene, node: Node) -> str:
    return call.name if (call := scene.foreign_call(node)) else node.text


def _rewritten_expression(scene: Scene) -> Help | None:
    rewriter = Rewriter(scene, HABITS)
    for node in _suspects(scene):
        if found := rewriter.habit(node):
            (habit, text), parent = found, scene.parents.get(node)
            needed = parent.level_of_operand(parent.operands.index(node)) if parent else 0
            message = habit.message.replace("{}", _word(scene, node))
            return Help(node.start, node.end, message, text.at_level(needed), habit.note)
    return None


def _advice(scene: Scene) -> Help | None:
    by_word = {word: advice for words, advice in ADVICE.items() for word in words.split()}
    for node in _suspects(scene):
        word, parent = _word(scene, node), scene.parents.get(node)
        if node.kind == "name" and (word != "None" or word in scene.own or scene.is_index(word)):
            continue
        if node.kind == "slice" and not (parent and scene.access(parent)):
            continue
        is_valid = (node.kind, word) == ("attribute", "dtype")
        if not is_valid and (advice := by_word.get(word) or by_word.get(node.kind)):
            return Help(node.start, node.end, advice[0].replace("{}", word), None, advice[1])
    return None
