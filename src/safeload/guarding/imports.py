"""`import_module`: imports a module in a mirror, and then in the host under the guard."""

from __future__ import annotations

import importlib
import sys
import threading
from types import ModuleType

from ..advice.errors import trail
from ..advice.report import CallLog, attempts_for
from ..base.causes import ImportRaised, InitRaised
from ..base.errors import ProbeUnavailableError, UnsafeImportError, own_errors_as_unavailable
from ..base.modules import find_spec
from ..base.text import printable
from ..engine import request
from ..engine.diagnose import diagnose
from ..engine.host import Host
from ..engine.import_errors import with_native_cause
from ..engine.plan import Plan
from ..engine.pool import Pool
from ..engine.trial import Context, try_plan
from ..engine.verdict import Verdict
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
    with log.if_no_verdict([name]), pool.borrow() as mirror:
        context = Context(Host.this_process().with_imports(), mirror, policy.timeout)
        verdict = try_plan(plan, context)
        if not verdict.passed:
            mirror.end_child()
            verdict = _diagnose_or_raise(verdict, name, plan, context)
        # A child that imports does not look for hazards, and asks no fork about a load that passed.
        must_probe_each_load = policy.is_strict or mirror.gaps.has_altered

    if isinstance(verdict.cause, ImportRaised):
        return _import_unproven(name, policy, verdict, plan, context)
    with own_errors_as_unavailable():
        log.verdicts(name, [verdict], is_loaded=False)
        if not verdict.passed:
            raise _unsafe(name, verdict, verdict.exception)
    if not must_probe_each_load:
        loads = loads_in(verdict.events).values()
        policy = policy._replace(verified=VerifiedLoads(loads, context.host))
    with guard.start(policy):
        return importlib.import_module(name)


def _diagnose_or_raise(verdict: Verdict, name: str, plan: Plan, context: Context) -> Verdict:
    """Raise if the child's failure is no verdict. Diagnose any but an ordinary exception."""
    if isinstance(verdict.cause, ImportRaised):
        top = name.partition(".")[0]
        if verdict.cause.is_absent and (top in sys.modules or find_spec(top)):
            reason = "only this process can find it, and it has no file"
            raise ProbeUnavailableError(f"no verdict on importing {name}: {reason}")
        return verdict
    if verdict.is_unproven:
        raise ProbeUnavailableError(f"no verdict on importing {name}\n{trail([verdict])}")
    return diagnose(verdict, plan, context)


def _import_unproven(
    name: str, policy: Policy, verdict: Verdict, plan: Plan, context: Context
) -> ModuleType:
    """Import a module that raised an ordinary exception in the child, and may do so here."""
    try:
        with guard.start(policy):
            return importlib.import_module(name)
    except Exception as error:
        with own_errors_as_unavailable():
            verdict = with_native_cause(verdict, plan, context.host)
            # The guard has already explained an init function's exception.
            needs_explaining = not isinstance(verdict.cause, ImportRaised | InitRaised)
            failure = diagnose(verdict, plan, context) if needs_explaining else None
        # The import system's own errors have a name. A package's "no backend was found" has none.
        if failure and type(error) is ImportError and error.name is None:
            raise _unsafe(name, failure, f"ImportError: {error}") from error
        if failure and sys.version_info >= (3, 11):
            error.add_note(f"safeload saw the cause of this in a child:\n{trail([failure])}")
        raise


def _unsafe(name: str, verdict: Verdict, exception: str | None) -> UnsafeImportError:
    lines = [f"cannot import {name} safely", trail([verdict])]
    refusal = verdict.refusal.text if verdict.refusal else None
    if exception and exception.partition(": ")[2] != refusal:  # the package had more to say
        lines.append("  The import raised:")
        lines += [f"  | {printable(line)}" for line in exception.strip().splitlines()]
    return UnsafeImportError("\n".join(lines), attempts_for([verdict, *verdict.alternatives]), name)
