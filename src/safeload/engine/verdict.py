"""What was found out about one candidate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from ..already_loaded import LoadedLibrary
from ..base.causes import (
    BadFile,
    Cause,
    ChildDeath,
    ForeignBuild,
    Hazardous,
    InitRaised,
    Interference,
    LoaderLimit,
    MissingDependency,
    StartupException,
    StartupFailure,
    StepError,
    UndefinedSymbol,
    Unproven,
)
from ..base.files import FileState
from ..base.record import Record
from ..base.results import Candidate
from ..steps import Reply
from ..steps.importing import Imported, NativeLoad
from ..steps.opening import Opened
from .cache.folder import Slot
from .planning.plan import Plan

if TYPE_CHECKING:
    from ..tracing.stacks import NativeFrame

AnyReply = TypeVar("AnyReply", bound=Reply)


class Remedy(Record):
    """A change to a program that may cure a failure. A child or the program itself tries it."""

    preloads: tuple[str, ...] = ()  # the files to give to `safeload.load` first
    # These two apply to the preloads, or if there are none, to the candidate.
    is_global: bool = False
    is_early: bool = False  # loaded before the host's libraries
    module: str | None = None  # the import that goes early, if an import opens the candidate
    variables: tuple[tuple[str, str], ...] = ()  # to start with. An empty value unsets one
    dll_directories: tuple[str, ...] = ()

    # Only the program itself can try these.
    before: str | None = None  # the import that `module` goes before
    start_method: str | None = None  # of multiprocessing
    stack_kib: int | None = None


class Trial(Record):
    """What the process that carried out a plan has reported."""

    replies: Sequence[Reply] = ()  # to the plan's own steps
    events: Sequence[Reply] = ()  # what the child reported while it imported a module
    output: str = ""
    added: tuple[str, ...] = ()  # the files that the plan's opens brought in
    failed_file: str | None = None  # the file of the plan that did not open, unless it hung
    refusal: StepError | None = None  # the system loader's error, if it refused `failed_file`
    failed_load: NativeLoad | None = None  # the load that ended an import
    has_reached_outside: bool = False  # so a confined trial of the plan would be denied a call
    needs_hosts_state: bool = False  # a child with only the host's libraries would not agree
    fails_only_in_fork: bool = False  # such a child has passed the plan

    @property
    def shares_runtime(self) -> bool:
        """Whether a new file uses the C++ runtime, of which the process has several copies.

        The host may have called one copy, and so changed the others.
        """
        return any(isinstance(each, Opened) and each.shares_runtime for each in self.replies)


class Diagnosis(Record):
    """What more trials of a failed plan have shown."""

    alternatives: tuple[Verdict, ...] = ()  # the other files that the import tried in its place
    frame: NativeFrame | None = None  # where the child crashed or hung
    remedies: tuple[tuple[Remedy, Verdict], ...] = ()  # each that was tried, and the result


class Selection(Record):
    """What `load` has learned of a candidate, to compare it with the request."""

    version: str | None = None
    cuda: int | None = None
    loaded_copy: LoadedLibrary | None = None  # set if the host already has the candidate
    skipped_preload: str | None = None  # a dependency that failed, before another plan passed


class CachedPass(Record):
    """Where a pass is, or will be, remembered."""

    slot: Slot
    file_states: Sequence[FileState]  # of the files that the pass rests on
    is_recalled: bool  # no child was asked


class Verdict(Record):
    """A pass, or a failure with its cause. Callers see it as an `Attempt`."""

    candidate: Candidate
    cause: Cause | None = None  # None for a pass
    culprit: LoadedLibrary | None = None  # the loaded library that is to blame
    plan: Plan | None = None  # the plan that was tried, or that of an import's failed load
    hazards: tuple[str, ...] = ()

    # Each later stage keeps its own findings.
    trial: Trial = Trial()
    diagnosis: Diagnosis = Diagnosis()
    selection: Selection = Selection()
    cached: CachedPass | None = None

    def with_trial(self, **changes: object) -> Verdict:
        """Return a copy with some fields of `trial` changed."""
        return self._replace(trial=self.trial._replace(**changes))

    def with_diagnosis(self, **changes: object) -> Verdict:
        """Return a copy with some fields of `diagnosis` changed."""
        return self._replace(diagnosis=self.diagnosis._replace(**changes))

    def with_selection(self, **changes: object) -> Verdict:
        """Return a copy with some fields of `selection` changed."""
        return self._replace(selection=self.selection._replace(**changes))

    def within(self, whole: Verdict) -> Verdict:
        """Return this verdict on one load of an import, with all that the import has reported."""
        trial = whole.trial
        return self.with_trial(replies=trial.replies, events=trial.events, output=trial.output)

    @property
    def passed(self) -> bool:
        """Whether the host may load the candidate."""
        return self.cause is None

    @property
    def symptom(self) -> Cause | None:
        """The failure as it showed, before a culprit was found for it."""
        return self.cause.symptom if isinstance(self.cause, Interference) else self.cause

    @property
    def blamed_file(self) -> str:
        """The file that fails, which may be one of the candidate's dependencies."""
        match symptom := self.symptom:
            case BadFile() | ChildDeath() | LoaderLimit() | InitRaised() | ForeignBuild():
                return symptom.file or self.candidate.path
            case MissingDependency() | UndefinedSymbol():
                return symptom.dependent or self.candidate.path
        return self.candidate.path

    @property
    def is_unproven(self) -> bool:
        """Whether the child could not be made enough like the host to tell."""
        return isinstance(self.cause, Unproven)

    @property
    def is_hang(self) -> bool:
        """Whether the child ran out of time."""
        return isinstance(self.symptom, ChildDeath) and self.symptom.status == "timeout"

    @property
    def is_crash(self) -> bool:
        """Whether the candidate crashed, exited or hung, or may have."""
        return isinstance(self.symptom, ChildDeath | StartupException | StartupFailure)

    @property
    def is_dangerous(self) -> bool:
        """Whether the load could harm the host. Any other failure is a plain refusal."""
        is_damaged = isinstance(self.symptom, BadFile) and self.symptom.defect == "damaged"
        return self.is_crash or is_damaged

    @property
    def exception(self) -> str | None:
        """The exception in which a child's import ended. It may have the package's own advice."""
        imported = self.reply(Imported)
        return imported.exception if imported else None

    @property
    def working_remedies(self) -> list[Remedy]:
        """The remedies with which the load has passed in a child."""
        return [remedy for remedy, result in self.diagnosis.remedies if result.passed]

    def reply(self, reply_type: type[AnyReply]) -> AnyReply | None:
        """Return the first reply of a type."""
        return next((each for each in self.trial.replies if isinstance(each, reply_type)), None)

    @property
    def reused_copy(self) -> LoadedLibrary | None:
        """The candidate as the host has it, unless only an earlier member's plan brings it in."""
        return self.selection.loaded_copy if self.candidate.found_via == "loaded" else None

    def under_strict(self) -> Verdict:
        """Return the verdict for a strict caller, to whom a hazard is a failure."""
        if self.passed and self.hazards:
            return self._replace(cause=Hazardous(self.hazards))
        return self


def passing(verdicts: Sequence[Verdict]) -> Verdict | None:
    """Return the pass among one target's verdicts. A pass ends the search, so it is the last."""
    return verdicts[-1] if verdicts and verdicts[-1].passed else None
