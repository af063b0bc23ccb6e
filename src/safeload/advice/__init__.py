"""Turns verdicts into words: a `Problem`, which has a headline, facts and fixes.

`report` is the entry point, and the only module here that a healthy load imports. `errors` builds
the exception of a failed load. `messages` words each cause, except for the two that need more: a
`missing` library, and undefined `symbols`. `packages` says which packages have a part in a failure.

A remedy that a child can try is offered only if `diagnose` has seen it work, and `remedies` words
those. Every installer's command comes from `catalog/installers.py`. `rendering` lays it all out.
"""

from __future__ import annotations

from ..base.problems import Fixes, Problem
from ..base.results import Status


def with_status(status: Status, headline: str, fixes: Fixes = (), *facts: str) -> Problem:
    """Make the problem of one candidate. Its kind is the candidate's status."""
    return Problem(status, "error", (), headline, facts, fixes)
