"""The log records, notes and errors for a guarded load.

Formatting a message can fail, as when the program has changed its user or `sys.path`. That never
changes what happens to the call.
"""

from __future__ import annotations

import sys

from .. import already_loaded
from ..advice.report import CallLog, attempts_for, explain
from ..base import log
from ..base.causes import BadFile, ChildDeath, Hazardous, InitRaised
from ..base.errors import (
    LoadError,
    ProbeUnavailableError,
    SafeloadError,
    UnsafeImportError,
    ignoring_own_errors,
)
from ..base.results import Attempt, Candidate
from ..base.shadows import StandardLibraryFirst
from ..base.text import describe_exception, printable
from ..engine.state import state
from ..engine.verdict import Verdict
from ..steps.opening import Open


class CallReport:
    """Reports on one call. A program makes hundreds, so the everyday ones are logged at DEBUG."""

    def __init__(self, call: Open) -> None:
        self._call = call
        self._target = call.module or call.path
        self._log = CallLog(routine=log.DEBUG, failure=log.DEBUG)

    def passed(self, verdict: Verdict) -> None:
        """Log a pass. One with a hazard is a warning."""
        if verdict.hazards or log.is_debugging():
            self._write(verdict)

    def refused(self, verdict: Verdict) -> str:
        """Log a plain refusal, and return the note for the exception that the host will get."""
        if log.is_debugging():
            self._write(verdict)
        return f"safeload tried this in a child first:\n{_trail(verdict)}"

    def blocked(self, verdict: Verdict) -> SafeloadError:
        """Log a call that must not go ahead, and return the error to raise in its place."""
        is_harmful = verdict.is_dangerous or isinstance(verdict.cause, Hazardous)
        if is_harmful:
            self._log.failure = log.ERROR  # callers often swallow the exception
        self._write(verdict)

        module = self._call.module
        headline = f"cannot import {module} safely" if module else f"cannot load {self._target}"
        if verdict.trial.refusal and not is_harmful:
            headline = verdict.trial.refusal.text  # callers search the loader's words for a name
        text = f"{printable(headline)}\n{_trail(verdict)}"
        attempts: tuple[Attempt, ...] = ()
        with ignoring_own_errors():
            attempts = attempts_for([verdict])

        error: SafeloadError
        if module:
            error = UnsafeImportError(text, attempts, module)
            error.path = self._call.path
        else:
            error = LoadError(text, attempts)
        error._is_blocked_by_guard = is_harmful
        return error

    def lack_of_proof(self, verdict: Verdict) -> ProbeUnavailableError:
        """Return the error for a call that no child could repeat faithfully."""
        return ProbeUnavailableError(f"no verdict on {printable(self._target)}\n{_trail(verdict)}")

    def no_verdict(self, error: Exception) -> None:
        """Warn that a call goes ahead unguarded. A reason that recurs gets one warning."""
        reason = _origin_of(error.__cause__) if error.__cause__ else str(error)
        level = log.DEBUG if reason in state.reasons_warned_of else log.WARNING
        state.reasons_warned_of.add(reason)
        self._log.no_verdict(self._target, f"loading it unguarded: {error}", level)

    def _write(self, verdict: Verdict) -> None:
        with ignoring_own_errors():
            return self._log.verdicts(self._target, [verdict], is_loaded=verdict.passed)
        if not verdict.passed:
            with ignoring_own_errors():
                log.write(self._log.failure, f"{self._target}: {_unformatted(verdict)}")
        return None


def _origin_of(error: BaseException) -> object:
    """Identify an error of safeload's own by its type and place. Its text may name each file."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    return type(error), entry and (entry.tb_frame.f_code, entry.tb_lineno)


def add_init_note(error: Exception, path: str) -> None:
    """Name, on an exception from an extension module's init function, the packages in play."""
    # The loader's refusal and the failure of a nested import both have their own explanation.
    if isinstance(error, SafeloadError | ModuleNotFoundError) or hasattr(error, "__notes__"):
        return
    with ignoring_own_errors():
        loaded = tuple([library.path for library in already_loaded.libraries()])
        if sys.version_info >= (3, 11) and path in loaded:
            cause = InitRaised(path, describe_exception(error), loaded)
            verdict = Verdict(Candidate(path, "path"), cause)
            if explain(verdict).fixes:
                error.add_note(f"safeload adds:\n{_trail(verdict)}")


def _trail(verdict: Verdict) -> str:
    with ignoring_own_errors():
        with StandardLibraryFirst():
            from ..advice.errors import trail

        return trail([verdict])
    return printable(f"  {_unformatted(verdict)}")


def _unformatted(verdict: Verdict) -> str:
    """Describe a failure without the modules that explain it."""
    match verdict.symptom:
        case ChildDeath(ending=ending):
            return f"the child {ending} while loading {verdict.candidate.path}"
        case BadFile(file=file, detail=detail):
            return f"{file} {detail}"
    return repr(verdict.cause)
