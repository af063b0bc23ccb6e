"""Runs probes in parallel, one for each core. A target with no verdict does not stop the rest."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

from ..advice.errors import not_found
from ..advice.messages import explain_cause
from ..advice.problems import problem_for
from ..advice.report import explain
from ..base.errors import ProbeUnavailableError
from ..base.problems import Problem
from ..engine.children.pool import Pool
from ..engine.request import Request
from ..engine.verdict import Verdict, passing
from ..parent import Waiting
from .load import dry_run, full_stacks, probe_result

Item = TypeVar("Item")
T = TypeVar("T")


@dataclass(frozen=True)
class ProbeReport:
    """The verdicts on one target's candidates, or the reason that there is no verdict."""

    request: Request
    verdicts: tuple[Verdict, ...] = ()
    error: str | None = None

    @property
    def chosen(self) -> Verdict | None:
        """The verdict on the candidate that passed."""
        return passing(self.verdicts)

    @property
    def status(self) -> str:
        """One word for a table: the status of the candidate that passed, or else of the best."""
        if self.verdicts:
            return explain(self.chosen or self.verdicts[0]).kind
        return "no-verdict" if self.error else "not-found"

    def problems(self) -> Iterator[Problem]:
        """Describe each candidate that has failed or that has a hazard, or why there is none."""
        name = self.request.target.name
        if self.error:
            headline, *facts = self.error.splitlines()  # the trail of an exception
            yield Problem("no-verdict", "error", (), f"{name}: {headline}", tuple(facts))
        elif not self.verdicts:
            yield not_found(self.request)
        for verdict in self.verdicts:
            if verdict.hazards and verdict.passed:
                yield problem_for(verdict, "hazard", "warning", f"{name} has a hazard")
            elif not verdict.passed:
                severity = "warning" if self.chosen else "error"
                fault = (
                    f"a copy of {name} was passed over" if self.chosen else f"{name} does not load"
                )
                yield problem_for(verdict, explain_cause(verdict).kind, severity, fault)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of a `ProbeResult`, and the error."""
        return probe_result(self.verdicts).to_dict() | {"error": self.error}


def probe_all(
    requests: Sequence[Request], show_progress: Callable[[str], None]
) -> list[ProbeReport]:
    """Probe each target in a child of its own."""
    return run_all(_try_probe, requests, show_progress, "probed {}")


def _try_probe(request: Request, is_cancelled: Callable[[], bool]) -> ProbeReport:
    try:
        return ProbeReport(request, dry_run(request, Pool(), Waiting(is_cancelled)))
    except ProbeUnavailableError as error:
        return ProbeReport(request, error=str(error))


def run_all(
    work: Callable[[Item, Callable[[], bool]], T],
    items: Sequence[Item],
    show_progress: Callable[[str], None],
    progress_format: str,
    max_threads: int | None = None,
) -> list[T]:
    """Call `work(item, is_cancelled)` for each item, on all cores.

    `progress_format` is filled with a count such as "3 of 8". Ctrl-C or an error cancels the rest.
    """
    cancelled = threading.Event()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    executor = futures.ThreadPoolExecutor(min(filter(None, [cores or 1, max_threads])))
    try:
        with full_stacks():  # musl gives a thread only 128 KB
            results = [executor.submit(work, item, cancelled.is_set) for item in items]
        waiting = set(results)
        while waiting:
            done, waiting = futures.wait(waiting, timeout=1, return_when=futures.FIRST_COMPLETED)
            for future in done:
                future.result()
            show_progress(progress_format.format(f"{len(items) - len(waiting)} of {len(items)}"))
        return [future.result() for future in results]
    finally:
        cancelled.set()
        executor.shutdown(cancel_futures=True)
