"""Helps that depend on what a statement's names are."""

from tcjit.lang.habits.arrays import subscripted
from tcjit.lang.habits.expressions import HABITS
from tcjit.lang.habits.rewriting import Help, Rewriter, Text
from tcjit.lang.habits.scene import Scene
from tcjit.support.messages import suggest

_LIBRARY_CALLS = frozenset({"softmax", "log_softmax", "logsumexp", "cumsum", "cumprod"})  # along the last dimension


def undeclared_value(scene: Scene) -> Help | None:
    """The language takes an unknown name for an index, even where no subscript has it."""
    if scene.is_syntax or scene.is_value_function or not scene.statement:
        return None
    blamed = (name for name in scene.free_names(scene.statement) if f"'{name}'" in scene.mistake.message)
    if not (name := next((each for each in blamed if not scene.is_index(each)), "")):
        return None
    node = next(each for each in scene.nodes if (each.kind, each.text) == ("name", name))
    if scene.is_short_form:
        fix = f"add '{name}' as a parameter of the Python function"
        fix += f", or write a length as in '{scene.inputs[0]}.0'" if name.isupper() and scene.inputs else ""
    else:
        fix = f"add it as a parameter, such as '{'int' if scene.is_position(node) else 'float'} {name}'"
    if near := suggest(name, scene.own - scene.functions):
        fix = f"{near} If not, {fix}"
    elif len(name) == 1 and name.islower():
        fix += f"; if it is an index, give it a range: 'where {name} in lo:hi'"
    return Help(
        node.start, node.end, f"undefined variable '{name}': no subscript has it, and it is no input", None, fix
    )


def joined_indices(scene: Scene) -> Help | None:
    """`y(ij)`, with einsum's one letter for each index."""
    statement, rewriter = scene.statement, Rewriter(scene, HABITS)
    if not statement or statement.kind != "statement":
        return None
    accesses = {node: access for node in scene.nodes if (access := scene.access(node))}
    words = {node: (name, x[0].text) for node, (name, x) in accesses.items() if len(x) == 1 and x[0].kind == "name"}
    left = words.get(statement.operands[0], ("", ""))[1]
    reads = [each for node, each in words.items() if node is not statement.operands[0]]
    if any(len(word) > 1 and (not word.isalpha() or {word, *word} & scene.own) for _, word in words.values()):
        return None
    if any(scene.ranks[name] not in (None, len(word)) for name, word in reads):
        return None
    used = scene.free_names(statement.operands[1])
    letters = {*used, *(letter for _, word in reads for letter in word)}
    is_unbound = len(left) > 1 and left not in used and set(left) <= letters and not statement.operands[2:]
    if not is_unbound and not any(1 < len(word) == scene.ranks[name] for name, word in reads):
        return None
    rewriter.given = {node: Text(subscripted(name, word)) for node, (name, word) in words.items()}
    return Help(statement.start, statement.end, "subscripts are separated by commas", rewriter.text(statement).code)


def returned_results(scene: Scene) -> Help | None:
    """A `return` that only repeats what the results are."""
    if not (node := scene.statement) or node.kind != "return":
        return None
    values = [x for each in node.operands for x in (each.operands if each.kind in ("group", "tuple") else [each])]
    if [each.text for each in values] != scene.results:
        return None
    note = "the last statement's tensor is the result" if scene.is_short_form else "the results are named after '->'"
    return Help(node.start, node.end, "there is no 'return'", "", note)


def library_call(scene: Scene) -> Help | None:
    """`p = F.softmax(s, dim=-1)`."""
    statement = scene.statement
    if not statement or statement.text != "=" or len(statement.operands) != 2:
        return None
    left, value = statement.operands
    if left.kind != "name" or not (call := scene.call(value)) or call.name not in _LIBRARY_CALLS:
        return None
    if call.name in scene.ranks or not (scene.is_syntax and call.arguments and scene.is_tensor(call.arguments[0])):
        return None
    name, rank = call.arguments[0].text, scene.ranks[call.arguments[0].text]
    axes = [(x.operands[0] if x.text in ("dim", "axis") and x.operands else x).integer for x in call.arguments[1:]]
    if axes not in ([-1], [(rank or 0) - 1]) and (axes or rank != 1):
        return None
    message = f"the library's '{call.name}' takes one tensor, and works along its last dimension"
    return Help(value.start, value.end, message, f"{call.name}({name})")
