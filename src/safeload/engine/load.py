"""A load, from start to end, of one target or of a set."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence

from ..base.causes import BreaksSet, LoadedCopyUnfit, SonameTaken, StepError, UndefinedSymbol
from ..base.record import Record
from ..base.results import Candidate
from ..base.shadows import StandardLibraryFirst
from ..parent import Cancelled
from ..system import native
from .children.mirror import Mirror
from .choice import reuse
from .choice.candidates import Candidates
from .commit import HostChanged, commit, in_rounds
from .host import Host
from .probe import Demands
from .request import Request
from .trial import outcomes
from .trial.exits import exit_normally
from .trial.opinions import Context
from .verdict import Verdict, passing

RuledOut = dict[str, Verdict]  # files that must not be used, by path, and why


class Choice(Record):
    """A request, and the verdict on each of its candidates in the order tried."""

    request: Request
    verdicts: tuple[Verdict, ...]  # only the last can be a pass

    @property
    def passed(self) -> bool:
        """Whether a candidate passed."""
        return passing(self.verdicts) is not None

    @property
    def chosen(self) -> Verdict:
        """The verdict on the candidate that passed, given that one did."""
        return self.verdicts[-1]

    def with_chosen(self, verdict: Verdict) -> Choice:
        """Return the same choice, with a later verdict on the candidate that passed."""
        return self._replace(verdicts=(*self.verdicts[:-1], verdict))


def load(requests: Sequence[Request], mirror: Mirror) -> tuple[list[Choice], Host]:
    """Load one library for each request, once all have passed together.

    Return the choices, and the host as it was before. If the last choice has failed, nothing was
    loaded, and the later requests have no choice.
    """
    ruled_out: RuledOut = {}

    def attempt(host: Host) -> tuple[list[Choice], Host]:
        # Steps 1 to 4 choose a file for each request, and load nothing.
        context = Context(host, mirror, requests[0].timeout, uses_cache=True)
        if len(requests) == 1:
            # A strict caller must know of a hazard before the host loads.
            demands = Demands(overlaps_exit=not requests[0].is_strict)
            choices = [choose(Candidates(requests[0], context, ruled_out, demands=demands))]
        else:
            choices = _SetChooser(requests, context).choose(ruled_out)
        if not choices[-1].passed:
            return choices, host

        # Step 5: commit. If the host and the files are still as they were, the host carries out
        # the plans that passed. If not, this raises HostChanged, and the load starts over.
        chosen = [choice.chosen for choice in choices]
        loaded = commit(chosen, context, lambda: open_all(choices, host))
        return list(map(Choice.with_chosen, choices, loaded)), host

    def open_all(choices: list[Choice], host: Host) -> None:
        if mirror.waiting.is_cancelled():
            raise Cancelled
        for choice in choices:
            _open(choice, host, ruled_out)

    names = ", ".join(request.target.name for request in requests)
    return in_rounds(attempt, mirror, names)


def choose(candidates: Candidates) -> Choice:
    """Choose the file for one request: reuse, search, plan, probe. `safeload.probe` is this."""
    # Step 1: reuse. Judge the copies that the host already has.
    verdicts = reuse.judge_loaded_copies(candidates)

    if not any(map(_ends_search, verdicts)):
        # Step 2: search. Candidates come best first, and are looked for only as they are needed.
        candidates.start_child()
        for candidate in candidates.search(already_judged=verdicts):
            # Step 3: plan. Read the files, and decide which to open so that the candidate gets
            # the right dependencies. The files alone may give a verdict: one may be damaged,
            # break a vendor's rule, or be a link to a library that is already loaded.
            planned = reuse.judge_if_loaded(candidates, candidate) or candidates.plan(candidate)
            # Step 4: probe. A child replays the host's libraries, carries out the plan, and runs
            # the checks. The child then exits normally, which shows the last of the hazards.
            verdicts.append(planned if isinstance(planned, Verdict) else candidates.probe(planned))
            if _ends_search(verdicts[-1]):
                break
        else:
            # Only now may a dependency come from an unrelated package.
            verdicts = candidates.retry_with_packages(verdicts)

    if not passing(verdicts):
        verdicts = _diagnose_all(verdicts, candidates)
    elif any(isinstance(verdict.cause, UndefinedSymbol) for verdict in verdicts):
        with StandardLibraryFirst():  # a healthy load does not need it
            from .diagnosis.remedies import with_installed_copies

        verdicts = [with_installed_copies(verdict, candidates.context.host) for verdict in verdicts]
    return Choice(candidates.request, tuple(verdicts))


def _ends_search(verdict: Verdict) -> bool:
    """Stop at a pass, and at a loaded copy that falls short: symbols would bind to both copies.

    A copy that a wheel renamed for its own use is the exception, and bars no other.
    """
    return verdict.passed or reuse.bars_other_copies(verdict)


def _diagnose_all(verdicts: Sequence[Verdict], candidates: Candidates) -> list[Verdict]:
    """Diagnose the failures of one request, within one more timeout for all."""
    with StandardLibraryFirst():  # a healthy load does not need it
        from .diagnosis.diagnose import diagnose, experiments

    context = candidates.context
    deadline, diagnosed = time.monotonic() + context.timeout, []
    for verdict in verdicts:
        plan = verdict.plan
        if isinstance(verdict.cause, SonameTaken | LoadedCopyUnfit):
            # A loaded copy is in the way. Find out what the request would get without that copy.
            with experiments(context._replace(host=Host.of()), deadline) as empty:
                alone = choose(
                    candidates._replace(context=empty, demands=Demands(checks_exit=False))
                )
                plan = alone.chosen.plan if alone.passed else None
        seconds = deadline - time.monotonic()
        if plan and seconds > 0:
            verdict = diagnose(verdict, plan, context._replace(timeout=seconds))
        diagnosed.append(verdict)
    return diagnosed


def _open(choice: Choice, host: Host, ruled_out: RuledOut) -> None:
    """Open a choice's files as the child did.

    The host's loader may refuse what the child's accepted, as when static TLS has run out. The
    candidate is then ruled out. What was opened stays loaded, since it may have started a thread.
    """
    verdict = choice.chosen
    if verdict.reused_copy:
        if not native.pin(verdict.reused_copy.loaded_as, choice.request.is_global):
            raise HostChanged  # another thread has just unloaded the library
    elif verdict.plan:
        for call in verdict.plan.opens:
            try:
                call.open_here()
            except native.LoaderError as error:
                refusal = StepError(str(error), error.code)
                failure = outcomes.for_failed_open(refusal, call.path, verdict.plan, host)
                ruled_out[verdict.candidate.path] = failure
                raise HostChanged(is_progress=True) from None


class _SetChooser(Record):
    """Chooses a file for each member in turn, and takes back a choice that breaks a later member.

    Each method returns a choice for every member, or else choices that end with a failed one.
    """

    requests: Sequence[Request]
    context: Context

    def choose(self, ruled_out: RuledOut) -> list[Choice]:
        """Choose the files, all for one CUDA major if that is possible."""
        choices = self._backtrack(dict(ruled_out), majors=())
        if not choices[-1].passed:
            return choices
        # If a later member had no copy for the first member's CUDA major, try that member's.
        for major in _majors_of(choices)[1:]:
            others = self._backtrack(dict(ruled_out), majors=[major])
            if others[-1].passed and len(_majors_of(others)) == 1:
                return others
        return choices

    def _backtrack(self, ruled_out: RuledOut, majors: Collection[int]) -> list[Choice]:
        first = choices = self._choose_and_exit(ruled_out, majors)
        while not choices[-1].passed:
            blamed = _file_to_take_back(choices, ruled_out)
            if blamed is None:
                return first  # whose failure names the culprit among the preferred files
            ruled_out[blamed.candidate.path] = blamed
            choices = self._choose_and_exit(ruled_out, majors)
        return choices

    def _choose_and_exit(self, ruled_out: RuledOut, majors: Collection[int]) -> list[Choice]:
        """Choose with one child for all members. Only if its exit fails does each get its own."""
        choices = self._choose_in_order(ruled_out, majors, checks_exit=False)
        if not choices[-1].passed or self.context.mirror.keeps_child:
            return choices
        if exit_normally(self.context._replace(timeout=self.requests[-1].timeout)):
            return self._choose_in_order(ruled_out, majors, checks_exit=True)
        return choices

    def _choose_in_order(
        self, ruled_out: RuledOut, majors: Collection[int], checks_exit: bool
    ) -> list[Choice]:
        choices, host = [], self.context.host
        for request in self.requests:
            context = self.context._replace(host=host, timeout=request.timeout)
            demands = Demands(checks_exit=checks_exit)
            choice = choose(Candidates(request, context, ruled_out, majors, demands))
            choices.append(choice)
            if not choice.passed:
                break
            if choice.chosen.plan:
                host = host.after(choice.chosen.plan._replace(checks=(), setups=()))
        return choices


def _majors_of(choices: Sequence[Choice]) -> list[int]:
    return list(
        dict.fromkeys(
            choice.chosen.selection.cuda for choice in choices if choice.chosen.selection.cuda
        )
    )


def _file_to_take_back(choices: Sequence[Choice], ruled_out: Collection[str]) -> Verdict | None:
    """Find an earlier member's file that is to blame for the last member's failure."""
    *earlier, failed = choices
    culprits = {verdict.culprit.path for verdict in failed.verdicts if verdict.culprit}
    for choice in earlier:
        candidate, plan = choice.chosen.candidate, choice.chosen.plan
        blamed = [file.path for file in plan.files if file.path in culprits] if plan else []
        if not blamed:
            continue
        # Do without the blamed dependency first, and only then without the member's own file.
        for path in (blamed[0], candidate.path, *blamed[1:]):
            if path not in ruled_out:
                cause = BreaksSet(failed.request.target.name)
                return Verdict(Candidate(path, candidate.found_via), cause)
    return None
