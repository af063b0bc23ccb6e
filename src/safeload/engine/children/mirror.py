"""Owns one child at a time, and replaces the child when it can no longer be like the host."""

from __future__ import annotations

import errno
from collections.abc import Collection, Sequence

from ...base import forks
from ...base.causes import ChildDeath
from ...base.errors import ProbeUnavailableError
from ...parent import Child, Outcome, State, Waiting, was_killed
from ...steps import Step
from ...steps.mirroring import Begin
from ...system import FREE, WATCHED, machine
from ..host import Host
from . import following, replay
from .gaps import Gaps
from .probe_child import ProbeChild

# A host library that hangs is left out, and a very short timeout must not decide that.
MIN_REPLAY_SECONDS = 2
MIN_EXIT_SECONDS = 2
# Retry before blaming a library: the OOM killer, or another thread, may have ended the child.
MAX_SIGKILL_ATTEMPTS, _MAX_CRASH_ATTEMPTS = 3, 2
_CANNOT_BE_WATCHED = Outcome([], None, ChildDeath("exited", "cannot be watched", is_stopped=True))


class Mirror:
    """Runs plans in a child that is like a host. The `with` block that holds it ends the child.

    `mode` is how candidates are opened. CONFINED is for a host that has only some of this process's
    libraries, because a candidate could bring the others in as its dependencies.
    """

    def __init__(self, mode: str = WATCHED, waiting: Waiting | None = None) -> None:
        forks.reset_if_forked()
        self.mode = mode
        self.waiting = waiting or Waiting()
        self.is_warm = False  # the child may live on while the host loads, for the next call
        self.idle_seconds: float | None = None  # after so long without a call, the child exits
        self.first_child: Child | None = None  # from `spawning.head_start`, until it is used

        # Of the child that ran the latest plan, which may have died of it
        self.gaps = Gaps()
        self.can_watch = False
        self.has_library_threads = False  # before the plan began
        self.latest_mode = mode

        self._child: ProbeChild | None = None

    def __enter__(self) -> Mirror:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        is_interrupted = error is not None and not isinstance(error, Exception)
        if is_interrupted:  # Ctrl-C, or a cancellation
            self._kill_child()
        self.end_child()

    # The child's life

    @property
    def child_pid(self) -> int | None:
        """The id of the child, if one has been started and not ended."""
        return self._child.process.pid if self._child else None

    @property
    def keeps_child(self) -> bool:
        """Whether the child may live on while the host loads."""
        return self.is_warm and self._state is not State.RETIRED

    @property
    def is_exiting(self) -> bool:
        """Whether the child has begun an exit that nothing has waited for."""
        return self._state is State.EXITING

    @property
    def _state(self) -> State | None:
        return self._child.process.state if self._child else None

    def start(self, host: Host, runs_python: bool) -> ProbeChild:
        """Make sure that a child runs which can follow the host. This does not wait for it."""
        settings = host.settings()
        if self._child is None or not self._child.can_follow(settings, runs_python):
            self.end_child()
            drops_preloads = self.mode != FREE and replay.are_preloads_harmful(settings.environment)
            started, self.first_child = self.first_child, None
            self._child = ProbeChild(settings, runs_python, drops_preloads, started)
        self._child.process.waiting = self.waiting
        return self._child

    def retire_child(self) -> None:
        """Keep the present child from serving another call."""
        if self._child:
            self._child.process.retire()

    def end_child(self) -> None:
        """End the child. The mirror starts another when it next needs one.

        A child whose code has run freely exits normally, so that its libraries remove the files
        that the host will want. Any other child is killed.
        """
        if self._child and self._child.has_run_freely:
            self.exit_child(MIN_EXIT_SECONDS, runs_all_destructors=False)
        self._kill_child()

    def end_child_unless_kept(self) -> None:
        """Prepare for the host's own load. A child that is not kept may hold a library's lock."""
        if not self.keeps_child and not self.is_exiting:
            self.end_child()

    def begin_exit(self) -> bool:
        """Have a child that has touched nothing begin to exit. `exit_child` waits for the end."""
        if self._child and self._child.is_wholly_watched and self._state is State.IDLE:
            self._child.process.begin_exit()
        return self.is_exiting

    def exit_child(
        self, timeout: float, runs_all_destructors: bool, new_paths: Collection[str] = ()
    ) -> ChildDeath | None:
        """Have an idle child exit normally, and return how that failed if it did."""
        try:
            if self._child is None:
                return None
            self._child.process.waiting = self.waiting
            return self._child.exit(timeout, runs_all_destructors, new_paths)
        finally:
            self._kill_child()

    def _kill_child(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()

    # Running a plan's steps

    def run(self, host: Host, steps: Sequence[Step], timeout: float, mode: str) -> Outcome:
        """Run steps in a child that mirrors the host, after the steps of the host's own plans.

        In the mode WATCHED, a failure that `is_stopped` means that the steps can only run freely.
        The steps are run again in a new child if the child's death was none of their doing.
        """
        if mode != WATCHED and self._child and self._child.is_wholly_watched:
            self.end_child()
        runs_python = bool(host.imports) or any(step.runs_python for step in steps)
        kills_before = None
        for attempt in range(MAX_SIGKILL_ATTEMPTS):
            if attempt:
                kills_before = machine.oom_kill_count()
            child = self._follow(host, runs_python, max(timeout, MIN_REPLAY_SECONDS), mode)
            self.gaps, self.can_watch = child.gaps, child.can_watch
            self.has_library_threads = child.latest_reply.thread_count > 0
            self.latest_mode = self._choose_mode(mode, steps)
            if self.latest_mode == WATCHED and not self.can_watch:
                return _CANNOT_BE_WATCHED
            outcome = child.run(host, steps, timeout, self.latest_mode, self.is_warm)
            if not isinstance(outcome.failure, ChildDeath):
                return outcome
            death = outcome.failure
            self._kill_child()
            # If the steps ran unwatched, only a replayed library's thread can have been stopped.
            is_replays_doing = death.is_stopped and self.latest_mode != WATCHED
            is_early = isinstance(outcome.failed_step, Begin)
            if not (was_killed(death) or is_replays_doing or is_early):
                break
        raise_if_out_of_memory(death, kills_before)
        return outcome

    def _choose_mode(self, wanted: str, steps: Sequence[Step]) -> str:
        # A free run could start a library that the replay has left out.
        if wanted != WATCHED or self.gaps.loadable:
            return wanted
        # A child that is used only once gains nothing from being watched. A free child opens
        # libraries on the same thread as the Python code that uses them, as the host will.
        is_used_once = any(
            step.runs_callers_code or (step.runs_python and not self.is_warm) for step in steps
        )
        return WATCHED if self.can_watch and not is_used_once else FREE

    def _follow(self, host: Host, runs_python: bool, seconds: float, mode: str) -> ProbeChild:
        """Return a child that has the host's settings and libraries, and nothing else.

        The present child is brought up to date if it can be. A child that has something extra is
        replaced, since nothing can be unloaded.

        A child may die in the replay. If it was not new, or if it was only stopped for reaching
        outside, that counts against no library, and a new child starts over. Otherwise the library
        that was being replayed is left out of later children, once it has died often enough.
        Every round thus uses up an old child, learns about a library, or counts towards a limit.
        """
        suspect, deaths = None, 0
        while True:
            child = self.start(host, runs_python)
            was_new = self._state is State.NEW
            if not was_new and following.is_current(child, host, runs_python):
                return child
            kills_before = machine.oom_kill_count() if deaths else None

            mishap = following.send_settings(child, host, self.idle_seconds, seconds)
            if mishap is None and not following.is_in_sync(child, host):
                replayable, left_out = replay.partition(host, seconds)
                if child.contents.has_extras(host, replayable):
                    self.end_child()
                    continue
                mishap = following.catch_up(child, host, replayable, left_out, seconds, mode)
                if self.is_warm:
                    following.note_if_in_sync(child, host)
            if mishap is None:
                return child

            self._kill_child()
            death = mishap.death
            if not was_new or death.is_stopped:
                continue
            raise_if_out_of_memory(death, kills_before)
            deaths = deaths + 1 if mishap.subject == suspect else 1
            suspect = mishap.subject
            if deaths >= _max_attempts(death):
                if suspect is None:
                    problem = f"the child {death.ending} before it loaded anything"
                    raise ProbeUnavailableError(problem)
                replay.give_up_on(suspect, death, host, seconds)


def _max_attempts(death: ChildDeath) -> int:
    if death.status == "timeout":
        return 1
    return MAX_SIGKILL_ATTEMPTS if was_killed(death) else _MAX_CRASH_ATTEMPTS


def raise_if_out_of_memory(death: ChildDeath, kills_before: int | None) -> None:
    """Raise if the child was killed, and the kernel's count of kills for memory has risen."""
    if was_killed(death) and kills_before is not None and machine.oom_kill_count() > kills_before:
        raise OSError(errno.ENOMEM, "the system ran out of memory and killed the child")
