"""Whose verdict counts, for every finding and every combination of facts."""

import itertools

import pytest

from safeload.engine.trial.policy import RULES, Counts, Fact, Finding, Otherwise, rule_for

pytestmark = pytest.mark.portable

ALTERED, LEFT_OUT, NEEDS_HOST, ON_THREAD = Fact
SITUATIONS = [set(each) for size in range(5) for each in itertools.combinations(Fact, size)]
MATRIX = list(itertools.product(Finding, SITUATIONS))


def expected(finding, facts):
    """The policy once more, as the manual words it."""
    if finding is Finding.PASSED and ALTERED in facts:
        return Counts.ANY, Otherwise.CHILD
    if finding is Finding.CRASHED and ON_THREAD not in facts:
        return Counts.PASS, Otherwise.CHILD
    if finding is Finding.HUNG and NEEDS_HOST in facts:
        return Counts.PASS, Otherwise.CHILD
    if finding is Finding.CHECK_FAILED and ALTERED in facts:
        return Counts.NOTHING, Otherwise.NOBODY
    if finding is Finding.UNJUDGED:
        return Counts.ANY, Otherwise.NOBODY
    if finding is Finding.REACHED_OUTSIDE and LEFT_OUT in facts:
        if ON_THREAD in facts:
            return Counts.NOTHING, Otherwise.NOBODY
        return Counts.ANY, Otherwise.FREE_CHILD
    if finding is Finding.REACHED_OUTSIDE and NEEDS_HOST in facts and ON_THREAD not in facts:
        return Counts.PASS, Otherwise.FREE_CHILD
    if finding in (Finding.REACHED_OUTSIDE, Finding.CHECK_REACHED_OUTSIDE):
        return Counts.NOTHING, Otherwise.FREE_CHILD
    return Counts.NOTHING, Otherwise.CHILD


@pytest.mark.parametrize("finding", Finding, ids=lambda finding: finding.name)
def test_each_situation_has_the_rule_that_the_manual_gives(finding):
    for facts in SITUATIONS:
        rule = rule_for(finding, facts.__contains__)
        assert (rule.counts, rule.otherwise) == expected(finding, facts), facts


def test_every_rule_is_reached():
    assert {rule_for(finding, facts.__contains__) for finding, facts in MATRIX} >= set(RULES)


def test_no_fork_overrules_a_crash_on_a_thread_that_it_lacks():
    for facts in SITUATIONS:
        for finding in (Finding.CRASHED, Finding.REACHED_OUTSIDE):
            assert rule_for(finding, {*facts, ON_THREAD}.__contains__).counts is Counts.NOTHING


def test_a_stopped_child_never_has_the_last_word():
    for facts in SITUATIONS:
        for finding in (Finding.REACHED_OUTSIDE, Finding.CHECK_REACHED_OUTSIDE):
            assert rule_for(finding, facts.__contains__).otherwise is not Otherwise.CHILD


def test_a_healthy_load_costs_no_second_child():
    asked = []
    assert rule_for(Finding.PASSED, asked.append).counts is Counts.NOTHING
    assert asked == [ALTERED]
