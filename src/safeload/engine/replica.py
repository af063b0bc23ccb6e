"""One child of a mirror, and the account of what that child holds."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence

from ..already_loaded import LoadedLibrary
from ..base import files, paths
from ..base.causes import ChildDeath, StepError
from ..base.errors import ProbeUnavailableError
from ..base.record import Record
from ..parent import SpawnedChild, Step, StepFailure, was_killed
from ..steps import interpreter, sending
from ..steps.protocol import CONFINED, FREE, RUN_VARIABLE, WATCHED
from ..system import native, process, refusals
from . import replay, traces
from .holdings import Holdings
from .host import HostSnapshot, Settings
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
    """A child that starts with `variables`, follows the host, and then runs steps."""

    def __init__(self, settings: Settings, variables: dict[str, str], runs_python: bool) -> None:
        environment = dict(variables)
        interpreter.withhold(environment, [RUN_VARIABLE])  # a guard there would hide each crash
        self.child = SpawnedChild(environment, runs_python=runs_python)
        self.holdings = Holdings()
        self.refused: set[File] = set()  # the files that the child's loader would not replay
        self.missing_aliases: list[str] = []  # the names that only the host's libraries serve
        self.can_watch = False  # known after the first `follow`
        self.is_new = True
        self.is_idle = False  # the child has loaded something, and waits for more steps
        self.is_spent = False  # the child must not be used for another call
        self.was_lost = False  # the child has ended, and no step is to blame
        self._runs_python = runs_python
        self._mode: str | None = None  # that of the latest steps
        self._has_imported_descriptors = False
        self._has_watched_replay = False  # so a thread of a replayed library may be watched
        self._replayed_paths: set[str] = set()
        self._settings = settings
        self._stack_size: int | None = None
        self._footprint: object = None  # None if it is out of date
        self._difference_in_step: list[int] | None = None  # see `is_in_step`

    @property
    def is_wholly_watched(self) -> bool:
        """Whether the child's main thread is watched, so that no destructor can do harm."""
        return self._mode == WATCHED and not self._runs_python

    @property
    def may_have_made_files(self) -> bool:
        """Whether any code has run in the child that was neither confined nor watched."""
        return self._runs_python or self._mode == FREE or not self.can_watch

    def exit(self, seconds: float, runs_all_destructors: bool) -> ChildDeath | None:
        """Have an idle child exit normally. Return how that went wrong, if it did."""
        if runs_all_destructors and self.is_wholly_watched:
            death = self.child.exit(seconds)
        else:
            from .destructors import exit_sparing_host

            death = exit_sparing_host(self.child, self._replayed_paths, seconds)
        return self._mark_if_stopped(death) if death else None

    def _mark_if_stopped(self, death: ChildDeath) -> ChildDeath:
        has_ended = death.status != "timeout"
        if has_ended and (self._mode == WATCHED or self._has_watched_replay):
            return death._replace(is_stopped=process.was_stopped((death.signal, death.exit_code)))
        return death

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
        """Send the host's settings.

        This also shows that the child lives, before a library can be blamed for its death.
        """
        variables = [tuple(map(os.fsencode, pair)) for pair in settings.environment.items()]
        self._stack_size = native.thread_stack_size()
        inherited = variables, settings.dll_directories, settings.limits
        steps: list[Step] = [("follow", *inherited, self._stack_size, idle, self._runs_python)]
        if self._runs_python:
            steps.insert(0, sending.adoption())
        self.is_new = self.is_idle = False
        values, failure = self.child.run(steps, seconds)
        _raise_if_refused(failure)
        match values[len(steps) - 1 :]:
            case [[bool(can_watch), footprint]]:
                self._settings, self.can_watch, self._footprint = settings, can_watch, footprint
        return failure if isinstance(failure, ChildDeath) else None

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
        self, snapshot: HostSnapshot, libraries: Sequence[LoadedLibrary], seconds: float, mode: str
    ) -> tuple[Subject | None, ChildDeath | None]:
        """Replay what the child lacks. If it dies, return the fatal item and the death.

        `mode` is that of the steps that will follow. Only before watched steps is a replay watched.
        """
        replays = [each for each in replay.in_order(libraries) if self.holdings.lacks(*each)]
        first_mode = WATCHED if mode == WATCHED and self.can_watch else CONFINED
        modules = self.holdings.modules
        replay_steps = replay.steps_for(replays, snapshot.imports, modules, seconds, first_mode)
        steps = [("start_replay",), *[step for _, step in replay_steps], ("finish_replay",)]
        self.child.send([*steps, _FOOTPRINT], seconds)
        self._replayed_paths.update(library.path for library, _ in replays)
        answer = self._receive_or_raise(seconds)
        if isinstance(answer, ChildDeath):
            return None, answer
        for subject, step in replay_steps:
            death = self._await_replay_of(subject, step[-1] == WATCHED, seconds)
            if death:
                return subject, death
        for library, is_global in replays:
            self.holdings.add_replayed(library, is_global)

        aliases = self._receive_or_raise(seconds)
        last = aliases if isinstance(aliases, ChildDeath) else self.child.receive(seconds)
        if isinstance(last, ChildDeath):  # a library's timer or thread has ended the child
            return replay_steps[-1][0] if replay_steps else None, self._mark_if_stopped(last)
        if any(isinstance(subject, str) for subject, _ in replay_steps):
            # An import runs free, and may have opened a socket that takes the host's traffic.
            self._has_imported_descriptors |= traces.keeps_descriptor(self._footprint, last)
        self._footprint = last
        self.missing_aliases = traces.split_names(aliases) if isinstance(aliases, bytes) else []
        return None, None

    def _await_replay_of(
        self, subject: Subject, is_watched: bool, seconds: float
    ) -> ChildDeath | None:
        """Wait for one step of a replay, and note its result."""
        self._has_watched_replay |= is_watched
        answer = self.child.receive(seconds)
        death = self._mark_if_stopped(answer) if isinstance(answer, ChildDeath) else None
        if isinstance(subject, str):
            self.holdings.modules.add(subject)
            return death
        if is_watched and not was_killed(death):
            replay.reaches_outside[file_of(subject)] = bool(death and death.is_stopped)
        if isinstance(answer, StepError):
            refusals.interpret(answer, subject.path, (), ())  # raises if it was a shortage
            self.refused.add(file_of(subject))
            replay.warn(f"{subject.path} cannot be loaded again: {answer.text}")
        return death

    def _receive_or_raise(self, seconds: float) -> Any:
        answer = self.child.receive(seconds)
        _raise_if_refused(answer)
        return answer

    def run(
        self, steps: Sequence[Step], timeout: float, mode: str, is_warm: bool, is_set: bool
    ) -> Outcome:
        """Run steps, and open their libraries in a mode.

        A warm child is to outlive the host's own load, so its footprint is taken after each step.
        `is_set` says that the steps go on from those of a set's earlier members.
        """
        self.child.take_output()  # the host's libraries printed this, and not the candidate
        # A member of a set is to see the variables that the earlier members have set.
        restores_variables = not is_set or self._mode is None
        self.is_idle, self._footprint, self._mode = False, None, mode
        stride = 2 if is_warm else 1
        batch: list[Step] = [("begin", mode, restores_variables)]
        for step in steps:
            batch += [step, _FOOTPRINT] if is_warm else [step]
        answers, failure = self.child.run(batch, timeout)
        if not answers:
            _raise_if_refused(failure)
        self.was_lost = not answers

        # A step has not really passed if the child died before the footprint after it.
        footprints = answers[::stride]
        values = answers[1::stride][: len(footprints[1:])]
        for index, (step, value) in enumerate(zip(steps, values, strict=False)):
            self._note_holdings(step, value)
            self.is_spent |= traces.spoils_child(step, value)
            if is_warm:
                before, after = footprints[index : index + 2]
                self.is_spent |= traces.changes_footprint(step, mode == WATCHED, before, after)
        if is_warm and failure is None:
            self._footprint = footprints[-1]

        # Where a child can be watched, it runs libraries freely only when they need to reach out.
        self.is_spent |= self._has_imported_descriptors or (self.can_watch and mode == FREE)
        self.is_idle = not isinstance(failure, ChildDeath)
        if isinstance(failure, ChildDeath):
            failure = self._mark_if_stopped(failure)
            self.was_lost |= failure.is_stopped and mode != WATCHED  # by a replayed thread
        if failure:
            # Programs try absent libraries all the time, and a refused open leaves nothing behind.
            is_plain_refusal = self.is_idle and steps[len(values)][0] == "open_as"
            self.is_spent |= not is_plain_refusal
        return Outcome(values, failure, self.child.take_output(), self.child.take_events())

    def _note_holdings(self, step: Step, value: object) -> None:
        self.holdings.add_step(step)
        if step[0] == "open_as":
            for path in map(paths.absolute, traces.added_by(value)[:1]):
                self.holdings.add((path, files.identity(path)), native.has_global_flag(step[2]))


def _raise_if_refused(answer: object) -> None:
    """Raise if the answer to one of the child's set-up steps is an error."""
    if isinstance(answer, StepError):
        raise ProbeUnavailableError(f"the child could not set itself up: {answer.text}")
