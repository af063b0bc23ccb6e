"""Calls a function of a driver, in a child that has none of the host's own loads."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from ... import already_loaded
from ...base.errors import ProbeUnavailableError
from ...base.results import Candidate
from ...steps import Step
from ...steps.health import Health, Release, StartDriver
from ...steps.opening import Open
from ...system import FREE, headers
from ..children.mirror import Mirror
from ..host import Host
from ..planning.plan import Plan
from ..state import state
from ..trial.opinions import Context, try_plan
from ..verdict import Verdict

_VERSION_SECONDS = 5  # after which a load chooses as if the driver were unknown


def start(path: str, timeout: float) -> Verdict:
    """Open a driver, and start it. The `DriverStatus` reply has the result, and the GPUs."""
    return _open_and_run(path, StartDriver(os.fsencode(path)), timeout)


def _open_and_run(path: str, step: Step, timeout: float) -> Verdict:
    plan = Plan(Candidate(path, "path"), (Open.for_path(path),), (step,))
    # LD_PRELOAD's libraries stay, since those that share a GPU stand in front of the driver.
    host = Host.of([each for each in already_loaded.libraries() if each.preloaded])
    with Mirror(FREE) as mirror:  # the driver opens devices, and may run a setuid helper
        return try_plan(plan, Context(host, mirror, timeout))


def ask(
    path: str, version_call: tuple[str, str], is_worth_a_child: Callable[[], bool] = lambda: True
) -> str | None:
    """Return the version that a driver's function gives. A child is asked only once."""
    binary = headers.try_read(path)
    if binary is None:
        return None
    if (binary, version_call) not in state.driver_versions and is_worth_a_child():
        with suppress(ProbeUnavailableError):  # the load that asks will say so itself
            health = Health(os.fsencode(path), version_call)
            release = _open_and_run(path, health, _VERSION_SECONDS).reply(Release)
            state.driver_versions[binary, version_call] = release.version if release else None
    return state.driver_versions.get((binary, version_call))
