"""Output for people and for scripts. All text from files and libraries is escaped here."""

from __future__ import annotations

import io
import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TextIO

from ...base.problems import Problem
from ...base.text import printable, printable_lines

if TYPE_CHECKING:
    from ...advice.rendering import Layout

_COLOURS = {"ok": 32, "warning": 33, "note": 36, "heading": 1, "bad": 31}
_QUIET_SECONDS = 2  # between lines of progress, where they cannot overwrite each other


class Styled(str):
    """Text that has a colour on a terminal."""

    style: str


def styled(text: str, style: str) -> Styled:
    """Give text one of the styles in `_COLOURS`."""
    result = Styled(text)
    result.style = style
    return result


def styled_status(word: str) -> Styled:
    """Give a status or a severity its colour."""
    return styled(word, word if word in _COLOURS else "bad")


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def _width(cell: str) -> int:
    return len(printable(cell))


class Terminal:
    """Standard output for results, and standard error for progress and failures."""

    def __init__(self, is_json: bool) -> None:
        self.is_json = is_json
        self._has_colour = _is_terminal(sys.stdout) and not os.environ.get("NO_COLOR")
        if sys.platform == "win32":  # its older console prints escape codes as they are
            self._has_colour &= "WT_SESSION" in os.environ
        self._last_progress = time.monotonic()
        self._progress_text = ""  # the latest that was shown
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")

    def json(self, value: object) -> None:
        """Print a value as JSON."""
        self.progress("")
        print(json.dumps(value, indent=2))

    def line(self, *pieces: str) -> None:
        """Print pieces of text as one line."""
        self.progress("")
        print("".join(map(self._paint, pieces)).rstrip())

    def lines(self, text: str) -> None:
        """Print text that has line breaks."""
        for line in text.split("\n"):
            self.line(line)

    def path(self, path: str) -> None:
        """Print a path. A script gets it byte for byte, and a person gets it escaped."""
        if _is_terminal(sys.stdout) or sys.platform == "win32" or not sys.stdout:
            self.line(path)
        else:
            sys.stdout.buffer.write(os.fsencode(path) + b"\n")

    def table(self, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Print rows in aligned columns."""
        table = [[styled(title, "heading") for title in heading], *rows]
        widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
        for row in table:
            pieces = []
            for cell, width in zip(row, widths, strict=True):
                pieces += [cell, " " * (width - _width(cell) + 2)]
            self.line(*pieces)

    def problems(self, found: Iterable[Problem]) -> None:
        """Print each problem, with its facts and its fixes."""
        for problem in found:
            first, *rest = self._layout.problem(problem, f"{problem.severity} {problem.kind}: ")
            self.line(styled_status(problem.severity), first.removeprefix(problem.severity))
            for line in rest:
                self.line(line)

    def prose(self, text: str) -> None:
        """Print a sentence that may be long."""
        for line in self._layout.prose(text):
            self.line(line)

    @cached_property
    def _layout(self) -> Layout:
        from ...advice.rendering import Layout  # `run` does not need it

        return Layout.for_output(sys.stdout, sys.prefix)

    def progress(self, text: str) -> None:
        """Say on stderr what a long run is doing. Empty text clears the line."""
        if _is_terminal(sys.stderr):
            text = printable(text)[: shutil.get_terminal_size().columns - 1]
            if text or self._progress_text:
                blank = " " * len(self._progress_text)
                print(f"\r{blank}\r{text}", end="", file=sys.stderr, flush=True)
            self._progress_text = text
            return
        is_due = time.monotonic() - self._last_progress > _QUIET_SECONDS
        if is_due and sys.stderr and text not in ("", self._progress_text):
            self._last_progress, self._progress_text = time.monotonic(), text
            print(printable(text), file=sys.stderr, flush=True)

    def notice(self, text: str) -> None:
        """Print a remark that is not part of the result. With `--json` it goes to stderr."""
        if not self.is_json:
            self.line(text)
        elif sys.stderr:
            print(printable(text), file=sys.stderr)

    def fail(self, error: Exception) -> None:
        """Report that the command cannot answer."""
        self.progress("")
        if self.is_json:
            self.json({"error": type(error).__name__, "message": str(error)})
        if sys.stderr:
            print("safeload:", printable_lines(str(error).split("\n")), file=sys.stderr)

    def _paint(self, text: str) -> str:
        if self._has_colour and isinstance(text, Styled):
            return f"\x1b[{_COLOURS[text.style]}m{printable(text)}\x1b[0m"
        return printable(text)
