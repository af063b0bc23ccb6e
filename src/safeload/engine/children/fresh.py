"""A fresh Python that carries out one plan after another. It mirrors nothing, and runs freely."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence

from ...base.causes import ChildDeath
from ...base.errors import ProbeUnavailableError
from ...parent import MAX_RESULT, Child, Outcome, State, Waiting, was_killed
from ...steps import Step
from ...steps.mirroring import Adopt
from ...system import machine
from .mirror import MAX_SIGKILL_ATTEMPTS, MIN_REPLAY_SECONDS, raise_if_out_of_memory
from .probe_child import raise_if_refused
from .spawning import without_guard


class FreshProcess:
    """Has this process's present variables and some more, and keeps what its steps change.

    `before_end` is given the id of each process before that process ends.
    """

    def __init__(
        self, variables: Mapping[str, str], waiting: Waiting, before_end: Callable[[int], None]
    ) -> None:
        self._variables = variables
        self._waiting = waiting
        self._before_end = before_end
        self._child: Child | None = None
        self._done: set[Step] = set()  # by the present child

    def run(self, earlier: Sequence[Step], steps: Sequence[Step], timeout: float) -> Outcome:
        """Run some steps. A process that has not run the `earlier` steps runs those first."""
        kills_before = None
        for attempt in range(MAX_SIGKILL_ATTEMPTS):
            if attempt:
                kills_before = machine.oom_kill_count()
            outcome = self._run_once(earlier, steps, timeout)
            if not isinstance(outcome.failure, ChildDeath):
                return outcome
            death = outcome.failure
            self.close()
            if not was_killed(death):
                break
        raise_if_out_of_memory(death, kills_before)
        if isinstance(outcome.failed_step, Adopt):
            raise ProbeUnavailableError(f"the child {death.ending} before it loaded anything")
        return outcome

    def _run_once(self, earlier: Sequence[Step], steps: Sequence[Step], timeout: float) -> Outcome:
        if self._child is None:
            variables = without_guard({**os.environ, **self._variables})
            self._child = Child.spawn(variables, runs_python=True, limit=MAX_RESULT)
            self._child.waiting, self._done = self._waiting, set()
        child = self._child
        if child.state is State.NEW:
            outcome = child.run([Adopt.from_host()], max(timeout, MIN_REPLAY_SECONDS))
            raise_if_refused(outcome.failure)
            if outcome.failure:
                return outcome
        if lacking := [step for step in earlier if step not in self._done]:
            outcome = child.run(lacking, timeout, is_per_step=True)
            if outcome.failure:
                self.close()
                return outcome
        outcome = child.run(steps, timeout)
        self._done.update(lacking, [step for step, _ in outcome.replies])
        return outcome

    def exit(self, timeout: float) -> ChildDeath | None:
        """Have the process exit normally. Return how that went wrong, if it did."""
        try:
            if self._child is None:
                return None
            self._before_end(self._child.pid)
            return self._child.exit(timeout)
        finally:
            self.close()

    def close(self) -> None:
        """Kill the process. The next `run` starts another."""
        child, self._child = self._child, None
        if child:
            try:
                self._before_end(child.pid)
            finally:
                child.close()
