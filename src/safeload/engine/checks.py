"""The steps that a child runs on a candidate, once the candidate is open."""

from __future__ import annotations

import os

from .. import catalog
from ..base.causes import CALLERS_CHECK
from ..catalog.search import Target
from ..steps import sending
from ..system.binary import Binary
from .job import Check
from .plan import Plan
from .request import Request


def callers_checks(request: Request, binary: Binary) -> list[Check]:
    """Return the request's own check, if it has one."""
    if request.check is None:
        return []
    # Unpickling may import modules. The host imported those before this load, so it goes first.
    setup = "unpickle", sending.pickled(request.check, "check")
    return [Check(CALLERS_CHECK, ("check", os.fsencode(binary.path)), setup)]


def health_checks(binary: Binary, entry: catalog.Entry | None, plan: Plan) -> list[Check]:
    """Return the vendor's check for a library, whose answer is a version and a CUDA major."""
    if entry is None or not (entry.version_call or entry.cuda_call):
        return []
    stamps = [(part, _bound_file(part, plan), symbol) for part, symbol in entry.stamped_parts]
    step = "health", os.fsencode(binary.path), entry.version_call, entry.cuda_call, stamps
    return [Check("health check", step)]


def _bound_file(short_name: str, plan: Plan) -> bytes | None:
    target = Target.for_stem(short_name)
    for _, provider in plan.bindings:
        if target.matches(provider.soname or ""):
            return os.fsencode(provider.path)
    return None
