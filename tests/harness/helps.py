"""Applying the text that a diagnostic offers, from nothing but its printed form."""

import re

_DIAGNOSTIC = re.compile(
    r"[^\n]*?:(\d+):(\d+): \w+: .*\n.*\n *(\^+)\n(?:.*\n)*help: (?:write '(.*)' here|remove this)(?:; .*)?"
)


def offers_text(diagnostic):
    return _DIAGNOSTIC.fullmatch(str(diagnostic)) is not None


def applied(diagnostic, text):
    found = _DIAGNOSTIC.fullmatch(str(diagnostic))
    assert found, f"no text is offered by:\n{diagnostic}"
    lines, row, start = text.split("\n"), int(found[1]) - 1, int(found[2]) - 1
    lines[row] = lines[row][:start] + (found[4] or "") + lines[row][start + len(found[3]) :]
    return "\n".join(lines)
