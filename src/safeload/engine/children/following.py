"""Makes a child like the host: the same settings, and the same libraries in order and scope."""

from __future__ import annotations

import operator
import os

from ...already_loaded import LoadedLibrary
from ...base.causes import ChildDeath, StepError
from ...base.record import Record
from ...parent import was_killed
from ...steps import Reply, Step
from ...steps.mirroring import Adopt, Follow, Following, Names, encode_variables
from ...steps.opening import FinishReplay, Replayed, ReplayLibrary, StartReplay
from ...steps.repeating import ConfineImports
from ...system import CONFINED, WATCHED, refusals
from ..host import Host
from ..state import state
from . import replay
from .gaps import Gaps
from .probe_child import ProbeChild, has_new_descriptor, raise_if_refused
from .replay import Subject, file_of


class Mishap(Record):
    """A child's death while it followed the host."""

    death: ChildDeath
    subject: Subject | None = None  # what the child was replaying


def is_current(child: ProbeChild, host: Host, runs_python: bool) -> bool:
    """Say whether there is nothing to send and nothing to replay."""
    if runs_python:
        return False  # `sys.path` may have changed
    return is_in_sync(child, host) and child.settings == host.settings()


def is_in_sync(child: ProbeChild, host: Host) -> bool:
    """Say whether the host has made just the child's loads since the last replay.

    Both loaders count their loads and unloads. If the difference between the two counts is
    unchanged, the libraries are the same. That costs the same however many there are.
    """
    return child.count_offset is not None and child.count_offset == _count_offset(child, host)


def note_if_in_sync(child: ProbeChild, host: Host) -> None:
    """Prepare `is_in_sync` for the next call, after a replay."""
    if not child.contents.has_extras(host):
        child.count_offset = _count_offset(child, host)


def _count_offset(child: ProbeChild, host: Host) -> list[int] | None:
    childs_counts = child.latest_reply.change_counts
    if host.change_counts is None or not childs_counts or host.plans or host.imports:
        return None
    return list(map(operator.sub, host.change_counts, childs_counts))


def send_settings(
    child: ProbeChild, host: Host, idle_seconds: float | None, seconds: float
) -> Mishap | None:
    """Send the host's settings. This also shows that the child lives, before any replay."""
    settings = child.settings = host.settings()
    steps: list[Step] = []
    if child.scratch_folder:
        steps += [Adopt.from_host(), ConfineImports.of(host.module_names(), child.scratch_folder)]
    inherited = settings.dll_directories, settings.limits, settings.stack_size
    steps.append(Follow(encode_variables(settings.environment), *inherited, idle_seconds))
    outcome = child.process.run(steps, seconds)
    raise_if_refused(outcome.failure)
    for _, reply in outcome.replies:
        if isinstance(reply, Following):
            child.can_watch, child.latest_reply = reply.can_watch, reply
    return Mishap(outcome.failure) if isinstance(outcome.failure, ChildDeath) else None


def catch_up(
    child: ProbeChild,
    host: Host,
    replayable: list[LoadedLibrary],
    left_out: list[LoadedLibrary],
    seconds: float,
    mode: str,
) -> Mishap | None:
    """Replay what the child lacks, and work out its gaps.

    `mode` is that of the steps that will follow. Only before watched steps is a replay watched.
    """
    contents, child.count_offset = child.contents, None
    replays = [each for each in replay.in_order(replayable) if contents.lacks(*each)]
    first_mode = WATCHED if mode == WATCHED and child.can_watch else CONFINED
    subjects = replay.steps_for(replays, host.imports, contents.modules, seconds, first_mode)
    steps = [StartReplay(), *subjects, FinishReplay()]
    outcome = child.process.run(steps, seconds, is_per_step=True)
    raise_if_refused(outcome.failure)
    for step, reply in outcome.replies:
        if step in subjects:
            _note_replay(child, step, subjects[step], reply)

    if isinstance(outcome.failure, ChildDeath):
        fatal, death = outcome.failed_step, outcome.failure
        if fatal in subjects:
            _note_replay(child, fatal, subjects[fatal], death)
            return Mishap(child.mark_if_stopped(death), subjects[fatal])
        # A timer or a thread of a replayed library has ended the child. Suspect the last one.
        suspects = list(subjects.values()) if isinstance(fatal, FinishReplay) else []
        return Mishap(child.mark_if_stopped(death), next(reversed(suspects), None))

    _, last_reply = outcome.replies[-1]
    assert isinstance(last_reply, Names)
    # Where an import cannot be confined, it may have opened a socket that takes the host's traffic.
    has_imported = any(step.runs_python for step in subjects)
    if has_imported and has_new_descriptor(child.latest_reply, last_reply):
        child.process.retire()
    child.latest_reply = last_reply

    refused = [each for each in host.loaded if each.path in contents.refused_paths]
    denied = replay.denied_among(host)
    if child.drops_preloads:
        denied += [library for library in host.loaded if library.preloaded]
    child.gaps = Gaps(host, left_out + refused, list(map(os.fsdecode, last_reply.names)), denied)
    return None


def _note_replay(
    child: ProbeChild, step: Step, subject: Subject, answer: Reply | ChildDeath
) -> None:
    """Note how one step of a replay has ended."""
    if not isinstance(step, ReplayLibrary) or isinstance(subject, str):
        child.contents.add_step(step)
        return
    child.contents.add_replay(subject, step.is_global)
    death = answer if isinstance(answer, ChildDeath) else None
    if step.mode == WATCHED:
        child.has_watched_replay = True
        if not was_killed(death):
            state.reaches_outside[file_of(subject)] = replay.may_be_stopped(death)
    if isinstance(answer, Replayed) and answer.refusal is not None:
        error = StepError(answer.refusal, answer.code)
        refusals.interpret(error, subject.path, (), ())  # raises if it was a shortage
        child.contents.refused_paths.add(subject.path)
        replay.warn(f"{subject.path} cannot be loaded again: {answer.refusal}")
