"""A load, from start to end."""

from __future__ import annotations

from . import reuse
from .choice import Choice
from .commit import commit
from .trial import Trial
from .verdict import Verdict


def load(trial: Trial, *, dry_run: bool = False) -> Choice:
    """Load one target: reuse, search, plan, probe, commit.

    `trial` holds the request, a snapshot of the host, and the mirror that runs the child.
    A dry run stops before the commit. `safeload.probe` is a dry run. `safeload.load_all` is a
    dry run for each member, and then one commit.
    """
    # Step 1: reuse. Judge the copies that the host already has.
    verdicts = reuse.judge_loaded_copies(trial)

    if not any(map(_ends_search, verdicts)):
        # Step 2: search. Candidates come best first, and are looked for only as they are needed.
        trial.start_child()
        for candidate in trial.search(already_judged=verdicts):
            # Step 3: plan. Read the files, and decide which to open so that the candidate gets
            # the right dependencies. The files alone may give a verdict: one may be damaged,
            # break a vendor's rule, or be a link to a library that is already loaded.
            plan_or_verdict = reuse.judge_if_loaded(trial, candidate) or trial.plan(candidate)
            if isinstance(plan_or_verdict, Verdict):
                verdicts.append(plan_or_verdict)
            else:
                # Step 4: probe. A child replays the host's libraries, carries out the plan, and
                # runs the checks. It then exits normally, which shows the last of the hazards.
                verdicts.append(trial.probe(plan_or_verdict))
            if _ends_search(verdicts[-1]):
                break
        else:
            # Only now may a dependency come from an unrelated package.
            verdicts = trial.retry_with_packages(verdicts)

    choice = Choice(trial.request, tuple(verdicts))
    if not choice.passed:
        from .diagnosing import find_culprits

        # Replay fewer of the host's libraries, to learn whether one of them is to blame.
        return find_culprits(trial, choice)
    if dry_run:
        return choice

    # Step 5: commit. If the host and the files are still as they were, the host carries out the
    # plan that passed. If not, this raises HostChanged, and the caller starts over.
    (committed,) = commit([choice], trial.snapshot, trial.mirror)
    return committed


def _ends_search(verdict: Verdict) -> bool:
    """Stop at a pass, and at a loaded copy that falls short: symbols would bind to both copies.

    A copy that a wheel renamed for its own use is the exception, and bars no other.
    """
    return verdict.passed or reuse.bars_other_copies(verdict)
