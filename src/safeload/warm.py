"""`Loader`: the loading calls, with a child that stays warm between them."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

from .base.errors import own_errors_as_unavailable
from .base.lazy import LazyModule
from .base.results import Library, ProbeResult
from .engine import calls, request
from .engine.mirror import Mirror
from .engine.request import Request
from .parent import never

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .base import hints as hints
else:
    hints = LazyModule("safeload.base.hints")


class Loader:
    """Pays for mirroring the host once for a run of loads. Threads may share a Loader.

    `search`, `cuda`, `timeout` and `strict` are defaults for its calls.
    A call's own `search` comes first.
    The child ends on `close`, after `idle` seconds without a call, and with this process.
    """

    def __init__(
        self,
        search: hints.Paths = (),
        cuda: int | None = None,
        timeout: float | None = None,
        idle: float = 60,
        *,
        strict: bool | None = None,
    ) -> None:
        self._defaults = {"cuda": cuda, "timeout": timeout, "strict": strict}
        self._search = request.parse(
            "any", search, cuda=cuda, timeout=timeout, strict=strict
        ).search
        self._keeper = _MirrorKeeper(request.parse_seconds(idle, "idle"))

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the child. The libraries stay loaded, and each later call starts its own child."""
        self._keeper.close()

    def load(self, target: hints.Path, **keywords: hints.Any) -> Library:
        """Do what `safeload.load` does, with the warm child."""
        wanted = self._parse(target, **keywords)
        library = calls.already_met(wanted)
        if library is None:
            with self._keeper.borrow() as mirror:
                (library,) = calls.load_all([wanted], mirror)
        return library

    async def aload(self, target: hints.Path, **keywords: hints.Any) -> Library:
        """Do what `safeload.aload` does, with the warm child."""
        with own_errors_as_unavailable():
            from .engine.background import load_in_thread
        wanted = self._parse(target, **keywords)
        return calls.already_met(wanted) or await load_in_thread(wanted, self._keeper.borrow())

    def probe(self, target: hints.Path, **keywords: hints.Any) -> ProbeResult:
        """Do what `safeload.probe` does. The child then holds more than the host, so it ends.

        That exit can show the hazard `fails-at-exit`, which `Loader.load` would not see.
        """
        wanted = self._parse(target, **keywords)
        with self._keeper.take() as mirror:
            mirror.is_warm = False
            return calls.probe_result(calls.dry_run(wanted, mirror))

    def load_all(
        self,
        targets: hints.Targets,
        *,
        search: hints.Paths = (),
        cuda: int | None = None,
        scope: hints.Scope = "local",
        timeout: float | None = None,
        strict: bool | None = None,
    ) -> dict[hints.Any, Library]:
        """Do what `safeload.load_all` does, with the warm child."""
        keywords = self._with_defaults(search=search, cuda=cuda, timeout=timeout, strict=strict)
        wanted = request.parse_many(targets, scope=scope, **keywords)
        with self._keeper.borrow() as mirror:
            libraries = calls.load_all(list(wanted.values()), mirror)
        return dict(zip(wanted, libraries, strict=True))

    def import_module(self, name: str, *, timeout: float | None = None) -> ModuleType:
        """Do what `safeload.import_module` does. The child keeps the imports for the next call."""
        with own_errors_as_unavailable():
            from .guarding.imports import guarded_import
        keywords = self._with_defaults(timeout=timeout)
        return guarded_import(name, self._keeper.borrow(), keywords["strict"], keywords["timeout"])

    def _parse(self, target: hints.Path, **keywords: hints.Any) -> Request:
        unknown = keywords.keys() - {*request.SHARED_KEYS, *request.MEMBER_KEYS}
        if unknown:
            raise TypeError(f"Loader got an unexpected keyword argument {min(unknown)!r}")
        return request.parse(target, **self._with_defaults(**keywords))

    def _with_defaults(self, **keywords: hints.Any) -> dict[str, hints.Any]:
        keywords["search"] = request.parse_search(keywords.get("search")) + self._search
        for name, default in self._defaults.items():
            if keywords.get(name) is None:
                keywords[name] = default
        return keywords


class _MirrorKeeper:
    """Owns a warm mirror between calls, and ends its child after `idle` seconds."""

    def __init__(self, idle: float) -> None:
        self._idle = min(idle, threading.TIMEOUT_MAX)
        self._is_closed = False
        # At most one entry, keyed by process id. Whoever pops the entry owns the mirror, so there
        # is no lock for a fork to leave held.
        self._kept: dict[int, tuple[Mirror, threading.Timer]] = {}

    def close(self) -> None:
        self._is_closed = True
        self._end_child()

    def take(self) -> Mirror:
        """Hand over the kept mirror, or a new one if there is none or another thread has it."""
        mirror, timer = self._kept.pop(os.getpid(), (Mirror(), None))
        if timer:
            timer.cancel()
            atexit.unregister(self._end_child)
        mirror.is_warm = not self._is_closed
        mirror.is_cancelled = never
        return mirror

    @contextmanager
    def borrow(self) -> Iterator[Mirror]:
        """Lend the mirror for one call. It is kept for the next, unless this call fails."""
        mirror = self.take()
        with ExitStack() as on_failure:
            yield on_failure.enter_context(mirror)
            on_failure.pop_all()
        self._keep(mirror)

    def _keep(self, mirror: Mirror) -> None:
        timer = threading.Timer(self._idle, self._end_child)
        timer.daemon = True
        kept, _ = self._kept.setdefault(os.getpid(), (mirror, timer))
        if kept is not mirror:  # another thread's mirror got there first
            mirror.end_child()
            return
        atexit.register(self._end_child)  # or the child would be killed, with no clean-up
        try:
            timer.start()
        except RuntimeError:  # out of threads, so nothing would end an idle child
            self._end_child()
        if self._is_closed:
            self._end_child()

    def _end_child(self) -> None:
        self.take().end_child()
