"""The active guards. The newest one that applies to a thread decides how its loads are screened."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from ..base import forks
from ..engine import request
from ..steps import hooks
from . import Guard
from .rehearsal import Rehearsal
from .screening import Policy, screen
from .shared_mirror import shared


class _Guards:
    def __init__(self) -> None:
        self.policies: list[Policy] = []  # replaced and never changed, so readers need no lock
        self._uninstall: Callable[[], None] | None = None
        self.forget_threads()

    def forget_threads(self) -> None:
        self._lock = _thread.RLock()

    def add(self, policy: Policy) -> None:
        with self._lock:
            self.policies = [*self.policies, policy]
            self._uninstall = self._uninstall or hooks.install(_intercept)

    def remove(self, policy: Policy) -> None:
        with self._lock:
            self.policies = [each for each in self.policies if each is not policy]
            if self.policies or self._uninstall is None:
                return
            self._uninstall()
            self._uninstall = None
        shared.end_child()


_guards = _Guards()
forks.on_fork(_guards.forget_threads)


def resolve(strict: bool | None, timeout: float | None) -> Policy:
    """Check a guard's arguments. None takes the value of the guard in force, or the default."""
    outer = _policy_here()
    if outer and strict is None:
        strict = outer.is_strict
    if outer and timeout is None:
        timeout = outer.timeout
    return Policy(request.parse_strict(strict), request.parse_timeout(timeout))


def guard_process(policy: Policy) -> Guard:
    """Guard the loads of every thread."""
    _guards.add(policy)
    return Guard(partial(_guards.remove, policy))


def guard_thread(policy: Policy, rehearsal: Rehearsal | None) -> Guard:
    """Guard the loads of this thread. The loads of `rehearsal` need no second probe."""
    return guard_process(policy._replace(thread=threading.get_ident(), rehearsal=rehearsal))


def _policy_here() -> Policy | None:
    for policy in reversed(_guards.policies):
        if policy.thread in (None, threading.get_ident()):
            return policy
    return None


def _intercept(call: hooks.Call) -> AbstractContextManager[None]:
    policy = _policy_here()
    return screen(call, policy) if policy else nullcontext()
