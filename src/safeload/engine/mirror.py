"""Keeps a child like the host: the same libraries, in the same order and scope."""

from __future__ import annotations

import errno
import operator
import os
from collections.abc import Callable, Collection, Sequence

from ..already_loaded import LoadedLibrary
from ..base import forks, paths
from ..base.causes import ChildDeath, StepError, Unusable
from ..base.errors import ProbeUnavailableError
from ..parent import (
    MAX_REPLY,
    MAX_RESULT,
    Child,
    Outcome,
    State,
    StepFailure,
    never,
    was_killed,
    withhold,
)
from ..steps import EXPLAIN_VARIABLE, RUN_VARIABLE, Reply, Step, split_names
from ..steps.health import Health
from ..steps.importing import Imported
from ..steps.mirroring import (
    Adopt,
    Begin,
    Destructors,
    Follow,
    Following,
    ListLibraries,
    Names,
    encode_variables,
)
from ..steps.opening import FinishReplay, Open, Opened, Replayed, ReplayLibrary, StartReplay
from ..system import CONFINED, FREE, WATCHED, headers, loader, native, process, refusals
from ..system.binary import Binary
from . import replay
from .gaps import Gaps
from .host import Host, Settings, dependencies_first
from .replay import Contents, Subject, file_of

# A host library that hangs is left out, and a very short timeout must not decide that.
MIN_REPLAY_SECONDS = 2
MIN_EXIT_SECONDS = 2
# Retry before blaming a library: the OOM killer, or another thread, may have ended the child.
MAX_SIGKILL_ATTEMPTS, _MAX_CRASH_ATTEMPTS = 3, 2
# A library that keeps a pid file needs one of these, to remove the file or to test its process.
_PID_FILE_CALLS = frozenset(
    {"unlink", "unlinkat", "remove", "rmdir", "kill", "shm_unlink", "sem_unlink"}
    | {"_unlink", "DeleteFileA", "DeleteFileW"}
)


class Mirror:
    """Owns one child at a time, and replaces the child when it is no longer like the host.

    The `with` block that holds a mirror ends the child.
    `mode` is how candidates are opened. CONFINED is for a host that has only some of this process's
    libraries, because a candidate could bring the others in as its dependencies.
    """

    def __init__(self, mode: str = WATCHED, is_cancelled: Callable[[], bool] = never) -> None:
        forks.reset_if_forked()
        self.mode = mode
        self.is_cancelled = is_cancelled
        self.is_warm = False  # the child may live on while the host loads, for the next call
        self.idle_seconds: float | None = None  # after so long without a call, the child exits
        self.before_kill: Callable[[int], None] | None = None  # is given the child's process id
        self.gaps = Gaps()  # of the latest replay
        self.can_watch = False  # whether the latest child could
        self._child: Child | None = None

    def __enter__(self) -> Mirror:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        is_interrupted = error is not None and not isinstance(error, Exception)
        if is_interrupted:  # Ctrl-C, or a cancellation
            self._kill_child()
        self.end_child()

    # The child's life

    @property
    def has_child(self) -> bool:
        """Whether a child has been started, and not ended."""
        return self._child is not None

    @property
    def child_pid(self) -> int | None:
        """The id of the present child."""
        return self._child.pid if self._child else None

    @property
    def keeps_child(self) -> bool:
        """Whether the child may live on while the host loads."""
        return self.is_warm and not (self._child and self._child.state is State.RETIRED)

    @property
    def is_exiting(self) -> bool:
        """Whether the child has begun an exit that nothing has waited for."""
        return self._child is not None and self._child.state is State.EXITING

    def start(self, host: Host, runs_python: bool) -> Child:
        """Make sure that a child runs which can follow the host. This does not wait for it."""
        if self._child is None or not self._can_follow(self._child, host.settings(), runs_python):
            self.end_child()
            self._child = self._spawn(host, runs_python)
        self._child.is_cancelled = self.is_cancelled
        return self._child

    def _spawn(self, host: Host, runs_python: bool) -> Child:
        """Start a child, and reset everything that the mirror knows about its child."""
        self._settings = host.settings()  # as the child last had them
        self._runs_python, self._is_fresh = runs_python, host.is_fresh
        self._contents = Contents()
        self._latest_mode: str | None = None  # in which the latest plan ran
        self._latest_reply = Reply()  # for its counts of descriptors and of loads
        self._has_watched_replay = False  # so a thread of a replayed library may be watched
        self._count_offset: list[int] | None = None  # see `_is_in_sync`

        variables = dict(self._settings.environment)
        if self._drops_preloads():
            del variables["LD_PRELOAD"]
        # A guard in the child would hide each crash, and `explain` would report it.
        withhold(variables, [RUN_VARIABLE, EXPLAIN_VARIABLE])
        return Child.spawn(variables, runs_python, MAX_RESULT if host.is_fresh else MAX_REPLY)

    def _drops_preloads(self) -> bool:
        return self.mode != FREE and replay.are_preloads_harmful(self._settings.environment)

    def _can_follow(self, child: Child, settings: Settings, runs_python: bool) -> bool:
        """Say whether a child can take on a host's settings without a restart."""
        return (
            (child.state is State.NEW or (child.state is State.IDLE and child.is_reachable()))
            and (self._runs_python or not runs_python)
            and settings.working_directory == self._settings.working_directory
            and settings.user_and_group == self._settings.user_and_group
        )

    def retire_child(self) -> None:
        """Keep the present child from serving another call."""
        if self._child:
            self._child.retire()

    def end_child(self) -> None:
        """End the child. The mirror starts another when it next needs one.

        A child whose code has run freely exits normally, so that its libraries remove the files
        that the host will want. Any other child is killed.
        """
        if self._child and not self._is_fresh:
            has_run_freely = self._runs_python or self._latest_mode == FREE or not self.can_watch
            if has_run_freely:
                self.exit_child(MIN_EXIT_SECONDS, runs_all_destructors=False)
        self._kill_child()

    def end_child_unless_kept(self) -> None:
        """Prepare for the host's own load. A child that is not kept may hold a library's lock."""
        if not self.keeps_child and not self.is_exiting:
            self.end_child()

    def begin_exit(self) -> bool:
        """Have a child that has touched nothing begin to exit. `exit_child` waits for the end."""
        if self._child and self._is_wholly_watched and self._child.state is State.IDLE:
            self._child.begin_exit()
        return self.is_exiting

    def exit_child(
        self, timeout: float, runs_all_destructors: bool, new_paths: Collection[str] = ()
    ) -> ChildDeath | None:
        """Have an idle child exit normally, and return how that failed if it did.

        The destructors of the host's libraries run only if asked for, and if they can do no harm.
        """
        child = self._child
        try:
            if child is None or child.state in (State.NEW, State.BUSY):
                return None
            child.is_cancelled = self.is_cancelled
            if self.before_kill:
                self.before_kill(child.pid)
            if self.is_exiting:
                death = child.await_exit(timeout)
            elif runs_all_destructors and (self._is_fresh or self._is_wholly_watched):
                death = child.exit(timeout)
            else:
                death = exit_sparing_host(child, self._contents.replayed_paths, timeout, new_paths)
            return death and self._mark_if_stopped(death)
        finally:
            self._kill_child()

    def _kill_child(self) -> None:
        child, self._child = self._child, None
        if child:
            try:
                if self.before_kill:
                    self.before_kill(child.pid)
            finally:
                child.close()

    @property
    def _is_wholly_watched(self) -> bool:
        """Whether the child's main thread is watched. A thread can never leave that mode."""
        return self._child is not None and self._latest_mode == WATCHED and not self._runs_python

    def _mark_if_stopped(self, death: ChildDeath) -> ChildDeath:
        is_watched = self._latest_mode == WATCHED or self._has_watched_replay
        return death._replace(is_stopped=is_watched and replay.may_be_stopped(death))

    # Running a plan's steps

    def run(self, host: Host, steps: Sequence[Step], timeout: float, mode: str) -> Outcome | None:
        """Run steps in a child that mirrors the host, after the steps of the host's own plans.

        Returns None if the mode is WATCHED, and the steps could only be run freely.
        The steps are run again in a new child if the child's death was none of their doing.
        """
        if mode == FREE and self._is_wholly_watched:
            self.end_child()
        runs_python = host.is_fresh or bool(host.imports) or any(s.runs_python for s in steps)
        kills_before = None
        for attempt in range(MAX_SIGKILL_ATTEMPTS):
            if attempt:
                kills_before = process.oom_kill_count()
            child = self._follow(host, runs_python, max(timeout, MIN_REPLAY_SECONDS), mode)
            actual_mode = self._choose_mode(mode, steps)
            if actual_mode is None:
                return None
            outcome = self._run_once(child, host, steps, timeout, actual_mode)
            if not isinstance(outcome.failure, ChildDeath):
                return outcome
            death = outcome.failure
            self._kill_child()
            # If the steps ran unwatched, only a replayed library's thread can have been stopped.
            is_replays_doing = death.is_stopped and actual_mode != WATCHED
            if not (
                was_killed(death) or is_replays_doing or isinstance(outcome.failed_step, Begin)
            ):
                break
        _raise_if_out_of_memory(death, kills_before)
        return None if death.is_stopped and mode == WATCHED else outcome

    def _choose_mode(self, wanted: str, steps: Sequence[Step]) -> str | None:
        """Choose the mode for some steps. None means that only the caller can allow a free run."""
        if wanted != WATCHED:
            return wanted
        if self.gaps.loadable:  # a free run could start a library that the replay has left out
            return WATCHED if self.can_watch else None
        # A child that is used only once gains nothing from being watched. A free child opens
        # libraries on the same thread as the Python code that uses them, as the host will.
        is_used_once = any(
            step.runs_callers_code or (step.runs_python and not self.is_warm) for step in steps
        )
        return WATCHED if self.can_watch and not is_used_once else FREE

    def _run_once(
        self, child: Child, host: Host, steps: Sequence[Step], timeout: float, mode: str
    ) -> Outcome:
        """Run steps once. Any steps of the host's plans that the child lacks go first."""
        # A member of a set is to see the variables that the earlier members have set.
        restores_variables = not host.plans or self._latest_mode is None
        begin: list[Step] = [] if self._is_fresh else [Begin(mode, restores_variables)]
        self._latest_mode = mode
        lacking = [step for step in host.planned_steps if step not in self._contents.steps]
        if lacking:
            outcome = self._run_batch(child, [*begin, *lacking], timeout, is_per_step=True)
            if outcome.failure:
                return outcome
            begin = []
        outcome = self._run_batch(child, [*begin, *steps], timeout, is_per_step=False)
        if any(isinstance(reply, Imported) and reply.exception for _, reply in outcome.replies):
            child.retire()  # half an import may have left libraries and modules behind
        return outcome

    def _run_batch(
        self, child: Child, steps: Sequence[Step], timeout: float, is_per_step: bool
    ) -> Outcome:
        """Run steps, note what they have loaded, and retire the child if they have changed it."""
        outcome = child.run(steps, timeout, is_per_step)
        # Where a child can be watched, it runs libraries freely only when they need to reach out.
        must_retire = self.can_watch and self._latest_mode == FREE
        for step, reply in outcome.replies:
            if not isinstance(step, Begin):
                self._contents.add_step(step, reply)
                must_retire |= self._has_changed_child(step, reply)
            self._latest_reply = reply

        failure = outcome.failure
        if failure:
            self._latest_reply = Reply()
        if isinstance(failure, ChildDeath):
            return outcome._replace(failure=self._mark_if_stopped(failure))
        if isinstance(outcome.failed_step, Begin):
            _raise_if_refused(failure)
        # Programs try absent libraries all the time, so a refused open must not cost a child.
        if must_retire or (failure and not isinstance(outcome.failed_step, Open)):
            child.retire()
        return outcome

    def _has_changed_child(self, step: Step, reply: Reply) -> bool:
        """Say whether a step has made the child unfit for another call.

        A watched library cannot have left anything outside the child. For other code, this guesses
        whether it has left a file, a lock or a socket that the host will want.
        """
        if self._is_fresh:
            return False  # no host will load after this child
        if step.runs_callers_code or (isinstance(reply, Imported) and reply.has_made_files):
            return True
        if isinstance(step, Open) and isinstance(reply, Opened) and _must_end_child(step, reply):
            return True
        if not self.is_warm:
            return False

        before = self._latest_reply
        if isinstance(step, Health) and reply.change_counts != before.change_counts:
            return True  # the version call has opened a library that the host will not open
        is_watched = self._latest_mode == WATCHED and not step.runs_python
        return not is_watched and _has_new_descriptor(before, reply)

    # Following the host

    def _follow(self, host: Host, runs_python: bool, seconds: float, mode: str) -> Child:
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
            was_new = child.state is State.NEW
            if not was_new and self._is_current(host, runs_python):
                return child
            kills_before = process.oom_kill_count() if deaths else None

            subject, death = None, self._send_settings(child, host.settings(), seconds)
            if death is None and not host.is_fresh and not self._is_in_sync(host):
                replayable, left_out = replay.partition(host, seconds)
                if self._contents.has_extras(host, replayable):
                    self.end_child()
                    continue
                subject, death = self._catch_up(child, host, replayable, left_out, seconds, mode)
            if death is None:
                return child

            self._kill_child()
            if not was_new or death.is_stopped:
                continue
            _raise_if_out_of_memory(death, kills_before)
            deaths = deaths + 1 if subject == suspect else 1
            suspect = subject
            if deaths >= _max_attempts(death):
                if subject is None:
                    problem = f"the child {death.ending} before it loaded anything"
                    raise ProbeUnavailableError(problem)
                replay.give_up_on(subject, death, host, seconds)

    def _is_current(self, host: Host, runs_python: bool) -> bool:
        """Say whether there is nothing to send and nothing to replay."""
        if host.is_fresh:
            return True  # it keeps whatever its imports have changed, as a program would
        if runs_python:
            return False  # `sys.path` may have changed
        return self._is_in_sync(host) and self._settings == host.settings()

    def _is_in_sync(self, host: Host) -> bool:
        """Say whether the host has made just the child's loads since the last replay.

        Both loaders count their loads and unloads. If the difference between the two counts is
        unchanged, the libraries are the same. That costs the same however many there are.
        """
        return self._count_offset is not None and self._count_offset == self._offset_from(host)

    def _offset_from(self, host: Host) -> list[int] | None:
        childs_counts = self._latest_reply.change_counts
        if host.change_counts is None or not childs_counts or host.plans or host.imports:
            return None
        return list(map(operator.sub, host.change_counts, childs_counts))

    def _send_settings(self, child: Child, settings: Settings, seconds: float) -> ChildDeath | None:
        """Send the host's settings. This also shows that the child lives, before any replay."""
        self._settings = settings
        steps: list[Step] = [Adopt.from_host()] if self._runs_python else []
        if not self._is_fresh:
            variables = encode_variables(settings.environment)
            inherited = settings.dll_directories, settings.limits, settings.stack_size
            steps.append(Follow(variables, *inherited, self.idle_seconds))
        outcome = child.run(steps, seconds)
        _raise_if_refused(outcome.failure)
        for _, reply in outcome.replies:
            if isinstance(reply, Following):
                self.can_watch, self._latest_reply = reply.can_watch, reply
        return outcome.failure if isinstance(outcome.failure, ChildDeath) else None

    def _catch_up(
        self,
        child: Child,
        host: Host,
        replayable: list[LoadedLibrary],
        left_out: list[LoadedLibrary],
        seconds: float,
        mode: str,
    ) -> tuple[Subject | None, ChildDeath | None]:
        """Replay what the child lacks. If the child dies, return what it was loading, and how.

        `mode` is that of the steps that will follow. Only before watched steps is a replay watched.
        """
        contents = self._contents
        replays = [each for each in replay.in_order(replayable) if contents.lacks(*each)]
        first_mode = WATCHED if mode == WATCHED and self.can_watch else CONFINED
        subjects = replay.steps_for(replays, host.imports, contents.modules, seconds, first_mode)
        outcome = child.run([StartReplay(), *subjects, FinishReplay()], seconds, is_per_step=True)
        _raise_if_refused(outcome.failure)
        for step, reply in outcome.replies:
            if step in subjects:
                self._note_replay(step, subjects[step], reply)

        if isinstance(outcome.failure, ChildDeath):
            fatal, death = outcome.failed_step, outcome.failure
            if fatal in subjects:
                return subjects[fatal], self._note_replay(fatal, subjects[fatal], death)
            # A timer or a thread of a replayed library has ended the child. Suspect the last one.
            suspects = list(subjects.values()) if isinstance(fatal, FinishReplay) else []
            return next(reversed(suspects), None), self._mark_if_stopped(death)

        _, last_reply = outcome.replies[-1]
        assert isinstance(last_reply, Names)
        # An import runs freely, and may have opened a socket that takes the host's traffic.
        has_imported = any(step.runs_python for step in subjects)
        if has_imported and _has_new_descriptor(self._latest_reply, last_reply):
            child.retire()
        self._latest_reply = last_reply

        refused = [each for each in host.loaded if each.path in contents.refused_paths]
        denied = replay.denied_among(host)
        if self._drops_preloads():
            denied += [library for library in host.loaded if library.preloaded]
        self.gaps = Gaps(host, left_out + refused, split_names(last_reply.names), denied)
        is_in_sync = self.is_warm and not contents.has_extras(host)
        self._count_offset = self._offset_from(host) if is_in_sync else None
        return None, None

    def _note_replay(
        self, step: Step, subject: Subject, answer: Reply | ChildDeath
    ) -> ChildDeath | None:
        """Note how one step of a replay has ended. Return the death, if the child died of it."""
        is_watched = isinstance(step, ReplayLibrary) and step.mode == WATCHED
        self._has_watched_replay |= is_watched
        death = self._mark_if_stopped(answer) if isinstance(answer, ChildDeath) else None
        if not isinstance(step, ReplayLibrary) or isinstance(subject, str):
            self._contents.add_step(step)
            return death
        self._contents.add_replay(subject, step.is_global)
        if is_watched and not was_killed(death):
            replay.reaches_outside[file_of(subject)] = bool(death and death.is_stopped)
        if isinstance(answer, Replayed) and answer.refusal is not None:
            error = StepError(answer.refusal, answer.code)
            refusals.interpret(error, subject.path, (), ())  # raises if it was a shortage
            self._contents.refused_paths.add(subject.path)
            replay.warn(f"{subject.path} cannot be loaded again: {answer.refusal}")
        return death


def exit_sparing_host(
    child: Child, replayed: Collection[str], seconds: float, new_paths: Collection[str] = ()
) -> ChildDeath | None:
    """Have a child exit, and finalise only its new libraries. Return how that failed, if it did."""
    if not child.is_reachable():
        return None
    outcome = child.run([ListLibraries()], seconds)
    if isinstance(outcome.failure, ChildDeath):
        return outcome.failure
    replies = [reply for _, reply in outcome.replies if isinstance(reply, Names)]
    names = [name for reply in replies for name in split_names(reply.names)]
    library_paths = [paths.absolute(paths.short(name)) for name in names if os.path.dirname(name)]
    new_files = map(headers.try_read, [path for path in library_paths if path not in replayed])
    return child.exit(seconds, destructors_of(list(filter(None, new_files)), new_paths))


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


def _has_new_descriptor(before: Reply, after: Reply) -> bool:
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


def _max_attempts(death: ChildDeath) -> int:
    if death.status == "timeout":
        return 1
    return MAX_SIGKILL_ATTEMPTS if was_killed(death) else _MAX_CRASH_ATTEMPTS


def _raise_if_refused(failure: StepFailure | None) -> None:
    """Raise if one of the steps that set the child up has failed."""
    if isinstance(failure, StepError):
        raise ProbeUnavailableError(f"the child could not set itself up: {failure.text}")


def _raise_if_out_of_memory(failure: StepFailure | None, kills_before: int | None) -> None:
    if was_killed(failure) and kills_before is not None and process.oom_kill_count() > kills_before:
        raise OSError(errno.ENOMEM, "the system ran out of memory and killed the child")
