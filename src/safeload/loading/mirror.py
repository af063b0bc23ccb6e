"""A child that looks like the host: the same libraries, in the same order and scope."""

from __future__ import annotations

import errno
import os

from .. import sending
from .._util import files
from .._util.record import Record
from ..errors import ProbeUnavailableError
from ..parent import Child, Failure
from ..system import loader, process, refusals
from . import gaps
from .gaps import file_of
from .order import replay_order

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from ..already_loaded import LoadedLibrary
    from ..parent import Step
    from .gaps import File

# A host library that hangs is left out, and a very short timeout must not decide that.
MIN_REPLAY_SECONDS = 2
_KILLS = 3  # a child is killed this often before we believe that it does so itself
_FOOTPRINT = ("footprint",)


class Outcome(Record):
    values: list[Any]  # of the steps that passed
    failure: Failure | None  # of the next one
    output: str


class Mirror:
    """Keeps its child for as long as that holds nothing that it was not asked to hold."""

    def __init__(self) -> None:
        self.cancelled: Callable[[], bool] = lambda: False
        self.is_warm = False  # the child is meant to outlive the call
        self.absent: list[LoadedLibrary] = []  # the host's libraries that the child lacks
        self._child: Child | None = None
        self._setting: object = None
        self._holds: dict[File, bool] = {}  # and whether it is global
        self._refused: set[File] = set()
        self._is_fresh = False

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()

    def start(self, host: Sequence[LoadedLibrary], runs_python: bool = False) -> Child:
        """A child with the host's settings. It starts up while the caller goes on working."""
        environment, arguments = loader.child_settings(r.path for r in host if r.preloaded)
        setting = runs_python, dict(environment), arguments, _circumstances()
        if self._child is None or self._setting != setting:
            self.close()
            self._child = Child(environment, arguments, runs_python=runs_python)
            self._setting, self._holds, self._refused, self._is_fresh = setting, {}, set(), True
        self._child.cancelled = self.cancelled
        return self._child

    def follow(
        self, host: Sequence[LoadedLibrary], timeout: float, steps: Sequence[Step] = ()
    ) -> Child:
        """A child that has replayed `host`, and holds nothing else but what `steps` will open."""
        runs_python = any(step[0] in sending.PYTHON_VERBS for step in steps)
        patience = max(timeout, MIN_REPLAY_SECONDS)
        if not self._can_become(host, steps, patience):
            self.close()

        suspect, deaths = None, 0
        while True:
            child = self.start(host, runs_python)
            was_fresh, self._is_fresh = self._is_fresh, False
            kills = process.memory_kills() if deaths else None
            death = self._replay(child, host, patience, runs_python)
            if death is None:
                return child
            self.close()
            victim, failure = death
            if not was_fresh:  # it may have been stopped or killed while it was idle
                continue
            _raise_if_out_of_memory(failure, kills)
            deaths, suspect = (deaths + 1 if victim == suspect else 1), victim
            # One death may be someone else's doing, so it takes more to blame a library.
            if failure.status != "timeout" and deaths < (_KILLS if failure.killed else 2):
                continue
            if victim is None:
                raise ProbeUnavailableError(f"the child {failure.text} before it loaded anything")
            gaps.leave_out(victim, failure.text, patience if failure.status == "timeout" else None)

    def _can_become(
        self, host: Sequence[LoadedLibrary], steps: Sequence[Step], patience: float
    ) -> bool:
        """Whether loading more, for nothing can be unloaded, gets the child to that state."""
        wanted = {file_of(r): r.is_global for r in host}
        # What `steps` open must come after all of the host's, so only then may it be there yet.
        if all(file_of(r) in self._holds for r in gaps.split(host, patience)[0]):
            for file, is_global in _opened_by(steps).items():
                wanted[file] = is_global or wanted.get(file, False)
        return all(file in wanted and held <= wanted[file] for file, held in self._holds.items())

    def _replay(
        self, child: Child, host: Sequence[LoadedLibrary], timeout: float, runs_python: bool
    ) -> tuple[LoadedLibrary | None, Failure] | None:
        """Bring the child up to date. If it dies, say how, and of which library."""
        replayed, left_out = gaps.split(host, timeout)
        todo = [
            (resident, is_global)
            for resident, is_global in replay_order(replayed)
            if self._holds.get(file_of(resident), -1) < is_global
        ]
        steps = [("replay", os.fsencode(resident.path), is_global) for resident, is_global in todo]
        first = sending.adoption() if runs_python else _FOOTPRINT  # which also shows that it lives
        if failure := child.send([first, *steps], timeout):
            return None, failure
        for resident, is_global in ((None, False), *todo):
            answer = child.receive(timeout)
            if isinstance(answer, Failure) and (answer.status or not resident):
                return resident, answer
            if resident:
                self._holds[file_of(resident)] = is_global
                if isinstance(answer, Failure):
                    refusal = refusals.explain(answer.text, resident.path, (), ())
                    self._refused.add(file_of(resident))
                    gaps.warn(f"{resident.path} cannot be loaded again: {refusal.message}")
        self.absent = left_out + [r for r in replayed if file_of(r) in self._refused]
        child.take_output()
        return None

    def run(self, host: Sequence[LoadedLibrary], steps: Sequence[Step], timeout: float) -> Outcome:
        """Run `steps` in a mirror of `host`."""
        kills = None
        for remaining in reversed(range(_KILLS)):
            child = self.follow(host, timeout, steps)
            values, failure, is_clean = self._run_watched(child, steps, timeout)
            outcome = Outcome(values, failure, child.take_output())
            for file, is_global in _opened_by(steps).items():
                self._holds[file] = is_global or self._holds.get(file, False)
            if failure or not is_clean:
                self.close()
            if not (failure and failure.killed and remaining):
                break
            kills = process.memory_kills()
        if failure:
            _raise_if_out_of_memory(failure, kills)
        return outcome

    def _run_watched(
        self, child: Child, steps: Sequence[Step], timeout: float
    ) -> tuple[list[Any], Failure | None, bool]:
        """Also says whether the child may be kept.

        It may not if it ran the user's Python, or gained a library other than by an `open`. Nor
        if it gained a descriptor: that may be a lock, which the host is about to want.
        """
        if any(step[0] in sending.PYTHON_VERBS for step in steps):
            return *child.run(steps, timeout), False
        if not self.is_warm:
            return *child.run(steps, timeout), True
        watched = [each for step in steps for each in (_FOOTPRINT, step)] + [_FOOTPRINT]
        values, failure = child.run(watched, timeout)
        if failure and len(values) % 2 == 0 and values:
            values.pop()  # it died just after a step, so that step did not really pass
        marks = [mark if isinstance(mark, list) else [] for mark in values[::2]]
        is_clean = all(
            after == before or (step[0] == "open" and after[1:] == before[1:])
            for step, before, after in zip(steps, marks, marks[1:], strict=False)
        )
        return values[1::2], failure, is_clean


def _opened_by(steps: Sequence[Step]) -> dict[File, bool]:
    opened: dict[File, bool] = {}
    for verb, *arguments in steps:
        if verb == "open":
            file = (path := os.fsdecode(arguments[0])), files.identity(path)
            opened[file] = arguments[1] or opened.get(file, False)
    return opened


def _raise_if_out_of_memory(failure: Failure, kills_before: int | None) -> None:
    if failure.killed and kills_before is not None and process.memory_kills() > kills_before:
        raise OSError(errno.ENOMEM, "the system killed the child for want of memory")


def _circumstances() -> object:
    """What a child inherits that decides which files it can open."""
    user = [getattr(os, name, int)() for name in ("geteuid", "getegid")]  # Windows has neither
    return files.identity(os.curdir), user
