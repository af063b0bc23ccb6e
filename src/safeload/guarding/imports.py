"""Imports a module in a mirrored child, and then in the host under the guard."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import ModuleType

from ..advice import attempts_for
from ..advice.errors import trail
from ..base.causes import ImportRaised
from ..base.errors import ProbeUnavailableError, UnsafeImportError, own_errors_as_unavailable
from ..base.text import printable
from ..engine import openings
from ..engine.host import HostSnapshot
from ..engine.import_trial import ImportTrial, check_name
from ..engine.log import CallLog
from ..engine.mirror import Mirror
from ..engine.record import ImportRecord
from ..engine.state import state
from ..engine.verdict import Verdict
from . import policy
from .rehearsal import Rehearsal
from .screening import Policy


def guarded_import(
    name: str, mirror: AbstractContextManager[Mirror], strict: bool | None, timeout: float | None
) -> ModuleType:
    """Import a module, unless that fails in a child in a way that would harm the host."""
    check_name(name)
    settled = policy.resolve(strict, timeout)
    if name in sys.modules:
        return importlib.import_module(name)

    log, trial, commit_count = CallLog(), ImportTrial(name), state.commit_count
    with log.if_no_verdict([name]):
        openings.await_others()
        snapshot = HostSnapshot.take().with_imports()
        with mirror as entered:
            verdict = trial.probe(entered, snapshot, settled.timeout)
            if not (verdict.passed and entered.keeps_child):
                entered.end_child()

        if isinstance(verdict.cause, ImportRaised):
            if verdict.cause.is_absent and trial.is_found:
                reason = "only this process can find it, and it has no file"
                raise ProbeUnavailableError(f"no verdict on importing {name}: {reason}")
        elif verdict.is_unproven:
            raise ProbeUnavailableError(f"no verdict on importing {name}\n{trail([verdict])}")
        elif not verdict.passed:
            verdict = trial.find_culprit(verdict, snapshot, settled.timeout)

    if isinstance(verdict.cause, ImportRaised):
        with own_errors_as_unavailable():
            swallowed = trial.swallowed_failures(verdict, snapshot)
        return _import_unproven(name, settled, swallowed)
    with own_errors_as_unavailable():
        log.verdicts(name, [verdict], is_loaded=False)
        if not verdict.passed:
            raise _unsafe(name, [verdict], exception_of(verdict))
    # A child that imports does not look for hazards, and asks no fork about a load that passed.
    must_probe_each_load = settled.is_strict or entered.gaps.has_altered
    rehearsal = None if must_probe_each_load else _rehearsal(verdict, commit_count)
    with policy.guard_thread(settled, rehearsal):
        return importlib.import_module(name)


def exception_of(verdict: Verdict) -> str | None:
    """Return the exception in which a child's import ended. It may have the package's advice."""
    match verdict.answers:
        case [[_, _, bytes(text), _]] if text:
            return text.decode(errors="replace")
    return None


def _rehearsal(verdict: Verdict, commit_count: int) -> Rehearsal:
    loads = ImportRecord.read(verdict.events).loads.values()
    return Rehearsal({load.call.arguments: load.added or () for load in loads}, commit_count)


def _import_unproven(name: str, settled: Policy, swallowed: Sequence[Verdict]) -> ModuleType:
    """Import a module that raised an ordinary exception in the child, and may do so here."""
    try:
        with policy.guard_thread(settled, None):
            return importlib.import_module(name)
    except Exception as error:
        # The import system's own errors have a name. A package's "no backend was found" has none.
        if swallowed and type(error) is ImportError and error.name is None:
            raise _unsafe(name, swallowed, f"ImportError: {error}") from error
        if swallowed and not isinstance(error, ImportError) and sys.version_info >= (3, 11):
            error.add_note(f"safeload saw these loads fail during the import:\n{trail(swallowed)}")
        raise


def _unsafe(name: str, verdicts: Sequence[Verdict], exception: str | None) -> UnsafeImportError:
    lines = [f"cannot import {name} safely", trail(verdicts)]
    refusals = [verdict.refusal.text for verdict in verdicts if verdict.refusal]
    if exception and exception.partition(": ")[2] not in refusals:  # the package had more to say
        lines.append("  The import raised:")
        lines += [f"  | {printable(line)}" for line in exception.strip().splitlines()]
    return UnsafeImportError("\n".join(lines), attempts_for(verdicts), name)
