"""Places in a program's text, and the diagnostics that point at them."""

import re
from dataclasses import dataclass

from tcjit.errors import Error, ProgramError

_CONTEXT = 200  # characters shown on either side of a mistake


@dataclass(frozen=True)
class Source:
    """Program text. For a docstring, `first_line` and `file_lines` place it in its Python file."""

    text: str
    filename: str = "<string>"
    first_line: int = 1
    file_lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class Span:
    source: Source
    start: int
    end: int
    caller: "Span | None" = None  # the call that this part of a function has been written out for

    @property
    def text(self) -> str:
        """The marked text on one line, without comments."""
        lines = self.source.text[self.start : self.end].split("\n")
        return " ".join(word for line in lines for word in line.partition("#")[0].split())

    def through(self, last: "Span") -> "Span":
        return Span(self.source, self.start, last.end, self.caller)

    def called_at(self, call: "Span") -> "Span":
        return Span(self.source, self.start, self.end, call)

    def _locate(self) -> tuple[int, int, str, int]:
        """The line number, the column from 0, that line's text, and the width to mark."""
        text = self.source.text
        row = text.count("\n", 0, self.start)
        column = self.start - (text.rfind("\n", 0, self.start) + 1)
        line = text.split("\n")[row].rstrip()
        width = max(1, min(self.end - self.start, len(line) - column))
        in_file = self.source.file_lines[row] if row < len(self.source.file_lines) else ""
        if line and line.lstrip() in in_file:
            column += in_file.index(line.lstrip()) - (len(line) - len(line.lstrip()))
            line = in_file.rstrip()
        return self.source.first_line + row, column, line, width

    def describe(self, severity: str, message: str, fix: str) -> str:
        lines, call = self._marked(severity, message), self.caller
        while call:
            lines, call = [*lines, *call._marked("note", "in this call")], call.caller
        return "\n".join([*lines, f"help: {fix}"] if fix else lines)

    def _marked(self, severity: str, message: str) -> list[str]:
        number, column, line, width = self._locate()
        location = f"{self.source.filename}:{number}:{column + 1}"
        first = max(column - _CONTEXT, 0)
        line, column, width = line[first : column + _CONTEXT], column - first, min(width, _CONTEXT)
        line = re.sub(r"[\0-\x08\n-\x1f\x7f-\x9f]", "?", line)  # a terminal would obey these
        indent = "".join(c if c == "\t" else " " for c in line[:column].ljust(column))
        return [f"{location}: {severity}: {message}", f"  {line}", f"  {indent}{'^' * width}"]

    def error(self, message: str, fix: str = "", kind: type[Error] = ProgramError) -> Error:
        error = kind(self.describe("error", message, fix))
        vars(error)["mistake"] = Mistake(self, message)
        return error


@dataclass(frozen=True)
class Mistake:
    """The parts of a diagnostic."""

    span: Span
    message: str


def mistake_in(error: Error) -> Mistake | None:
    """An error has one if it points at a program's text."""
    return vars(error).get("mistake")


def offer(replacement: str, note: str = "") -> str:
    """The help that gives text to put in place of all that is marked. Tools find it by this form."""
    action = f"write '{replacement}' here" if replacement else "remove this"
    return f"{action}; {note}" if note else action
