"""The active guards, and what a guard does at each load."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import PathFinder

from ..base import forks
from ..base.errors import ProbeUnavailableError, own_errors_as_unavailable
from ..base.record import Record
from ..engine import cache, planner, request
from ..engine.commit import HostChanged, commit, in_rounds
from ..engine.exits import exit_and_check
from ..engine.host import Host
from ..engine.mirror import Mirror
from ..engine.plan import Plan
from ..engine.pool import Pool
from ..engine.state import state
from ..engine.trial import Context, try_plan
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
_REFUSAL_SECONDS = 4  # for the diagnosis of a plain refusal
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
            if self._uninstall is None:
                self._uninstall = hooks.install(_Screen, _InitWatch)
                sys.meta_path.insert(0, _ShadowRefuser)

    def remove(self, policy: Policy) -> None:
        with state.lock:
            self._policies = [each for each in self._policies if each is not policy]
            if self._policies or self._uninstall is None:
                return
            self._uninstall()
            self._uninstall = None
            with suppress(ValueError):
                sys.meta_path.remove(_ShadowRefuser)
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
        forks.reset_if_forked()
        call, policy = self._call, _policy_for_programs_code()
        if policy is None or sys.is_finalizing() or _needs_no_probe(call, policy):
            return
        _audit(call)
        with _as_guards_own_code():
            self._spare_handle, self._note = _decide(call, policy)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # After an exception the spare handle may be the only one, and a library's thread may run.
        if error is None and self._spare_handle:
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


class _ShadowRefuser:
    """An import finder that keeps the guard from running a program's own calendar.py, say.

    The guard imports some of the standard library only to explain a failure, and can do without.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if threading.get_ident() in state.threads_in_guard and name in sys.stdlib_module_names:
            standard_folder = os.path.dirname(os.__file__)
            earlier = list(itertools.takewhile(lambda entry: entry != standard_folder, sys.path))
            spec = PathFinder.find_spec(name, earlier) if standard_folder in sys.path else None
            if spec and spec.origin and name not in sys.builtin_module_names:
                raise ImportError(f"the program has its own module {name}")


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
    verdict = _judge(Plan.for_call(call), Context(host, mirror, policy.timeout, uses_cache=True))
    if policy.is_strict:
        verdict = verdict.under_strict()
    if verdict.passed:
        mirror.end_child_unless_kept()
        decision = _commit(call, verdict, host)
        if decision.spare_handle:
            cache.remember(verdict, host)
        return decision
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
    verdict = cache.recall_or_try(plan, context, _try_unless_damaged)
    if not verdict.passed:
        return verdict
    if ambiguity := planner.ambiguity_of(plan, verdict.added, context.host):
        return Verdict(plan.candidate, ambiguity)
    return verdict if context.mirror.keeps_child else exit_and_check(verdict, context)


def _try_unless_damaged(plan: Plan, context: Context) -> Verdict:
    """Try a plan, and diagnose a failure. A damaged file fails even if a child survives it."""
    candidate = plan.candidate
    # Where a bare name leads is only a guess, until a child has opened it.
    if candidate.found_via == "path" and (damage := planner.damage_among([candidate.path])):
        return Verdict(candidate, damage)

    verdict = try_plan(plan, context)
    if not verdict.passed:
        return verdict if verdict.is_unproven else _diagnosed(verdict, plan, context)
    damage = planner.damage_among(verdict.added)
    return Verdict(candidate, damage) if damage else verdict


def _diagnosed(verdict: Verdict, plan: Plan, context: Context) -> Verdict:
    """Diagnose a failure. A program may try a refused library again and again, at no more cost."""
    key = plan.opens, verdict.cause
    if known := _refusals.get(key):
        return known
    if verdict.refusal and not verdict.is_crash:  # a healthy program may expect it, and go on
        context = context._replace(timeout=min(context.timeout, _REFUSAL_SECONDS))
    # The failure stands even if its diagnosis cannot be finished, as after a `setuid`.
    with suppress(*FORMATTING_ERRORS, ProbeUnavailableError):
        from ..engine.diagnose import diagnose  # a healthy program does not need it

        verdict = diagnose(verdict, plan, context)
    if verdict.refusal and len(_refusals) < _MAX_REFUSALS:
        _refusals[key] = verdict
    return verdict
