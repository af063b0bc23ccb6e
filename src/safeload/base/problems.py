"""A diagnosis as data: a headline, facts and fixes. `rendering` lays one out for people."""

from __future__ import annotations

from .record import Record
from .results import Conflict

SEVERITIES = ("error", "warning", "note")  # worst first


class Command(str):
    """Text to copy as it is: a shell's command, a variable's setting, or a call in Python."""


class Fix(Record):
    """One way to cure a problem. Each line is a sentence or a `Command`, and all are needed."""

    lines: tuple[str, ...]
    is_tried: bool = False  # it has worked, in a child or on the program itself

    @property
    def punctuated_lines(self) -> list[str]:
        """The lines, with a colon after each sentence that leads to a command."""
        return list(map(_introducing, self.lines, (*self.lines[1:], "")))

    def __str__(self) -> str:
        return "\n".join(self.punctuated_lines)


Fixes = tuple[Fix, ...]  # alternatives, the best first


def _introducing(line: str, following: str) -> str:
    is_introduction = isinstance(following, Command) and not isinstance(line, Command)
    return f"{line}:" if is_introduction else line


def fix(*parts: str | Fix) -> Fix:
    """Make one fix of some lines, and of other fixes."""
    lines: list[str] = []
    for part in parts:
        lines += part.lines if isinstance(part, Fix) else [part]
    return Fix(tuple(lines))


def either(*alternatives: str | Fix | None) -> Fixes:
    """List alternative fixes. None stands for one that does not apply."""
    return tuple([fix(each) if isinstance(each, str) else each for each in alternatives if each])


class Problem(Record):
    """One problem. The headline names the package and the fault. Callers see a `Conflict`."""

    kind: str
    severity: str
    paths: tuple[str, ...]
    headline: str
    facts: tuple[str, ...] = ()
    fixes: Fixes = ()
    packages: tuple[str, ...] = ()
    how: str = ""  # how its files fail, in words that are the same on every machine

    @property
    def rank(self) -> int:
        """A key that sorts problems worst first."""
        return SEVERITIES.index(self.severity)

    @property
    def message(self) -> str:
        """The headline and the facts, on one line."""
        return f"{self.headline}: {'. '.join(self.facts)}" if self.facts else self.headline

    def with_facts(self, *facts: str) -> Problem:
        """Return a copy with some more facts."""
        return self._replace(facts=(*self.facts, *facts))

    def as_note(self) -> Problem:
        """Return the problem as a mere fact. A note carries no fix, unless one was tried."""
        return self._replace(
            severity="note", fixes=tuple([each for each in self.fixes if each.is_tried])
        )

    def to_conflict(self) -> Conflict:
        """Return the public form."""
        remedy = "\nOr: ".join(map(str, self.fixes))
        return Conflict(self.kind, self.severity, self.paths, self.message, remedy, self.packages)
