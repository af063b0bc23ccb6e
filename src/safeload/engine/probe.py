"""`probe`: the one way from a plan to a verdict that `commit` can act on."""

from __future__ import annotations

from collections.abc import Callable

from ..base.record import Record
from .cache import passes as cache
from .planning import planner
from .planning.plan import Plan
from .trial.exits import exit_and_check
from .trial.opinions import Context, try_plan
from .verdict import Verdict


class Demands(Record):
    """What a caller wants beyond a load that passes."""

    is_strict: bool = False  # a hazard is a failure
    checks_exit: bool = True  # have the child exit after a pass, unless the mirror keeps it
    overlaps_exit: bool = False  # the host may load during that exit; see `exits.finish_exit`


def probe(
    plan: Plan,
    context: Context,
    demands: Demands,
    examine: Callable[[Verdict], Verdict] = lambda verdict: verdict,
) -> Verdict:
    """Judge a plan: recall its pass or try it, `examine` the pass, and check the child's exit."""
    verdict = cache.recall_or_try(plan, context, _try_unless_damaged)
    if verdict.passed and plan.is_foreign:
        ambiguity = planner.ambiguity_of(plan, verdict.trial.added, context.host)
        verdict = Verdict(plan.candidate, ambiguity) if ambiguity else verdict
    if verdict.passed:
        verdict = examine(verdict)
    if verdict.passed and demands.checks_exit and not context.mirror.keeps_child:
        verdict = exit_and_check(verdict, context, demands.overlaps_exit)
    return verdict.under_strict() if demands.is_strict else verdict


def _try_unless_damaged(plan: Plan, context: Context) -> Verdict:
    candidate = plan.candidate
    # Where a bare name leads is only a guess, until a child has opened it.
    if candidate.found_via == "path" and (damage := planner.damage_among([candidate.path])):
        return Verdict(candidate, damage)
    return unless_damaged(try_plan(plan, context))


def unless_damaged(verdict: Verdict) -> Verdict:
    """Fail a pass that has opened a damaged file, which may crash at a later call."""
    damage = planner.damage_among(verdict.trial.added) if verdict.passed else None
    return Verdict(verdict.candidate, damage) if damage else verdict
