"""Output for people and for scripts. All text from files and libraries is escaped here."""

from __future__ import annotations

import io
import json
import os
import shutil
import sys
import time
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TextIO, get_args

from ...base.problems import SEVERITIES, Problem
from ...base.results import Status
from ...base.text import plural, printable, printable_lines

if TYPE_CHECKING:
    from ...advice.rendering import Renderer

# The words that have a colour on a terminal, when one is a whole piece of a line or a whole cell.
_COLOURS = dict.fromkeys([*get_args(Status), "error", "failed", "not-found", "no-verdict"], 31)
_COLOURS |= {"ok": 32, "warning": 33, "unavailable": 33, "note": 36}
_QUIET_SECONDS = 2  # between lines of progress, where they cannot overwrite each other


def count_by_severity(problems: Collection[Problem]) -> str:
    """Return words such as "1 error, 0 warnings, 2 notes"."""
    severities = [each.severity for each in problems]
    return ", ".join(plural(severities.count(word), word) for word in SEVERITIES)


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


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

    def table(self, *table: Sequence[str]) -> None:
        """Print rows in aligned columns. The first row is the heading."""
        widths = [
            max(len(printable(cell)) for cell in column) for column in zip(*table, strict=True)
        ]
        for row in table:
            pieces = []
            for cell, width in zip(row, widths, strict=True):
                pieces += [cell, " " * (width - len(printable(cell)) + 2)]
            self.line(*pieces)

    def problems(self, found: Iterable[Problem]) -> None:
        """Print each problem, with its facts and its fixes."""
        for problem in found:
            first, *rest = self._renderer.problem(problem, f"{problem.severity} {problem.kind}: ")
            self.line(problem.severity, first.removeprefix(problem.severity))
            for line in rest:
                self.line(line)

    def prose(self, text: str) -> None:
        """Print a sentence that may be long."""
        for line in self._renderer.prose(text):
            self.line(line)

    @cached_property
    def _renderer(self) -> Renderer:
        from ...advice.rendering import Renderer  # `run` does not need it

        return Renderer.for_output(sys.stdout, sys.prefix)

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
        if self._has_colour and text in _COLOURS:
            return f"\x1b[{_COLOURS[text]}m{text}\x1b[0m"
        return printable(text)
