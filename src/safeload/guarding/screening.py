"""What the guard does at one load."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ..already_loaded import importers
from ..base import files, forks, paths
from ..base.errors import ProbeUnavailableError, own_errors_as_unavailable
from ..base.record import Record
from ..engine import native_calls, openings
from ..engine.host import LazySnapshot
from ..engine.openings import Opening
from ..engine.state import state
from ..engine.verdict import Verdict
from ..steps.hooks import Call
from ..system import native
from .rehearsal import Rehearsal
from .reporting import CallReport
from .shared_mirror import shared

_MAX_ROUNDS = 16

# The threads that are screening a load. The guard's own imports must not come back to it.
_busy: set[int] = set()
forks.on_fork(_busy.clear)  # a new thread may get a dead one's id


class Policy(Record):
    """The settings of one guard."""

    is_strict: bool
    timeout: float
    thread: int | None = None  # the only thread that the guard applies to, if there is one
    rehearsal: Rehearsal | None = None


@contextmanager
def screen(call: Call, policy: Policy) -> Iterator[None]:
    """Make a call in the child first. Then raise, or let the `with` block make the real call."""
    forks.reset_if_forked()
    thread = threading.get_ident()
    if thread in _busy or sys.is_finalizing() or _needs_no_probe(call, policy):
        yield
        return

    with Opening(call.arguments) as opening:
        try:
            _busy.add(thread)
            verdict, note = _decide(call, policy, opening)
        finally:
            _busy.discard(thread)

        # For an extension module this runs its init function, and so further imports.
        changes_float_mode = verdict is not None and "floating-point" in verdict.hazards
        try:
            with native.KeepFloatMode() if changes_float_mode else nullcontext():
                yield
        except (OSError, ImportError) as error:
            if note and sys.version_info >= (3, 11):
                error.add_note(note)
            raise


def _needs_no_probe(call: Call, policy: Policy) -> bool:
    """Say whether a call only gives back a loaded library, or must go ahead with no verdict."""
    try:
        return native.runs_no_code(*call.arguments)
    except Exception as error:
        if _can_call_libc():  # so a signal handler has raised the error
            raise
        reason = ProbeUnavailableError(f"no verdict: an audit hook forbids ctypes ({error})")
        if policy.is_strict:
            raise reason from error
        CallReport(call).no_verdict(reason)
        return True


def _can_call_libc() -> bool:
    """Make one foreign call. Since Python 3.14, each raises an audit event."""
    try:
        native.change_counts()
    except Exception:
        return False
    return True


def _decide(call: Call, policy: Policy, opening: Opening) -> tuple[Verdict | None, str | None]:
    """Raise unless the call may go ahead. Return its verdict, and a note for if it then fails."""
    report = CallReport(call)
    try:
        with own_errors_as_unavailable():
            verdict = _reach_verdict(call, policy, opening)
        if verdict.is_unproven:
            raise report.lack_of_proof(verdict)
    except ProbeUnavailableError as error:
        if policy.is_strict:
            raise
        report.no_verdict(error)
        return None, None

    if verdict.passed:
        report.passed(verdict)
        return verdict, None
    if policy.is_strict or native_calls.is_dangerous(verdict):
        raise report.blocked(verdict)
    return verdict, report.refused(verdict)


def _reach_verdict(call: Call, policy: Policy, opening: Opening) -> Verdict:
    """Return a verdict that covers what other threads have loaded. A pass begins the opening."""
    rehearsal = policy.rehearsal
    verdict = rehearsal.verdict_on(call) if rehearsal else None
    if rehearsal and verdict and _begin(call, verdict, opening, rehearsal.commit_count):
        rehearsal.commit_count += 1
        return verdict

    with shared.borrow() as mirror:
        for _ in range(_MAX_ROUNDS):
            commit_count = state.commit_count
            openings.await_others()
            verdict = native_calls.judge(call, mirror, LazySnapshot(), policy.timeout)
            if policy.is_strict:
                verdict = verdict.under_strict()
            # After any failure but a plain refusal, the child has what the host will not have.
            if not mirror.keeps_child or not (verdict.passed or verdict.refusal):
                mirror.end_child()
            if not verdict.passed or _begin(call, verdict, opening, commit_count):
                return verdict
            mirror.end_child()
    raise ProbeUnavailableError("no verdict: other threads loaded a library during every probe")


def _begin(call: Call, verdict: Verdict, opening: Opening, commit_count: int) -> bool:
    identities = list(
        filter(None, [files.identity(paths.absolute(each)) for each in verdict.added])
    )
    has_begun = opening.begin(identities, commit_count)
    if has_begun and call.importer:
        importers.witness(identities, call.importer)
    return has_begun
