"""Whose verdict counts, for every finding and every combination of facts."""

import itertools

import pytest

from safeload.engine.trial.policy import RULES, Counts, Fact, Otherwise, Seen, rule_for

pytestmark = pytest.mark.portable

ALTERED, LEFT_OUT, NEEDS_HOST, ON_THREAD = Fact
SITUATIONS = [set(each) for size in range(5) for each in itertools.combinations(Fact, size)]
MATRIX = list(itertools.product(Seen, SITUATIONS))


def expected(seen, facts):
    """The policy once more, as the manual words it."""
    if seen is Seen.PASSED and ALTERED in facts:
        return Counts.ANY, Otherwise.CHILD
    if seen is Seen.CRASHED and ON_THREAD not in facts:
        return Counts.PASS, Otherwise.CHILD
    if seen is Seen.HUNG and NEEDS_HOST in facts:
        return Counts.PASS, Otherwise.CHILD
    if seen is Seen.CHECK_FAILED and ALTERED in facts:
        return Counts.NOTHING, Otherwise.NOBODY
    if seen is Seen.UNJUDGED:
        return Counts.ANY, Otherwise.NOBODY
    if seen is Seen.REACHED_OUTSIDE and LEFT_OUT in facts:
        if ON_THREAD in facts:
            return Counts.NOTHING, Otherwise.NOBODY
        return Counts.ANY, Otherwise.FREE_CHILD
    if seen is Seen.REACHED_OUTSIDE and NEEDS_HOST in facts and ON_THREAD not in facts:
        return Counts.PASS, Otherwise.FREE_CHILD
    if seen in (Seen.REACHED_OUTSIDE, Seen.CHECK_REACHED_OUTSIDE):
        return Counts.NOTHING, Otherwise.FREE_CHILD
    return Counts.NOTHING, Otherwise.CHILD


@pytest.mark.parametrize("seen", Seen, ids=lambda seen: seen.name)
def test_each_situation_has_the_rule_that_the_manual_gives(seen):
    for facts in SITUATIONS:
        rule = rule_for(seen, facts.__contains__)
        assert (rule.counts, rule.otherwise) == expected(seen, facts), facts


def test_every_rule_is_reached():
    assert {rule_for(seen, facts.__contains__) for seen, facts in MATRIX} >= set(RULES)


def test_no_fork_overrules_a_crash_on_a_thread_that_it_lacks():
    for facts in SITUATIONS:
        for seen in (Seen.CRASHED, Seen.REACHED_OUTSIDE):
            assert rule_for(seen, {*facts, ON_THREAD}.__contains__).counts is Counts.NOTHING


def test_a_stopped_child_never_has_the_last_word():
    for facts in SITUATIONS:
        for seen in (Seen.REACHED_OUTSIDE, Seen.CHECK_REACHED_OUTSIDE):
            assert rule_for(seen, facts.__contains__).otherwise is not Otherwise.CHILD


def test_a_healthy_load_costs_no_second_child():
    asked = []
    assert rule_for(Seen.PASSED, asked.append).counts is Counts.NOTHING
    assert asked == [ALTERED]
