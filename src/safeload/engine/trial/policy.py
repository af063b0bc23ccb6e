"""Whose verdict counts, as one table. `opinions` establishes the facts, and carries a rule out.

A spawned child that mirrors the host always goes first. That child lacks what the host has called
since it loaded its libraries, what confinement has denied those, and any library that could not be
replayed. A fork of the host has all that, but lacks the host's threads, and only opens files.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum

from ...base.record import Record

# A sound library may wait for ever for a thread that a fork lacks. This limits the wait when the
# spawned child has given, or can give, a verdict that is probably right.
BRIEF_SECONDS = 3


class Seen(Enum):
    """What came of a plan in the spawned child."""

    PASSED = "the plan passed"
    REFUSED = "the loader refused a file, or an import raised an exception"
    CRASHED = "the child crashed or exited"
    HUNG = "the child ran out of time"
    CHECK_FAILED = "the files opened, but a check failed, crashed or hung"
    REACHED_OUTSIDE = "a constructor tried to reach outside, which stopped the child"
    CHECK_REACHED_OUTSIDE = "a check did"
    UNJUDGED = "the plan needs something that the child lacks"


class Fact(Enum):
    """What may make the child's finding untrue of the host."""

    USES_ALTERED_LIBRARY = "the plan may use a library that is in another state in the child"
    MAY_OPEN_LEFT_OUT_LIBRARY = "in a free child, that library's constructor would run again"
    NEEDS_HOST_LIBRARY = "which may lack its init call in the child, or open its log again"
    CRASHES_ON_HOST_THREAD = "the opens crash only beside the threads of the host's libraries"


class Counts(Enum):
    """Which results of a second opinion replace the child's."""

    NOTHING = "no second opinion is asked for"
    PASS = "only a pass"
    ANY = "a pass or a failure"


class Otherwise(Enum):
    """Who decides, if no second opinion counts."""

    CHILD = "the child's finding stands"
    FREE_CHILD = "a child in which the plan may reach outside"
    NOBODY = "there is no verdict"


class Rule(Record):
    """What to do after a finding, if all of some facts hold."""

    seen: Seen
    facts: tuple[Fact, ...]
    counts: Counts
    otherwise: Otherwise
    is_brief: bool = False  # the second opinion has only BRIEF_SECONDS


_ALTERED, _LEFT_OUT = Fact.USES_ALTERED_LIBRARY, Fact.MAY_OPEN_LEFT_OUT_LIBRARY
_NEEDS_HOST, _ON_THREAD = Fact.NEEDS_HOST_LIBRARY, Fact.CRASHES_ON_HOST_THREAD

# The first rule that fits applies. The fact that costs a child comes last in its rule.
RULES = (
    Rule(Seen.PASSED, (_ALTERED,), Counts.ANY, Otherwise.CHILD, is_brief=True),
    Rule(Seen.CRASHED, (_ON_THREAD,), Counts.NOTHING, Otherwise.CHILD),
    Rule(Seen.CRASHED, (), Counts.PASS, Otherwise.CHILD),
    Rule(Seen.HUNG, (_NEEDS_HOST,), Counts.PASS, Otherwise.CHILD, is_brief=True),
    Rule(Seen.CHECK_FAILED, (_ALTERED,), Counts.NOTHING, Otherwise.NOBODY),
    Rule(Seen.REACHED_OUTSIDE, (_LEFT_OUT, _ON_THREAD), Counts.NOTHING, Otherwise.NOBODY),
    Rule(Seen.REACHED_OUTSIDE, (_LEFT_OUT,), Counts.ANY, Otherwise.FREE_CHILD),
    Rule(Seen.REACHED_OUTSIDE, (_NEEDS_HOST, _ON_THREAD), Counts.NOTHING, Otherwise.FREE_CHILD),
    Rule(Seen.REACHED_OUTSIDE, (_NEEDS_HOST,), Counts.PASS, Otherwise.FREE_CHILD, is_brief=True),
    Rule(Seen.REACHED_OUTSIDE, (), Counts.NOTHING, Otherwise.FREE_CHILD),
    Rule(Seen.CHECK_REACHED_OUTSIDE, (), Counts.NOTHING, Otherwise.FREE_CHILD),
    Rule(Seen.UNJUDGED, (), Counts.ANY, Otherwise.NOBODY),
)


def rule_for(seen: Seen, holds: Callable[[Fact], bool]) -> Rule:
    """Return the rule for a finding. `holds` is asked only about the facts that matter."""
    for rule in RULES:
        if rule.seen is seen and all(map(holds, rule.facts)):
            return rule
    return Rule(seen, (), Counts.NOTHING, Otherwise.CHILD)
