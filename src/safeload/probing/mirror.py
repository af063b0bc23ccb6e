"""Keeps a child like the host: the same libraries, in the same order and scope."""

from __future__ import annotations

import errno
from collections.abc import Callable, Sequence

from ..already_loaded import LoadedLibrary
from ..causes import ChildDeath
from ..child import sending
from ..errors import ProbeUnavailableError
from ..parent import Step, StepFailure, never, was_killed
from ..planning.snapshot import HostSnapshot
from ..system import process
from . import replay
from .gaps import Gaps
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
    """

    def __init__(
        self,
        is_cancelled: Callable[[], bool] = never,
        is_warm: bool = False,
        idle: float | None = None,
    ) -> None:
        self.is_cancelled = is_cancelled
        self.is_warm = is_warm
        self.gaps = Gaps()  # of the latest replay
        self._idle = idle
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

    @property
    def has_made_files(self) -> bool:
        """Whether an open in the present child may have made a file, such as a pid file."""
        return bool(self._replica and self._replica.has_made_files)

    def end_child(self, timeout: float = MIN_EXIT_SECONDS) -> ChildDeath | None:
        """End the child, and return how its exit failed if it did.

        An idle child exits normally, so that libraries remove their files. Any other is killed.
        The mirror starts another child when it next needs one.
        """
        replica = self._replica
        if replica is None:
            return None
        is_idle, replica.is_idle = replica.is_idle, False
        replica.child.is_cancelled = self.is_cancelled
        try:
            return replica.child.exit(timeout) if is_idle else None
        finally:
            self._replica = None
            replica.child.close()

    def unload(self, timeout: float) -> ChildDeath | None:
        """Have an idle child run the destructors of what it was asked to open. It is then spent."""
        replica = self._replica
        if replica is None or not replica.is_idle:
            return None
        replica.is_idle, replica.is_spent = False, True
        replica.child.is_cancelled = self.is_cancelled
        failure = replica.run([("unload",)], timeout, is_watched=False).failure
        return failure if isinstance(failure, ChildDeath) else None

    def start(self, snapshot: HostSnapshot, runs_python: bool) -> Replica:
        """Make sure that a child runs which can follow the host. This does not wait for it."""
        settings = snapshot.settings()
        if self._replica is None or not self._replica.can_follow(settings, runs_python):
            self.end_child()
            self._replica = Replica(settings, runs_python)
        self._replica.child.is_cancelled = self.is_cancelled
        return self._replica

    def run(self, snapshot: HostSnapshot, steps: Sequence[Step], timeout: float) -> Outcome:
        """Run steps in a child that mirrors the snapshot."""
        memory_kills = None
        for attempt in range(KILLS_TO_BELIEVE):
            if attempt:
                memory_kills = process.memory_kills()
            replica = self._follow(snapshot, steps, max(timeout, MIN_REPLAY_SECONDS))
            outcome = replica.run(steps, timeout, is_watched=self.is_warm)
            if not replica.is_idle:
                self.end_child()
            if not (was_killed(outcome.failure) or replica.was_lost):
                break
        _raise_if_out_of_memory(outcome.failure, memory_kills)
        return outcome

    def _follow(self, snapshot: HostSnapshot, steps: Sequence[Step], seconds: float) -> Replica:
        """Return a child that has replayed the host, leaving out whatever kills it."""
        needs_python = sending.needs_python(steps)
        if self._replica and not needs_python and self._replica.is_current(snapshot):
            self._replica.child.is_cancelled = self.is_cancelled
            return self._replica

        suspect, deaths = None, 0
        while True:
            if self._replica is None or self._replica.is_new:  # a whole replay lies ahead
                snapshot = replay.with_needed_imports(snapshot)
            runs_python = bool(snapshot.imports) or needs_python
            replica = self.start(snapshot, runs_python)
            was_new = replica.is_new
            memory_kills = process.memory_kills() if deaths else None

            fatal_item, death = None, replica.follow(snapshot.settings(), self._idle, seconds)
            if death is None and not replica.is_in_step(snapshot):
                replayable, left_out = replay.split(snapshot.loaded, seconds)
                if replica.holdings.have_extras(snapshot, replayable, steps):
                    replica.is_idle = True  # so that it exits normally, and is not killed
                    self.end_child()
                    continue
                fatal_item, death = replica.catch_up(snapshot, replayable, seconds)
                self._note_gaps(replica, snapshot, left_out)
            if death is None:
                return replica

            self.end_child()
            if not was_new:  # the child may have been stopped or killed while it was idle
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
        has_replaced = any(library.deleted for library in snapshot.loaded)
        self.gaps = Gaps(left_out + refused, replica.missing_aliases, has_replaced)
        is_exact = not self.gaps.has_any
        is_in_step = (
            self.is_warm and is_exact and not replica.holdings.have_extras(snapshot, (), ())
        )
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
