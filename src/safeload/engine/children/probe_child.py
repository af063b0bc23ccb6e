"""One child of a mirror: the mode in which it runs a plan, what that does to it, and its exit."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

from ...base import files, paths
from ...base.causes import ChildDeath, StepError, Unusable
from ...base.errors import ProbeUnavailableError
from ...parent import Child, Outcome, State, StepFailure
from ...steps import Reply, Step
from ...steps.health import Health
from ...steps.importing import Imported
from ...steps.mirroring import Begin, Destructors, ListLibraries, Names
from ...steps.opening import Open, Opened
from ...system import FREE, WATCHED, headers, loader, machine, native
from ...system.binary import Binary
from ..host import Host, Settings, dependencies_first
from . import replay
from .gaps import Gaps
from .replay import Contents
from .spawning import without_guard

# A library that keeps a pid file needs one of these, to remove the file or to test its process.
_PID_FILE_CALLS = frozenset(
    {"unlink", "unlinkat", "remove", "rmdir", "kill", "shm_unlink", "sem_unlink"}
    | {"_unlink", "DeleteFileA", "DeleteFileW"}
)


# Under a limit on tasks, a child that waits must leave the host this many for each of its own.
_SPARE_TASKS_PER_THREAD, _ENOUGH_SPARE_TASKS = 8, 256


class ProbeChild:
    """A spawned child, and what the host knows about it. `following` makes it like the host."""

    def __init__(
        self, settings: Settings, runs_python: bool, drops_preloads: bool, started: Child | None
    ) -> None:
        self.settings = settings  # as the child last had them
        self.runs_python = runs_python
        self.drops_preloads = drops_preloads
        self.can_watch = False  # known once the child has the host's settings
        self.scratch_folder = files.new_temporary_path() if runs_python else None

        self.contents = Contents()
        self.gaps = Gaps()
        self.has_watched_replay = False  # so a thread of a replayed library may be watched
        self.count_offset: list[int] | None = None  # see `following.is_in_sync`

        self.latest_mode: str | None = None  # in which the latest plan ran
        self.latest_reply = Reply()  # for its counts of descriptors, threads and loads
        self._affordable_threads = 0

        variables = dict(settings.environment)
        if drops_preloads:
            del variables["LD_PRELOAD"]
        self.process = started or Child.spawn(without_guard(variables), runs_python)

    def can_follow(self, settings: Settings, runs_python: bool) -> bool:
        """Say whether the child can take on a host's settings without a restart."""
        state = self.process.state
        return (
            (state is State.NEW or (state is State.IDLE and self.process.is_reachable()))
            and (self.runs_python or not runs_python)
            and settings.working_directory == self.settings.working_directory
            and settings.user_and_group == self.settings.user_and_group
        )

    @property
    def is_wholly_watched(self) -> bool:
        """Whether the child's main thread is watched. A thread can never leave that mode."""
        return self.latest_mode == WATCHED and not self.runs_python

    @property
    def has_run_freely(self) -> bool:
        """Whether the child's code may have left a file behind."""
        return self.runs_python or self.latest_mode == FREE or not self.can_watch

    def mark_if_stopped(self, death: ChildDeath) -> ChildDeath:
        """Note on a death whether the child may only have been stopped for reaching outside."""
        is_watched = self.latest_mode == WATCHED or self.has_watched_replay
        return death._replace(is_stopped=is_watched and replay.may_be_stopped(death))

    # Running a plan

    def run(
        self, host: Host, steps: Sequence[Step], timeout: float, mode: str, is_warm: bool
    ) -> Outcome:
        """Run steps. Any steps of the host's plans that the child lacks go first."""
        # A member of a set is to see the variables that the earlier members have set.
        restores_variables = not host.plans or self.latest_mode is None
        begin: list[Step] = [Begin(mode, restores_variables)]
        self.latest_mode = mode
        lacking = [step for step in host.planned_steps if step not in self.contents.steps]
        if lacking:
            outcome = self.process.run([*begin, *lacking], timeout, is_per_step=True)
            if outcome.failure:
                return self._take_note(outcome, is_warm)
            self._take_note(outcome, is_warm)
            begin = []
        return self._take_note(self.process.run([*begin, *steps], timeout), is_warm)

    def _take_note(self, outcome: Outcome, is_warm: bool) -> Outcome:
        """Note what some steps have loaded, and retire the child if they have changed it."""
        # Where a child can be watched, it runs libraries freely only when they need to reach out.
        must_retire = self.can_watch and self.latest_mode == FREE
        threads_before = self.latest_reply.thread_count
        for step, reply in outcome.replies:
            if not isinstance(step, Begin):
                self.contents.add_step(step, reply)
                must_retire |= self._is_changed_by(step, reply, is_warm)
            self.latest_reply = reply

        failure = outcome.failure
        if failure:
            self.latest_reply = Reply()
        if isinstance(failure, ChildDeath):
            return outcome._replace(failure=self.mark_if_stopped(failure))
        if isinstance(outcome.failed_step, Begin):
            raise_if_refused(failure)
        # Programs try absent libraries all the time, so a refused open must not cost a child.
        must_retire |= bool(failure) and not isinstance(outcome.failed_step, Open)
        if must_retire or self._holds_scarce_tasks(threads_before):
            self.process.retire()
        return outcome

    def _is_changed_by(self, step: Step, reply: Reply, is_warm: bool) -> bool:
        """Say whether a step has made the child unfit for another call.

        A watched library cannot have left anything outside the child. For other code, this guesses
        whether it has left a file, a lock or a socket that the host will want.
        """
        if step.runs_callers_code:
            return True
        if isinstance(reply, Imported) and (reply.has_made_files or reply.exception):
            return True  # half an import may have left libraries and modules behind
        if isinstance(step, Open) and isinstance(reply, Opened) and _must_end_child(step, reply):
            return True
        if not is_warm:
            return False

        before = self.latest_reply
        if isinstance(step, Health) and reply.change_counts != before.change_counts:
            return True  # the version call has opened a library that the host will not open
        is_watched = self.latest_mode == WATCHED and not step.runs_python
        return not is_watched and has_new_descriptor(before, reply)

    def _holds_scarce_tasks(self, threads_before: int) -> bool:
        """Say whether the child's threads may keep the host from starting its own.

        The host's load will start as many threads as the child's did. OpenBLAS starts one for each
        core, and ends the process if that fails.
        """
        held = self.latest_reply.thread_count
        if held <= self._affordable_threads:
            return False
        self._affordable_threads = held
        spare = min(_SPARE_TASKS_PER_THREAD * held, _ENOUGH_SPARE_TASKS)
        return not machine.has_room_for_tasks(max(held - threads_before, 0) + spare)

    # Ending

    def exit(
        self, timeout: float, runs_all_destructors: bool, new_paths: Collection[str]
    ) -> ChildDeath | None:
        """Have the child exit normally if it is idle, and return how that failed if it did.

        The destructors of the host's libraries run only if asked for, and if they can do no harm.
        """
        if self.process.state in (State.NEW, State.BUSY):
            return None
        if self.process.state is State.EXITING:
            death = self.process.await_exit(timeout)
        elif runs_all_destructors and self.is_wholly_watched:
            death = self.process.exit(timeout)
        else:
            death = self._exit_sparing_host(timeout, new_paths)
        return death and self.mark_if_stopped(death)

    def _exit_sparing_host(self, timeout: float, new_paths: Collection[str]) -> ChildDeath | None:
        """Have the child exit, and finalise only the libraries that are new to the host."""
        if not self.process.is_reachable():
            return None
        outcome = self.process.run([ListLibraries()], timeout)
        if isinstance(outcome.failure, ChildDeath):
            return outcome.failure
        replies = [reply for _, reply in outcome.replies if isinstance(reply, Names)]
        names = [os.fsdecode(name) for reply in replies for name in reply.names]
        loaded = [paths.absolute(paths.short(name)) for name in names if os.path.dirname(name)]
        unreplayed = [path for path in loaded if path not in self.contents.replayed_paths]
        new_files = list(filter(None, map(headers.try_read, unreplayed)))
        return self.process.exit(timeout, destructors_of(new_files, new_paths))

    def kill(self) -> None:
        """Kill the child and its descendants, and remove its scratch folder."""
        self.process.close()
        if self.scratch_folder:
            files.remove_folder(self.scratch_folder)


def destructors_of(files: Sequence[Binary], new_paths: Collection[str] = ()) -> Destructors:
    """List those of some files that are new to the host, each before its dependencies."""
    new = [
        binary
        for binary in files
        if binary.path in new_paths or not native.is_already_loaded(os.fsencode(binary.path), 0)
    ]
    by_name = {loader.name_key(binary.name): binary for binary in new}

    def dependencies_of(binary: Binary) -> list[Binary]:
        return list(filter(None, map(by_name.get, map(loader.name_key, binary.needed))))

    ordered = reversed(dependencies_first(new, dependencies_of))
    return tuple([(os.fsencode(binary.path), binary.destructors) for binary in ordered])


def has_new_descriptor(before: Reply, after: Reply) -> bool:
    """Say whether a child has opened a descriptor between two replies. It may be a lock."""
    return after.descriptor_count is None or after.descriptor_count != before.descriptor_count


def _must_end_child(call: Open, opened: Opened) -> bool:
    """Judge an open's effects. A file that it has made may be a pid file, or only a log.

    Under the guard one child serves a whole start-up, and a log must not end that child.
    """
    if opened.hazards or "files" not in opened.effects:
        return bool(opened.hazards)
    if call.is_own:
        return True
    try:
        binaries = map(headers.read, opened.added_paths)
        return any(name in _PID_FILE_CALLS for each in binaries for _, name in each.imports())
    except Unusable:
        return True


def raise_if_refused(failure: StepFailure | None) -> None:
    """Raise if one of the steps that set the child up has failed."""
    if isinstance(failure, StepError):
        raise ProbeUnavailableError(f"the child could not set itself up: {failure.text}")
