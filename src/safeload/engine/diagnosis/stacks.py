"""Gets the stack of a probe that crashes or hangs."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress

from ...base.modules import folder_above
from ...parent import MAX_RESULT, MIN_START_SECONDS, Cancelled, Child, Waiting
from ...steps import Reply, Step
from ...steps.tracing import AllowTracing, Stacks, TraceProbe
from ...system import CONFINED
from ...tracing.stacks import Stack
from ..children.mirror import Mirror
from ..host import Host

_NO_LIMIT = 1e9  # the diagnosis has a deadline of its own
_SECONDS_TO_ANSWER = 0.5  # for a tracer whose process has gone on


def of_probe(steps: Sequence[Step], host: Host, mirror: Mirror, seconds: float) -> list[Stack]:
    """Run steps in a confined child that a second child traces, for at most some `seconds`.

    Return the stack of the thread that crashes, or else of every thread. The list is empty where
    stacks cannot be read. The mirror's child is left to be ended.
    """
    pystack = folder_above("pystack")
    if sys.platform == "win32" or pystack is None:
        return []
    mirror.start(host, runs_python=bool(host.imports) or any(step.runs_python for step in steps))
    mirror.run(host, [AllowTracing()], _NO_LIMIT, CONFINED)
    if mirror.child_pid is None:
        return []
    tracer, waiting = Child.spawn({}, limit=MAX_RESULT), mirror.waiting
    found: list[Stacks] = []

    def has_found(seconds_to_wait: float = 0) -> bool:
        answer = None if found else tracer.receive(Stacks, tracer.deadline(seconds_to_wait))
        if isinstance(answer, Stacks):
            found.append(answer)
        return bool(found)

    try:
        tracer.waiting = waiting
        tracer.send([TraceProbe(mirror.child_pid, seconds, pystack)], MIN_START_SECONDS)
        if isinstance(tracer.receive(Reply, tracer.deadline(MIN_START_SECONDS)), Reply):
            mirror.waiting = Waiting(lambda: waiting.is_cancelled() or has_found())
            with suppress(Cancelled):
                mirror.run(host, steps, _NO_LIMIT, CONFINED)
            has_found(_SECONDS_TO_ANSWER)
    finally:
        mirror.waiting = waiting
        tracer.close()
    return [thread for each in found for thread in each.threads]
