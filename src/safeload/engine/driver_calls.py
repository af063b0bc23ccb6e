"""Calls a function of the driver, in a child that has none of the host's own loads."""

from __future__ import annotations

import os

from .. import already_loaded
from ..base.results import Candidate
from ..steps.protocol import FREE
from .host import HostSnapshot
from .job import Check
from .mirror import Mirror
from .plan import Open, Plan
from .probe import probe
from .request import parse_timeout
from .verdict import Verdict

_VERSION_SECONDS = 5  # after which a load chooses as if the driver were unknown


def ask_version(path: str) -> str | None:
    """Return the newest CUDA that a driver runs, such as "12.6". This opens no device."""
    return answer_of(_call(path, "thousands", "cuDriverGetVersion", _VERSION_SECONDS))


def start(path: str) -> Verdict:
    """Call cuInit, which makes no context. The answer is its result."""
    return _call(path, "status", "cuInit", parse_timeout(None))


def answer_of(verdict: Verdict) -> str | None:
    """Return a call's answer. None means that the function is absent, or gave 0 or no number."""
    match verdict.answers:
        case [[str(answer), _]]:
            return answer
    return None


def _call(path: str, style: str, function: str, timeout: float) -> Verdict:
    plan = Plan(Candidate(path, "path"), (Open(path),))
    call = Check(function, ("health", os.fsencode(path), (style, function), None, ()))
    # LD_PRELOAD's libraries stay, since those that share a GPU stand in front of the driver.
    preloaded = HostSnapshot(each for each in already_loaded.libraries() if each.preloaded)
    with Mirror(mode=FREE) as mirror:  # the driver opens devices, and may run a setuid helper
        return probe(mirror, preloaded, plan, [call], timeout)
