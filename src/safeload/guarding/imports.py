"""`import_module`: imports a module in a mirror, and then in the host under the guard."""

from __future__ import annotations

import importlib
import sys
import threading
from types import ModuleType

from ..advice.errors import trail
from ..advice.report import CallLog, attempts_for
from ..base.causes import IMPORT_CHECK, ChildDeath, ImportRaised, InitRaised, Unproven
from ..base.errors import (
    ProbeUnavailableError,
    UnsafeImportError,
    ignoring_own_errors,
    is_from_handler,
    own_errors_as_unavailable,
)
from ..base.modules import find_spec
from ..base.text import describe_exception, printable
from ..engine import request
from ..engine.children.pool import Pool
from ..engine.diagnosis.diagnose import diagnose
from ..engine.diagnosis.import_errors import with_native_cause
from ..engine.host import Host
from ..engine.planning.plan import Plan
from ..engine.trial import outcomes
from ..engine.trial.opinions import Context, try_plan
from ..engine.verdict import Verdict
from ..parent import Waiting
from ..steps.importing import loads_in
from . import guard
from .guard import Policy, VerifiedLoads


def guarded_import(name: str, pool: Pool, strict: bool | None, timeout: float | None) -> ModuleType:
    """Import a module, unless that fails in a child in a way that would harm the host."""
    request.check_module_name(name)
    policy = guard.resolve(strict, timeout)._replace(thread=threading.get_ident())
    if name in sys.modules:
        return importlib.import_module(name)

    log, plan = CallLog(), Plan.for_import(name)
    with log.if_no_verdict([name]), pool.borrow(Waiting()) as mirror:
        context = Context(Host.this_process().with_imports(), mirror, policy.timeout)
        verdict = try_plan(plan, context)
        if not verdict.passed:
            mirror.end_child()
            verdict = _reconsider(verdict, name, plan, context)
        # A child that imports fails no load for a hazard, and asks no fork about one that passed.
        must_probe_each_load = policy.is_strict or mirror.gaps.has_altered

    if verdict.is_unproven:
        return _import_unproven(name, policy, verdict, plan, context)
    with own_errors_as_unavailable():
        log.verdicts(name, [verdict], is_loaded=False)
        if not verdict.passed:
            raise _unsafe(name, verdict, verdict.exception)
    if not must_probe_each_load:
        loads = loads_in(verdict.trial.events).values()
        policy = policy._replace(verified=VerifiedLoads(loads, context.host, policy.timeout))
    with guard.start(policy):
        return importlib.import_module(name)


def _reconsider(verdict: Verdict, name: str, plan: Plan, context: Context) -> Verdict:
    """Diagnose the child's failure, unless that proves nothing about the host's own import."""
    if isinstance(verdict.cause, ImportRaised) and verdict.cause.is_absent:
        top = name.partition(".")[0]
        if top in sys.modules or find_spec(top):
            reason = "only this process can find it, and it has no file"
            raise ProbeUnavailableError(f"no verdict on importing {name}: {reason}")
    if verdict.is_unproven:
        return verdict
    if _needs_hosts_state(verdict, context):
        return Verdict(plan.candidate, ImportRaised("a load needs state that only the host has"))
    return diagnose(verdict, plan, context)


def _needs_hosts_state(verdict: Verdict, context: Context) -> bool:
    """Say whether an import has died in a constructor that a second opinion clears.

    No fork runs an import. So the load that was fatal is tried alone, as the guard will try it.
    """
    load = verdict.trial.failed_load
    if load is None or load.is_open or verdict.plan is None or not verdict.is_crash:
        return False
    host = outcomes.host_before(load, verdict.trial.events, Host.this_process())
    alone = try_plan(verdict.plan, context._replace(host=host))
    context.mirror.end_child()
    return alone.passed and alone.trial.needs_hosts_state


def _import_unproven(
    name: str, policy: Policy, verdict: Verdict, plan: Plan, context: Context
) -> ModuleType:
    """Import a module on which the child has no verdict, under the guard."""
    try:
        with guard.start(policy):
            return importlib.import_module(name)
    except SystemExit as error:
        if not (verdict.exception or "").startswith("SystemExit") or is_from_handler(error):
            raise
        exited = verdict._replace(cause=_as_exit(error, plan))
        raise _unsafe(name, exited, describe_exception(error)) from error
    except Exception as error:
        failure = None
        with ignoring_own_errors():  # the module's own exception must get through
            verdict = with_native_cause(verdict, plan, context.host)
            # The guard has already explained an init function's exception.
            if not isinstance(verdict.cause, Unproven | InitRaised):
                failure = diagnose(verdict, plan, context)
        # The import system's own errors have a name. A package's "no backend was found" has none.
        if failure and type(error) is ImportError and error.name is None:
            raise _unsafe(name, failure, f"ImportError: {error}") from error
        if failure and sys.version_info >= (3, 11):
            error.add_note(f"safeload saw the cause of this in a child:\n{trail([failure])}")
        raise


def _as_exit(error: SystemExit, plan: Plan) -> ChildDeath:
    """Describe `sys.exit` as the end of the child's import, which raised the same."""
    status = error.code if isinstance(error.code, int) else int(error.code is not None)
    ending = f"exited with status {status}"
    return ChildDeath("exited", ending, None, status, plan.candidate.path, IMPORT_CHECK)


def _unsafe(name: str, verdict: Verdict, exception: str | None) -> UnsafeImportError:
    lines = [f"cannot import {name} safely", trail([verdict])]
    refusal = verdict.trial.refusal.text if verdict.trial.refusal else None
    if exception and exception.partition(": ")[2] != refusal:  # the package had more to say
        lines.append("  The import raised:")
        lines += [f"  | {printable(line)}" for line in exception.strip().splitlines()]
    return UnsafeImportError(
        "\n".join(lines), attempts_for([verdict, *verdict.diagnosis.alternatives]), name
    )
