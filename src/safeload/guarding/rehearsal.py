"""The loads that an import has just made in a child, which the host is about to repeat."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence

from ..base.results import Candidate
from ..engine import native_calls
from ..engine.state import state
from ..engine.verdict import Verdict
from ..steps.hooks import Call


class Rehearsal:
    """Vouches for those loads, for as long as the host makes no others.

    `loads` has the files that each call added, by the call's arguments.
    """

    def __init__(self, loads: Mapping[tuple[bytes, int], Sequence[str]], commit_count: int) -> None:
        self.commit_count = commit_count  # what the host's count is, if it has only repeated loads
        self._loads = loads

    def verdict_on(self, call: Call) -> Verdict | None:
        """Return a pass for a call that the child has survived, or None if it needs a probe."""
        if state.commit_count != self.commit_count:
            return None
        added = self._loads.get(call.arguments)
        if added is None and _is_standard_module(call):
            added = [call.name]  # the child had this module before the import began
        if added is None or native_calls.damage_among(added):
            return None
        return Verdict(Candidate(call.name, "path"), added=tuple(added))


def _is_standard_module(call: Call) -> bool:
    prefix = os.path.join(sys.base_exec_prefix, "")
    return call.module in sys.stdlib_module_names and call.name.startswith(prefix)
