"""A child that looks like the host: the same libraries, in the same order and scope."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Sequence

from .._util import files
from ..already_loaded import LoadedLibrary
from ..causes import ChildDeath, StepError
from ..child import sending
from ..errors import ProbeUnavailableError
from ..parent import Child, Step, StepFailure, never, was_killed
from ..planning.snapshot import HostSnapshot
from ..system import native, process, refusals
from . import replay
from .replay import File, file_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A host library that hangs is left out, and a very short timeout must not decide that.
MIN_REPLAY_SECONDS = 2
MIN_EXIT_SECONDS = 2
# One death may be another process's doing. It takes this many to believe a SIGKILL, or any other.
KILLS_TO_BELIEVE, _DEATHS_TO_BELIEVE = 3, 2
_FOOTPRINT = ("footprint",)

Holdings = dict[File, bool]  # the files that a child has opened, and whether each is global


class Mirror:
    """Manages a child that replays the host's libraries. Restarts it if it has anything extra.

    The `with` block that holds a mirror is its one owner, and ends the child.
    A warm mirror keeps its child while the host loads, for the next call to use.
    """

    def __init__(self, is_cancelled: Callable[[], bool] = never, is_warm: bool = False) -> None:
        self.is_cancelled = is_cancelled
        self.is_warm = is_warm
        self.unreplayed: list[LoadedLibrary] = []  # the host's libraries that the child lacks
        self.missing_aliases: list[str] = []  # the names that only the host's libraries serve
        self._aliases: set[str] = set()  # those that the child has been told of
        self._child: Child | None = None
        self._started_with: object = None
        self._holdings: Holdings = {}
        self._refused: set[File] = set()  # the files that the child's loader would not replay
        self._is_new = False
        self._is_idle = False  # the child has loaded something, and waits for more steps
        self._is_spent = False  # the child is no longer like the host, whatever it holds
        self.has_made_files = False  # an open may have made one, such as a pid file

    def __enter__(self) -> Mirror:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and not isinstance(error, Exception):  # Ctrl-C, or a cancellation
            self._is_idle = False
        self.end_child()

    @property
    def keeps_child(self) -> bool:
        """Whether the child may live on while the host loads."""
        return self.is_warm and not self._is_spent

    def end_child(self, timeout: float = MIN_EXIT_SECONDS) -> ChildDeath | None:
        """End the child, and return how its exit failed if it did.

        An idle child exits normally, so that libraries remove their files. Any other is killed.
        The mirror starts another child when it next needs one.
        """
        child = self._child
        if child is None:
            return None
        is_idle, self._is_idle = self._is_idle, False
        child.is_cancelled = self.is_cancelled
        try:
            return child.exit(timeout) if is_idle else None
        finally:
            self._child = None
            child.close()

    def unload(self, timeout: float) -> ChildDeath | None:
        """Have an idle child run the destructors of what it was asked to open. It is then spent."""
        if self._child is None or not self._is_idle:
            return None
        self._is_idle, self._is_spent = False, True
        self._child.is_cancelled = self.is_cancelled
        _, failure = self._child.run([("unload",)], timeout)
        self._is_idle = not isinstance(failure, ChildDeath)
        return failure if isinstance(failure, ChildDeath) else None

    def start(self, snapshot: HostSnapshot, runs_python: bool) -> Child:
        """Make sure that a child with the host's settings runs. This does not wait for it."""
        settings = snapshot.settings()
        if self._child is None or self._is_spent or self._started_with != (settings, runs_python):
            self.end_child()
            self._child = Child(settings.environment, settings.arguments, runs_python=runs_python)
            self._started_with = settings, runs_python
            self._holdings = {}
            self._refused = set()
            self._aliases = set()
            self.has_made_files = False
            self._is_new = True
            self._is_spent = False
        self._child.is_cancelled = self.is_cancelled
        return self._child

    def run(
        self, snapshot: HostSnapshot, steps: Sequence[Step], timeout: float
    ) -> tuple[list[Any], StepFailure | None, str]:
        """Run steps in a child that mirrors the snapshot.

        Returns the value of each step that passed, how the next step failed, and the output.
        """
        memory_kills = None
        for attempt in range(KILLS_TO_BELIEVE):
            if attempt:
                memory_kills = process.memory_kills()
            child = self._follow(snapshot, steps, max(timeout, MIN_REPLAY_SECONDS))
            values, failure, is_reusable = self._run_steps(child, steps, timeout)
            output = child.take_output()
            _add_opened(self._holdings, steps)
            self.has_made_files |= any(map(_may_have_made_files, steps, values))
            self._is_idle = not isinstance(failure, ChildDeath)
            self._is_spent = failure is not None or not is_reusable
            if not self._is_idle:
                self.end_child()
            if not was_killed(failure):
                break
        _raise_if_out_of_memory(failure, memory_kills)
        return values, failure, output

    def _follow(self, snapshot: HostSnapshot, steps: Sequence[Step], seconds: float) -> Child:
        """Return a child that has replayed the host, leaving out the libraries that kill it."""
        runs_python = _runs_python(steps)
        self.start(snapshot, runs_python)  # if that is impossible, nothing else matters
        suspect, deaths = None, 0
        while True:
            replayable, left_out = replay.split(snapshot.loaded, seconds)
            if self._has_anything_extra(snapshot, replayable, steps):
                self.end_child()
            child = self.start(snapshot, runs_python)
            was_new, self._is_new, self._is_idle = self._is_new, False, False
            memory_kills = process.memory_kills() if deaths else None

            victim, death = self._replay(child, replayable, seconds, runs_python)
            if death is None:
                refused = [each for each in replayable if file_of(each) in self._refused]
                self.unreplayed = left_out + refused
                return child

            self.end_child()
            if not was_new:  # the child may have been stopped or killed while it was idle
                continue
            _raise_if_out_of_memory(death, memory_kills)
            deaths = deaths + 1 if victim == suspect else 1
            suspect = victim
            if deaths >= _deaths_to_believe(death):
                _give_up_on(victim, death, seconds)

    def _has_anything_extra(
        self, snapshot: HostSnapshot, replayable: Sequence[LoadedLibrary], steps: Sequence[Step]
    ) -> bool:
        """Say whether the child has a library, or a global scope, that it should not have."""
        if self._child is None or not self._holdings:
            return False
        allowed = {file_of(library): library.is_global for library in snapshot.loaded}
        # What the steps open must come after all of the host's libraries.
        if all(file_of(library) in self._holdings for library in replayable):
            _add_opened(allowed, steps)
        return not all(_covers(allowed, *holding) for holding in self._holdings.items())

    def _replay(
        self, child: Child, libraries: Sequence[LoadedLibrary], seconds: float, runs_python: bool
    ) -> tuple[LoadedLibrary | None, ChildDeath | None]:
        """Open the libraries that the child lacks. If it dies, return of which one, and how."""
        replays = [
            (library, is_global)
            for library, is_global in replay.in_order(libraries)
            if not _covers(self._holdings, file_of(library), is_global)
            or any(name not in self._aliases for name in replay.aliases_of(library))
        ]
        # The first step shows that the child lives, before a library can be blamed for its death.
        first_step = sending.adoption() if runs_python else _FOOTPRINT
        last_step = "prepare", native.thread_stack_size()
        answer = child.send([first_step, *replay.steps_for(replays), last_step], seconds)
        answer = answer or child.receive(seconds)
        if isinstance(answer, StepError):
            raise ProbeUnavailableError(f"the child could not set itself up: {answer.text}")
        if isinstance(answer, ChildDeath):
            return None, answer

        for library, is_global in replays:
            answer = child.receive(seconds)
            if isinstance(answer, ChildDeath):
                return library, answer
            _hold(self._holdings, file_of(library), is_global)
            self._aliases.update(replay.aliases_of(library))
            if isinstance(answer, StepError):
                refusals.interpret(answer, library.path, (), ())  # raises if it was a shortage
                self._refused.add(file_of(library))
                replay.warn(f"{library.path} cannot be loaded again: {answer.text}")
        answer = child.receive(seconds)
        if isinstance(answer, ChildDeath):  # a library's timer or thread has ended the child
            return replays[-1][0] if replays else None, answer
        self.missing_aliases = os.fsdecode(answer).split("\0") if isinstance(answer, bytes) else []
        child.take_output()  # the host's libraries printed this, and not the candidate
        return None, None

    def _run_steps(
        self, child: Child, steps: Sequence[Step], timeout: float
    ) -> tuple[list[Any], StepFailure | None, bool]:
        """Run steps, and also say whether the child may be used again."""
        if _runs_python(steps):  # the user's code may have changed anything
            return *child.run(steps, timeout), False
        if not self.is_warm:
            values, failure = child.run(steps, timeout)
            return values, failure, not any(map(_had_effects, steps, values))

        watched: list[Step] = [_FOOTPRINT]
        for step in steps:
            watched += [step, _FOOTPRINT]
        answers, failure = child.run(watched, timeout)
        footprints, values = answers[::2], answers[1::2]
        if failure:
            # A step has not really passed if the child died before the footprint after it.
            return values[: len(footprints) - 1], failure, False
        if any(map(_had_effects, steps, values)):
            return values, None, False
        return values, None, all(map(_left_no_trace, steps, footprints, footprints[1:]))


def _runs_python(steps: Sequence[Step]) -> bool:
    return any(verb in sending.PYTHON_VERBS for verb, *_ in steps)


def _covers(holdings: Holdings, file: File, is_global: bool) -> bool:
    """Say whether a file is among the holdings, in this scope or a wider one."""
    return file in holdings and (holdings[file] or not is_global)


def _hold(holdings: Holdings, file: File, is_global: bool) -> None:
    holdings[file] = is_global or holdings.get(file, False)


def _add_opened(holdings: Holdings, steps: Sequence[Step]) -> None:
    for verb, *arguments in steps:
        if verb == "open":
            path = os.fsdecode(arguments[0])
            _hold(holdings, (path, files.identity(path)), is_global=arguments[1])


def _had_effects(step: Step, value: object) -> bool:
    """Say whether an open changed the process, or may have made a file such as a pid file."""
    return step[0] == "open" and bool(value)


def _may_have_made_files(step: Step, value: object) -> bool:
    return step[0] == "open" and isinstance(value, list) and "files" in value


def _left_no_trace(step: Step, before: object, after: object) -> bool:
    """Compare the counts of libraries and descriptors around a step.

    Only an `open` may add libraries. A new descriptor may be a lock that the host will soon want.
    """
    match before, after:
        case [libraries_before, descriptors_before], [libraries_after, descriptors_after]:
            has_same_libraries = step[0] == "open" or libraries_after == libraries_before
            return bool(has_same_libraries and descriptors_after == descriptors_before)
    return False


def _deaths_to_believe(death: ChildDeath) -> int:
    if death.status == "timeout":
        return 1
    return KILLS_TO_BELIEVE if was_killed(death) else _DEATHS_TO_BELIEVE


def _give_up_on(victim: LoadedLibrary | None, death: ChildDeath, seconds: float) -> None:
    if victim is None:
        raise ProbeUnavailableError(f"the child {death.fate} before it loaded anything")
    replay.leave_out(victim, death.fate, seconds if death.status == "timeout" else float("inf"))


def _raise_if_out_of_memory(failure: StepFailure | None, kills_before: int | None) -> None:
    if was_killed(failure) and kills_before is not None and process.memory_kills() > kills_before:
        raise OSError(errno.ENOMEM, "the system ran out of memory and killed the child")
