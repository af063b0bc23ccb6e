"""One child of a mirror, and the account of what that child holds."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence

from .._util import files, paths
from .._util.record import Record
from ..already_loaded import LoadedLibrary
from ..causes import ChildDeath, StepError
from ..child import interpreter, sending
from ..child.protocol import RUN_VARIABLE
from ..errors import ProbeUnavailableError
from ..parent import Child, Step, StepFailure
from ..planning.snapshot import HostSnapshot, Settings
from ..system import native, refusals
from . import replay, traces
from .holdings import Holdings
from .replay import File, Subject, file_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOOTPRINT = ("footprint",)


class Outcome(Record):
    """What came of some steps."""

    values: list[Any]  # one for each step that passed
    failure: StepFailure | None  # how the next step failed
    output: str = ""
    events: Sequence[Any] = ()


class Replica:
    """A child that follows the host, and then runs steps."""

    def __init__(self, settings: Settings, runs_python: bool) -> None:
        environment = dict(settings.environment)
        interpreter.withhold(environment, [RUN_VARIABLE])  # a guard there would hide each crash
        self.child = Child(environment, runs_python=runs_python)
        self.holdings = Holdings()
        self.refused: set[File] = set()  # the files that the child's loader would not replay
        self.missing_aliases: list[str] = []  # the names that only the host's libraries serve
        self.is_new = True
        self.is_idle = False  # the child has loaded something, and waits for more steps
        self.is_spent = False  # the child is no longer like the host, whatever it holds
        self.was_lost = False  # the child ended while it was idle, so no step is to blame
        self.has_made_files = False  # an open may have made one, such as a pid file
        self._runs_python = runs_python
        self._settings = settings._replace(dll_directories=[])  # those are not inherited
        self._stack_size: int | None = None
        self._footprint: object = None  # None if it is out of date
        self._difference_in_step: list[int] | None = None  # see `is_in_step`

    def can_follow(self, settings: Settings, runs_python: bool) -> bool:
        """Say whether the child can take on a host's settings without a restart."""
        return (
            not self.is_spent
            and (self._runs_python or not runs_python)
            and settings.working_directory == self._settings.working_directory
            and settings.user_and_group == self._settings.user_and_group
            and (self.is_new or self.child.is_reachable())
        )

    def follow(self, settings: Settings, idle: float | None, seconds: float) -> ChildDeath | None:
        """Forward what has changed, other than libraries.

        This also shows that the child lives, before a library can be blamed for its death.
        """
        variables = _changes(self._settings.environment, settings.environment)
        folders = settings.dll_directories
        new_folders = None if folders == self._settings.dll_directories else folders
        self._stack_size = native.thread_stack_size()
        steps: list[Step] = [("follow", variables, new_folders, self._stack_size, idle)]
        if self._runs_python:
            steps.insert(0, sending.adoption())
        self.is_new = self.is_idle = False
        values, failure = self.child.run(steps, seconds)
        if isinstance(failure, StepError):
            raise ProbeUnavailableError(f"the child could not set itself up: {failure.text}")
        if failure is None:
            self._settings, self._footprint = settings, values[-1]
        return failure

    def is_current(self, snapshot: HostSnapshot) -> bool:
        """Say whether there is nothing to follow and nothing to replay."""
        return (
            not self.is_spent
            and self.is_in_step(snapshot)
            and self._settings == snapshot.settings()
            and self._stack_size == native.thread_stack_size()
            and self.child.is_reachable()
        )

    def is_in_step(self, snapshot: HostSnapshot) -> bool:
        """Say whether the host has made just the child's loads since `mark_in_step`.

        The loader's counts tell, at a cost that does not grow with the number of libraries.
        """
        return (
            self._difference_in_step is not None
            and self._difference_in_step == self._count_difference(snapshot)
        )

    def mark_in_step(self, snapshot: HostSnapshot | None) -> None:
        """Note that the child has exactly a snapshot's libraries. None says that it has not."""
        self._difference_in_step = self._count_difference(snapshot) if snapshot else None

    def _count_difference(self, snapshot: HostSnapshot) -> list[int] | None:
        if snapshot.change_counts is None or snapshot.plans or snapshot.imports:
            return None
        match self._footprint:
            case [_, *counts] if all(isinstance(count, int) for count in counts):
                return list(map(operator.sub, snapshot.change_counts, counts))
        return None

    def catch_up(
        self, snapshot: HostSnapshot, libraries: Sequence[LoadedLibrary], seconds: float
    ) -> tuple[Subject | None, ChildDeath | None]:
        """Replay what the child lacks. If it dies, return the fatal item and the death."""
        replays = [each for each in replay.in_order(libraries) if self.holdings.lacks(*each)]
        replay_steps = replay.steps_for(replays, snapshot.imports, self.holdings.modules, seconds)
        self.child.send(
            [*[step for _, step in replay_steps], ("finish_replay",), _FOOTPRINT], seconds
        )
        for subject, _ in replay_steps:
            answer = self.child.receive(seconds)
            if isinstance(answer, ChildDeath):
                return subject, answer
            if isinstance(subject, str):
                self.holdings.modules.add(subject)
            elif isinstance(answer, StepError):
                refusals.interpret(answer, subject.path, (), ())  # raises if it was a shortage
                self.refused.add(file_of(subject))
                replay.warn(f"{subject.path} cannot be loaded again: {answer.text}")
        for library, is_global in replays:
            self.holdings.add_replayed(library, is_global)

        aliases = self.child.receive(seconds)
        if isinstance(aliases, StepError):
            raise ProbeUnavailableError(f"the child could not set itself up: {aliases.text}")
        last = aliases if isinstance(aliases, ChildDeath) else self.child.receive(seconds)
        if isinstance(last, ChildDeath):  # a library's timer or thread has ended the child
            return replay_steps[-1][0] if replay_steps else None, last
        self._footprint = last
        self.missing_aliases = traces.split_names(aliases) if isinstance(aliases, bytes) else []
        return None, None

    def run(self, steps: Sequence[Step], timeout: float, is_watched: bool) -> Outcome:
        """Run steps. A child that is to outlive the host's own load must be watched."""
        self.child.take_output()  # the host's libraries printed this, and not the candidate
        self.is_idle, self._footprint = False, None
        if is_watched:
            values, failure = self._run_watched(steps, timeout)
        else:
            values, failure = self.child.run(steps, timeout)
        for step, value in zip(steps, values, strict=False):
            self._take_note(step, value)
        self.is_idle = not isinstance(failure, ChildDeath)
        if failure:
            # Programs try absent libraries all the time, and a refused open leaves nothing behind.
            is_plain_refusal = self.is_idle and steps[len(values)][0] == "open_as"
            self.is_spent |= not is_plain_refusal
        return Outcome(values, failure, self.child.take_output(), self.child.take_events())

    def _run_watched(
        self, steps: Sequence[Step], timeout: float
    ) -> tuple[list[Any], StepFailure | None]:
        watched = [_FOOTPRINT, *[each for step in steps for each in (step, _FOOTPRINT)]]
        answers, failure = self.child.run(watched, timeout)
        footprints, values = answers[::2], answers[1::2]
        self.was_lost = not answers
        self.is_spent |= any(map(traces.changes_footprint, steps, footprints, footprints[1:]))
        if failure is None:
            self._footprint = footprints[-1]
        # A step has not really passed if the child died before the footprint after it.
        return values[: len(footprints[1:])], failure

    def _take_note(self, step: Step, value: object) -> None:
        self.is_spent |= traces.spoils_child(step, value)
        self.has_made_files |= "files" in traces.effects_of(step, value)
        self.holdings.add_step(step)
        if step[0] == "open_as":
            for path in map(paths.absolute, traces.added_by(value)[:1]):
                self.holdings.add((path, files.identity(path)), native.has_global_flag(step[2]))


def _changes(old: dict[str, str], new: dict[str, str]) -> list[tuple[bytes, bytes | None]]:
    """List the variables that differ, each with its new value or None."""
    if old == new:
        return []
    names = {name for name, _ in old.items() ^ new.items()}
    return [(os.fsencode(name), os.fsencode(new[name]) if name in new else None) for name in names]
