"""Keeps a child like the host: the same libraries, in the same order and scope."""

from __future__ import annotations

import errno
from collections.abc import Callable, Sequence

from ..already_loaded import LoadedLibrary
from ..base import forks
from ..base.causes import ChildDeath
from ..base.errors import ProbeUnavailableError
from ..parent import Step, StepFailure, never, was_killed
from ..steps import sending
from ..steps.protocol import FREE, WATCHED
from ..system import loader, process
from . import replay
from .gaps import Gaps
from .host import HostSnapshot
from .replay import Subject, file_of
from .replica import Outcome, Replica

# A host library that hangs is left out, and a very short timeout must not decide that.
MIN_REPLAY_SECONDS = 2
MIN_EXIT_SECONDS = 2
# One death may be another process's doing. It takes this many to believe a SIGKILL, or any other.
KILLS_TO_BELIEVE, _DEATHS_TO_BELIEVE = 3, 2


class Mirror:
    """Manages a child that replays the host's libraries. Restarts it if it has anything extra.

    The `with` block that holds a mirror is its one owner, and ends the child.
    A warm mirror keeps its child while the host loads, for the next call to use.
    With `idle`, the child exits by itself after that many seconds without a call.
    `mode` is how candidates are opened. CONFINED is for a snapshot that has only some of the host's
    libraries, because a candidate could bring the others in as its dependencies.
    """

    def __init__(
        self,
        is_cancelled: Callable[[], bool] = never,
        is_warm: bool = False,
        idle: float | None = None,
        mode: str = WATCHED,
    ) -> None:
        forks.reset_if_forked()  # every loading call starts here
        self.is_cancelled = is_cancelled
        self.is_warm = is_warm
        self.mode = mode
        self.gaps = Gaps()  # of the latest replay
        self.can_watch = False  # whether the latest child could
        self._idle = idle
        self._has_dropped_preloads = False
        self._replica: Replica | None = None

    def __enter__(self) -> Mirror:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        is_interrupted = error is not None and not isinstance(error, Exception)
        if self._replica and is_interrupted:  # Ctrl-C, or a cancellation
            self._replica.is_idle = False
        self.end_child()

    @property
    def keeps_child(self) -> bool:
        """Whether the child may live on while the host loads."""
        return self.is_warm and not (self._replica and self._replica.is_spent)

    def retire_child(self) -> None:
        """Keep the present child from serving another call."""
        if self._replica:
            self._replica.is_spent = True

    def end_child(self) -> None:
        """End the child. The mirror starts another when it next needs one.

        An idle child that may have made files exits normally, so that its libraries remove those.
        Any other child is killed.
        """
        if self._replica and not self._replica.may_have_made_files:
            self._replica.is_idle = False
        self.exit_child(MIN_EXIT_SECONDS, runs_all_destructors=False)

    def exit_child(self, timeout: float, runs_all_destructors: bool) -> ChildDeath | None:
        """Have an idle child exit normally, and return how that failed if it did.

        The destructors of the host's libraries run only if asked for, and if the child is watched.
        """
        replica = self._replica
        if replica is None:
            return None
        is_idle, replica.is_idle = replica.is_idle, False
        replica.child.is_cancelled = self.is_cancelled
        try:
            return replica.exit(timeout, runs_all_destructors) if is_idle else None
        finally:
            self._replica = None
            replica.child.close()

    def start(self, snapshot: HostSnapshot, runs_python: bool) -> Replica:
        """Make sure that a child runs which can follow the host. This does not wait for it."""
        settings = snapshot.settings()
        if self._replica is None or not self._replica.can_follow(settings, runs_python):
            self.end_child()
            variables = settings.environment
            if "LD_PRELOAD" in variables and self.mode != FREE and loader.HAS_SCOPES:
                from . import preloads

                self._has_dropped_preloads = preloads.are_harmful(variables)
                variables = preloads.without(variables) if self._has_dropped_preloads else variables
            self._replica = Replica(settings, variables, runs_python)
        self._replica.child.is_cancelled = self.is_cancelled
        return self._replica

    def run(
        self, snapshot: HostSnapshot, steps: Sequence[Step], timeout: float, mode: str
    ) -> Outcome | None:
        """Run steps in a child that mirrors the snapshot.

        Returns None if the mode is WATCHED, and the steps could only be run freely.
        """
        if mode == FREE and self._replica and self._replica.is_wholly_watched:
            self.end_child()
        memory_kills = None
        for attempt in range(KILLS_TO_BELIEVE):
            if attempt:
                memory_kills = process.memory_kills()
            replica = self._follow(snapshot, steps, max(timeout, MIN_REPLAY_SECONDS), mode)
            self.can_watch = replica.can_watch
            actual_mode = self._choose_mode(mode, steps)
            if actual_mode is None:
                replica.is_idle = True
                return None
            outcome = replica.run(steps, timeout, actual_mode, self.is_warm, bool(snapshot.plans))
            if not replica.is_idle:
                self.end_child()
            if not (was_killed(outcome.failure) or replica.was_lost):
                break
        _raise_if_out_of_memory(outcome.failure, memory_kills)
        is_stopped = isinstance(outcome.failure, ChildDeath) and outcome.failure.is_stopped
        return None if is_stopped and mode == WATCHED else outcome

    def _choose_mode(self, wanted: str, steps: Sequence[Step]) -> str | None:
        """Choose the mode for some steps. None means that only the caller can allow a free run."""
        if wanted != WATCHED:
            return wanted
        if self.gaps.loadable:
            return WATCHED if self.can_watch else None
        # A child that is used only once gains nothing from being watched. Free, it opens libraries
        # on the same thread as the Python code that uses them.
        has_check = any(step[0] == "check" for step in steps)
        is_used_once = has_check or (sending.needs_python(steps) and not self.is_warm)
        return WATCHED if self.can_watch and not is_used_once else FREE

    def _follow(
        self, snapshot: HostSnapshot, steps: Sequence[Step], seconds: float, mode: str
    ) -> Replica:
        """Return a child that has replayed the host, leaving out whatever kills it."""
        needs_python = sending.needs_python(steps)
        if self._replica and not needs_python and self._replica.is_current(snapshot):
            self._replica.child.is_cancelled = self.is_cancelled
            return self._replica

        suspect, deaths = None, 0
        while True:
            runs_python = bool(snapshot.imports) or needs_python
            replica = self.start(snapshot, runs_python)
            was_new = replica.is_new
            memory_kills = process.memory_kills() if deaths else None

            fatal_item, death = None, replica.follow(snapshot.settings(), self._idle, seconds)
            if death is None and not replica.is_in_step(snapshot):
                replayable, left_out = replay.split(snapshot, seconds)
                if replica.holdings.have_extras(snapshot, replayable, steps):
                    replica.is_idle = True  # so that it exits normally, and is not killed
                    self.end_child()
                    continue
                fatal_item, death = replica.catch_up(snapshot, replayable, seconds, mode)
                self._note_gaps(replica, snapshot, left_out)
            if death is None:
                return replica

            self.end_child()
            if not was_new:  # the child may have been stopped or killed while it was idle
                continue
            if death.is_stopped:  # the next child confines the library
                continue
            _raise_if_out_of_memory(death, memory_kills)
            if fatal_item != suspect:  # only repeated deaths of one library count against it
                suspect, deaths = fatal_item, 0
            deaths += 1
            if deaths >= _deaths_to_believe(death):
                _give_up_on(fatal_item, death, snapshot, seconds)

    def _note_gaps(
        self, replica: Replica, snapshot: HostSnapshot, left_out: list[LoadedLibrary]
    ) -> None:
        refused = [each for each in snapshot.loaded if file_of(each) in replica.refused]
        denied = replay.denied_among(snapshot)
        if self._has_dropped_preloads:
            denied += [library for library in snapshot.loaded if library.preloaded]
        self.gaps = Gaps(snapshot, left_out + refused, replica.missing_aliases, denied)
        is_in_step = self.is_warm and not replica.holdings.have_extras(snapshot, (), ())
        replica.mark_in_step(snapshot if is_in_step else None)


def _deaths_to_believe(death: ChildDeath) -> int:
    if death.status == "timeout":
        return 1
    return KILLS_TO_BELIEVE if was_killed(death) else _DEATHS_TO_BELIEVE


def _give_up_on(
    fatal_item: Subject | None, death: ChildDeath, snapshot: HostSnapshot, seconds: float
) -> None:
    if fatal_item is None:
        raise ProbeUnavailableError(f"the child {death.fate} before it loaded anything")
    replay.give_up_on(fatal_item, death, snapshot, seconds)


def _raise_if_out_of_memory(failure: StepFailure | None, kills_before: int | None) -> None:
    if was_killed(failure) and kills_before is not None and process.memory_kills() > kills_before:
        raise OSError(errno.ENOMEM, "the system ran out of memory and killed the child")
