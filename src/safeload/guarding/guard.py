"""The active guards, and what a guard does at each load."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from ..base import forks
from ..base.errors import ProbeUnavailableError, own_errors_as_unavailable
from ..base.record import Record
from ..engine import planner, request
from ..engine.commit import HostChanged, commit, in_rounds
from ..engine.host import Host
from ..engine.mirror import Mirror
from ..engine.plan import Plan
from ..engine.pool import Pool
from ..engine.state import state
from ..engine.trial import Context, exit_and_check, try_plan
from ..engine.verdict import Verdict
from ..steps import hooks
from ..steps.importing import NativeLoad
from ..steps.opening import Open
from ..system import native
from . import Guard
from .reporting import FORMATTING_ERRORS, CallReport, add_init_note

# A thread that waits here may hold an import lock that another needs, so no wait is endless.
_COMMIT_PATIENCE_SECONDS = 8
_pool = Pool(idle=10, patience=2, has_timer=False)
_MAX_REFUSALS = 64
_refusals: dict[object, Verdict] = {}  # the diagnosis of each, by its call and its cause


class _Decision(Record):
    """A call's verdict. After a pass, the library is open in the host, through `spare_handle`."""

    verdict: Verdict
    spare_handle: int | None = None


class VerifiedLoads:
    """Loads that passed during the child's import. Invalid once the host loads anything else."""

    def __init__(self, loads: Iterable[NativeLoad], host: Host) -> None:
        self._host = host
        self._added = {(load.name, load.flags): load.added_paths for load in loads}

    def try_commit(self, call: Open) -> _Decision | None:
        """Commit to a call that the child has survived. Return None if the call needs a probe."""
        added = self._added.get((call.name, call.flags))
        if added is None and _is_standard_module(call):
            added = [call.path]  # the child had this module before the import began
        if added is None or planner.damage_among(added):
            return None
        plan = Plan.for_call(call)
        verdict = Verdict(plan.candidate, plan=plan, added=tuple(added))
        with suppress(HostChanged):
            decision = _commit(call, verdict, self._host)
            self._host.commit_count += 1  # the child has made this load too
            return decision
        return None


def _is_standard_module(call: Open) -> bool:
    prefix = os.path.join(sys.base_exec_prefix, "")
    return call.module in sys.stdlib_module_names and call.path.startswith(prefix)


class Policy(Record):
    """The settings of one guard."""

    is_strict: bool
    timeout: float
    thread: int | None = None  # the only thread that the guard applies to, if there is one
    verified: VerifiedLoads | None = None


class _Guards:
    """The active guards. The newest one that applies to a thread decides about its loads."""

    def __init__(self) -> None:
        self._policies: list[Policy] = []  # replaced and never changed, so readers need no lock
        self._uninstall: Callable[[], None] | None = None

    def add(self, policy: Policy) -> None:
        with state.lock:
            self._policies = [*self._policies, policy]
            self._uninstall = self._uninstall or hooks.install(_screen, _explain_init)

    def remove(self, policy: Policy) -> None:
        with state.lock:
            self._policies = [each for each in self._policies if each is not policy]
            if self._policies or self._uninstall is None:
                return
            self._uninstall()
            self._uninstall = None
        _pool.end_child()

    def policy_here(self) -> Policy | None:
        threads = None, threading.get_ident()
        return next((each for each in reversed(self._policies) if each.thread in threads), None)


_guards = _Guards()


def resolve(strict: bool | None, timeout: float | None) -> Policy:
    """Check a guard's arguments. None takes the value of the guard in force, or the default."""
    outer = _guards.policy_here()
    if outer and strict is None:
        strict = outer.is_strict
    if outer and timeout is None:
        timeout = outer.timeout
    return Policy(request.parse_strict(strict), request.parse_timeout(timeout))


def start(policy: Policy) -> Guard:
    """Guard the loads of every thread, or of the policy's own."""
    _guards.add(policy)
    return Guard(partial(_guards.remove, policy))


@contextmanager
def _screen(call: Open) -> Iterator[None]:
    """Make a call in the child first. Then raise, or let the `with` block make the real call.

    The real call cannot be made under the commit lock: a module's init function imports other
    modules, and may wait for other threads. So the commit opens the library, as it does for `load`.
    The real call then finds the library loaded, and the commit's spare handle is closed.
    """
    forks.reset_if_forked()
    policy, thread = _guards.policy_here(), threading.get_ident()
    is_own_load = thread in state.threads_in_guard
    if policy is None or is_own_load or sys.is_finalizing() or _needs_no_probe(call, policy):
        yield
        return

    _audit(call)
    try:
        state.threads_in_guard.add(thread)
        spare_handle, note = _decide(call, policy)
    finally:
        state.threads_in_guard.discard(thread)
    try:
        yield
    except (OSError, ImportError) as error:
        if note and sys.version_info >= (3, 11):
            error.add_note(note)
        raise
    # After an exception the spare handle may be the only one, and a constructor's thread may run.
    if spare_handle:
        native.close_library(spare_handle)


def _audit(call: Open) -> None:
    """Raise the real call's audit event early, so that a hook can still forbid the load."""
    if call.module:
        sys.audit("import", call.module, call.path, None, None, None)
    elif call.is_from_ctypes:  # cffi raises none
        sys.audit("ctypes.dlopen", call.path)


def _needs_no_probe(call: Open, policy: Policy) -> bool:
    """Say whether a call only gives back a loaded library, or must go ahead with no verdict."""
    try:
        return native.is_already_loaded(call.name, call.flags)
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


def _decide(call: Open, policy: Policy) -> tuple[int | None, str | None]:
    """Raise unless the call may go ahead. Return the spare handle, or a note for its failure."""
    report = CallReport(call)
    try:
        with own_errors_as_unavailable():
            decision = policy.verified.try_commit(call) if policy.verified else None
            if decision is None:
                with _pool.borrow() as mirror:
                    attempt = partial(_probe_and_commit, call, policy, mirror)
                    decision = in_rounds(attempt, mirror, call.path, takes_turns=False)
        verdict = decision.verdict
        if verdict.is_unproven:
            raise report.lack_of_proof(verdict)
    except ProbeUnavailableError as error:
        if policy.is_strict:
            raise
        report.no_verdict(error)
        return None, None

    if verdict.passed:
        report.passed(verdict)
        return decision.spare_handle, None
    if policy.is_strict or verdict.is_dangerous:
        raise report.blocked(verdict)
    return None, report.refused(verdict)


def _probe_and_commit(call: Open, policy: Policy, mirror: Mirror, host: Host) -> _Decision:
    verdict = _judge(Plan.for_call(call), Context(host, mirror, policy.timeout))
    if policy.is_strict:
        verdict = verdict.under_strict()
    if verdict.passed:
        mirror.end_child_unless_kept()
        return _commit(call, verdict, host)
    if not verdict.refusal:  # the child may have what the host will not have
        mirror.end_child()
    return _Decision(verdict)


def _commit(call: Open, verdict: Verdict, host: Host) -> _Decision:
    def open_library() -> int | None:
        thread = threading.get_ident()
        state.threads_in_guard.discard(thread)  # a constructor's own imports are guarded too
        try:
            return call.open_here()
        except native.LoaderError:
            return None  # the real call will raise its usual exception
        finally:
            state.threads_in_guard.add(thread)

    return _Decision(verdict, commit([verdict], host, open_library, _COMMIT_PATIENCE_SECONDS))


def _judge(plan: Plan, context: Context) -> Verdict:
    """Try a foreign plan. A healthy one takes a single round trip to the child."""
    candidate = plan.candidate
    # Where a bare name leads is only a guess, until a child has opened it.
    if candidate.found_via == "path" and (damage := planner.damage_among([candidate.path])):
        return Verdict(candidate, damage)

    verdict = try_plan(plan, context)
    if not verdict.passed:
        return verdict if verdict.is_unproven else _diagnosed(verdict, plan, context)

    added = verdict.added
    if fault := planner.damage_among(added) or planner.ambiguity_of(plan, added, context.host):
        return Verdict(candidate, fault)
    return verdict if context.mirror.keeps_child else exit_and_check(verdict, context)


def _diagnosed(verdict: Verdict, plan: Plan, context: Context) -> Verdict:
    """Diagnose a failure. A program may try a refused library again and again, at no more cost."""
    key = plan.opens, verdict.cause
    if known := _refusals.get(key):
        return known
    # The failure stands even if its diagnosis cannot be finished, as after a `setuid`.
    with suppress(*FORMATTING_ERRORS, ProbeUnavailableError):
        from ..engine.diagnose import diagnose  # a healthy program does not need it

        verdict = diagnose(verdict, plan, context)
    if verdict.refusal and len(_refusals) < _MAX_REFUSALS:
        _refusals[key] = verdict
    return verdict


@contextmanager
def _explain_init(path: str) -> Iterator[None]:
    """Add a note to an exception that an extension module's init function raises."""
    try:
        yield
    except Exception as error:
        thread = threading.get_ident()
        if _guards.policy_here() and thread not in state.threads_in_guard:
            try:
                state.threads_in_guard.add(thread)
                add_init_note(error, path)
            finally:
                state.threads_in_guard.discard(thread)
        raise
