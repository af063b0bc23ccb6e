"""Output for people and for scripts. All text from files and libraries is escaped here."""

from __future__ import annotations

import io
import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TextIO

from .._util.text import printable

_COLOURS = {"ok": 32, "warning": 33, "heading": 1, "bad": 31}
_QUIET_SECONDS = 2  # between lines of progress, where they cannot overwrite each other


class Styled(str):
    """Text that has a colour on a terminal."""

    style: str


def styled(text: str, style: str) -> Styled:
    result = Styled(text)
    result.style = style
    return result


def verdict(word: str) -> Styled:
    return styled(word, word if word in _COLOURS else "bad")


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


class Terminal:
    def __init__(self, is_json: bool) -> None:
        self.is_json = is_json
        self._has_colour = _is_terminal(sys.stdout) and not os.environ.get("NO_COLOR")
        if sys.platform == "win32":  # its older console prints escape codes as they are
            self._has_colour &= "WT_SESSION" in os.environ
        self._last_progress = time.monotonic()
        self._progress_width = 0
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")

    def json(self, value: object) -> None:
        self.progress("")
        print(json.dumps(value, indent=2))

    def line(self, *pieces: str) -> None:
        self.progress("")
        print("".join(map(self._paint, pieces)).rstrip())

    def lines(self, text: str) -> None:
        for line in text.split("\n"):
            self.line(line)

    def path(self, path: str) -> None:
        """A path for a script to use, and so byte for byte unless a person is reading."""
        if _is_terminal(sys.stdout) or sys.platform == "win32" or not sys.stdout:
            self.line(path)
        else:
            sys.stdout.buffer.write(os.fsencode(path) + b"\n")

    def table(self, heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = [[styled(title, "heading") for title in heading], *rows]
        widths = [max(len(printable(row[i])) for row in table) for i in range(len(heading))]
        for row in table:
            gaps = [
                " " * (w + 2 - len(printable(cell))) for w, cell in zip(widths, row, strict=True)
            ]
            self.line(*[piece for pair in zip(row, gaps, strict=True) for piece in pair])

    def progress(self, text: str) -> None:
        """Say on stderr what a long run is doing. Empty text clears it."""
        if _is_terminal(sys.stderr):
            text = printable(text)[: shutil.get_terminal_size().columns - 1]
            if text or self._progress_width:
                print(
                    f"\r{' ' * self._progress_width}\r{text}", end="", file=sys.stderr, flush=True
                )
            self._progress_width = len(text)
        elif text and sys.stderr and time.monotonic() - self._last_progress > _QUIET_SECONDS:
            self._last_progress = time.monotonic()
            print(printable(text), file=sys.stderr, flush=True)

    def fail(self, error: Exception) -> None:
        self.progress("")
        if self.is_json:
            self.json({"error": type(error).__name__, "message": str(error)})
        if sys.stderr:
            print("safeload:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)

    def _paint(self, text: str) -> str:
        if self._has_colour and isinstance(text, Styled):
            return f"\x1b[{_COLOURS[text.style]}m{printable(text)}\x1b[0m"
        return printable(text)
