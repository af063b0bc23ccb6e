"""The active guards, and what a guard does at each load."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from ..base import forks
from ..base.errors import ProbeUnavailableError, ignoring_own_errors, own_errors_as_unavailable
from ..base.record import Record
from ..base.shadows import StandardLibraryFirst
from ..engine import request
from ..engine.children.mirror import Mirror
from ..engine.children.pool import Pool
from ..engine.commit import HostChanged, commit, in_rounds
from ..engine.host import Host
from ..engine.planning.plan import Plan
from ..engine.probe import Demands, probe, unless_damaged
from ..engine.state import state
from ..engine.trial import outcomes
from ..engine.trial.opinions import Context
from ..engine.turns import guards_turn
from ..engine.verdict import Verdict
from ..parent import Outcome, Waiting
from ..steps import hooks
from ..steps.importing import NativeLoad
from ..steps.opening import Open, Opened
from ..system import native
from . import Guard
from .reporting import CallReport, add_init_note

_pool = Pool(idle=10, has_timer=False)
_REFUSAL_SECONDS = 4  # for the diagnosis of a plain refusal
_MAX_REFUSALS = 64  # whose diagnoses are kept


class _Decision(Record):
    """A call's verdict. After a pass, the library is open in the host, through `spare_handle`."""

    verdict: Verdict
    spare_handle: int | None = None


class VerifiedLoads:
    """Loads that passed during the child's import. Invalid once the host loads anything else."""

    def __init__(self, loads: Iterable[NativeLoad], host: Host, timeout: float) -> None:
        self._context = Context(host, Mirror(), timeout)
        self._replies: dict[object, Opened] = {
            (load.call.name, load.call.flags): load for load in loads if load.is_open
        }

    def try_commit(self, call: Open) -> _Decision | None:
        """Commit to a call that the child has survived. Return None if the call needs a probe."""
        reply = self._replies.get((call.name, call.flags))
        if reply is None and _is_standard_module(call):
            reply = Opened(added=(call.name,))  # the child had this module before the import began
        if reply is None:
            return None
        host = self._context.host
        verdict = outcomes.verdict_on(Outcome([(call, reply)]), Plan.for_call(call), host)
        if unless_damaged(verdict).passed:
            with suppress(HostChanged):
                decision = _commit(call, verdict, self._context)
                host.commit_count += 1  # the child has made this load too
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
            if self._uninstall is None:
                self._uninstall = hooks.install(_Screen, _InitWatch)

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


def _end_child_before_fork() -> None:
    """End the child, which a program that waits for its forks would otherwise wait for too."""
    with ignoring_own_errors(), guards_turn():
        _pool.end_child()


if sys.platform != "win32":
    os.register_at_fork(before=_end_child_before_fork)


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


class _Screen:
    """Makes a call in the child first. Then raises, or lets the `with` block make the real call.

    The real call cannot be made under the commit lock: a module's init function imports other
    modules, and may wait for other threads. So the commit opens the library, as it does for `load`.
    The real call then finds the library loaded, and the commit's spare handle is closed.

    This is no `contextmanager`, which sets an attribute on an exception that may forbid that.
    """

    def __init__(self, call: Open) -> None:
        self._call = call
        self._spare_handle: int | None = None
        self._note: str | None = None

    def __enter__(self) -> None:
        call, policy = self._call, _policy_for_programs_code()
        if policy is None or sys.is_finalizing():
            return
        needs_probe = False
        with _unguarded_if_no_verdict(call, policy):
            forks.reset_if_forked()
            needs_probe = not native.is_already_loaded(call.name, call.flags)
        if not needs_probe:
            return
        _audit(call)  # an audit hook's exception is the program's own
        with _as_guards_own_code(), _unguarded_if_no_verdict(call, policy):
            self._spare_handle, self._note = _decide(call, policy)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # After an exception the spare handle may be the only one, and a library's thread may run.
        if error is None and self._spare_handle:
            with ignoring_own_errors():
                native.close_library(self._spare_handle)
        if isinstance(error, OSError | ImportError) and self._note and sys.version_info >= (3, 11):
            error.add_note(self._note)


class _InitWatch:
    """Adds a note to an exception that an extension module's init function raises."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and _policy_for_programs_code():
            with _as_guards_own_code():
                add_init_note(error, self._path)


def _policy_for_programs_code() -> Policy | None:
    return None if threading.get_ident() in state.threads_in_guard else _guards.policy_here()


@contextmanager
def _as_guards_own_code() -> Iterator[None]:
    thread = threading.get_ident()
    try:
        state.threads_in_guard.add(thread)
        yield
    finally:
        state.threads_in_guard.discard(thread)


def _audit(call: Open) -> None:
    """Raise the real call's audit event early, so that a hook can still forbid the load."""
    if call.module:
        sys.audit("import", call.module, call.path, None, None, None)
    elif call.is_from_ctypes:  # cffi raises none
        sys.audit("ctypes.dlopen", call.path)


@contextmanager
def _unguarded_if_no_verdict(call: Open, policy: Policy) -> Iterator[None]:
    """Let the call go ahead if a `with` block reaches no verdict, for whatever reason."""
    try:
        with own_errors_as_unavailable():
            yield
    except ProbeUnavailableError as error:
        if policy.is_strict:
            raise
        with ignoring_own_errors():
            CallReport(call).no_verdict(error)


def _decide(call: Open, policy: Policy) -> tuple[int | None, str | None]:
    """Raise unless the call may go ahead. Return the spare handle, or a note for its failure."""
    report = CallReport(call)
    decision = policy.verified.try_commit(call) if policy.verified else None
    if decision is None:
        with guards_turn() as beat:
            if native.is_already_loaded(call.name, call.flags):  # by the thread that had the turn
                return None, None
            with _pool.borrow(Waiting(beat)) as mirror:
                attempt = partial(_probe_and_commit, call, policy, mirror)
                decision = in_rounds(attempt, mirror, call.path)
    verdict = decision.verdict
    if verdict.is_unproven:
        raise report.lack_of_proof(verdict)
    if verdict.passed:
        report.passed(verdict)
        return decision.spare_handle, None
    if policy.is_strict or verdict.is_dangerous:
        raise report.blocked(verdict)
    return None, report.refused(verdict)


def _probe_and_commit(call: Open, policy: Policy, mirror: Mirror, host: Host) -> _Decision:
    """Judge a call, and open its library if it passes. A healthy call takes one round trip."""
    plan, context = Plan.for_call(call), Context(host, mirror, policy.timeout, uses_cache=True)
    verdict = probe(plan, context, Demands(policy.is_strict))
    if verdict.passed:
        return _commit(call, verdict, context)
    if verdict.plan and not verdict.is_unproven and not verdict.hazards:
        verdict = _diagnosed(verdict, plan, context)
    if not verdict.trial.refusal:  # the child may have what the host will not have
        with ignoring_own_errors():
            mirror.end_child()
    return _Decision(verdict)


def _commit(call: Open, verdict: Verdict, context: Context) -> _Decision:
    handles = []

    def open_library() -> None:
        thread = threading.get_ident()
        state.threads_in_guard.discard(thread)  # a constructor's own imports are guarded too
        try:
            handles.append(call.open_here())
        finally:
            state.threads_in_guard.add(thread)

    try:
        (verdict,) = commit([verdict], context, open_library)
    except native.LoaderError:
        return _Decision(verdict)  # the real call will raise its usual exception
    return _Decision(verdict, handles[0])


def _diagnosed(verdict: Verdict, plan: Plan, context: Context) -> Verdict:
    """Diagnose a failure. A program may try a refused library again and again, at no more cost."""
    key = plan.opens, verdict.cause
    known: Verdict | None = state.diagnosed_refusals.get(key)
    if known:
        return known
    if verdict.trial.refusal and not verdict.is_crash:  # a healthy program may expect it, and go on
        context = context._replace(timeout=min(context.timeout, _REFUSAL_SECONDS))
    # The failure stands even if its diagnosis cannot be finished, as after a `setuid`.
    with ignoring_own_errors():
        with StandardLibraryFirst():  # a healthy program does not need it
            from ..engine.diagnosis.diagnose import diagnose

        verdict = diagnose(verdict, plan, context)
    if verdict.trial.refusal and len(state.diagnosed_refusals) < _MAX_REFUSALS:
        state.diagnosed_refusals[key] = verdict
    return verdict
