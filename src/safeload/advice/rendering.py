"""Lays a diagnosis out as lines. Every command, exception and log record goes through here."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TextIO

from ..base.problems import Command, Fix, Problem
from ..base.record import Record
from ..base.shadows import StandardLibraryFirst
from ..base.text import printable
from ..catalog.packages import sites_in

_MIN_WIDTH = 40
_SHOWN_NAMES = 5
# Seven or more names in a row, as `text.listed` joins them.
_LONG_LIST = re.compile(r"(?<!\S)(?:[^\s,]+, ){5,}[^\s,]+ and [^\s,]+")
_INDENT = "  "


class Renderer(Record):
    """Lays prose out. The default suits an exception, which keeps everything whole."""

    width: int | None = None
    sites: tuple[str, ...] = ()  # a path under one of these folders is given relative to it
    shortens_lists: bool = False

    @classmethod
    def for_output(cls, stream: TextIO | None, prefix: str) -> Renderer:
        """Return the renderer for a command's words about the environment at `prefix`."""
        width = None
        with suppress(OSError, ValueError):
            width = os.get_terminal_size(stream.fileno()).columns if stream else None
        with suppress(KeyError, ValueError):
            width = int(os.environ["COLUMNS"])
        return cls(max(width, _MIN_WIDTH) if width else None, tuple(sites_in(prefix)), True)

    def problem(self, problem: Problem, start: str) -> Iterator[str]:
        """Yield the lines of a problem. The headline follows `start`."""
        yield from self.prose(problem.headline, start)
        yield from self.details(problem.facts, problem.fixes, _indent_of(start) + _INDENT)

    def details(
        self, facts: Iterable[str], fixes: Iterable[Fix], indent: str = _INDENT
    ) -> Iterator[str]:
        """Yield the facts and then the fixes. A command ends its line, and is never changed."""
        for fact in facts:
            yield from self.prose(fact, indent)
        for number, fix in enumerate(fixes):
            start = indent + ("Or: " if number else "Fix: ")
            for line, text in zip(fix.lines, fix.punctuated_lines, strict=True):
                if isinstance(line, Command):
                    yield start + printable(text)
                else:  # a fix needs all its names, and folders that can be used anywhere
                    yield from Renderer(self.width).prose(text, start)
                start = indent + 2 * _INDENT

    def prose(self, text: str, start: str = "") -> list[str]:
        """Return the lines of a sentence that follows `start`."""
        for site in self.sites:
            text = text.replace(os.path.join(site, ""), "")
        if self.shortens_lists:
            text = _LONG_LIST.sub(_first_names, text)
        if self.width is None:
            return [start + printable(text)]
        with StandardLibraryFirst():  # only a terminal needs it
            import textwrap

        return textwrap.wrap(
            printable(text),
            self.width,
            initial_indent=start,
            subsequent_indent=_indent_of(start) + 2 * _INDENT,
            break_long_words=False,
            break_on_hyphens=False,
        )


def _first_names(match: re.Match[str]) -> str:
    names = match[0].replace(" and ", ", ").split(", ")
    return f"{', '.join(names[:_SHOWN_NAMES])} and {len(names) - _SHOWN_NAMES} more"


def _indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]
