"""`Loader`: the loading calls, with a child that stays warm between them."""

from __future__ import annotations

import os
import threading

from . import request
from ._util.lazy import LazyModule
from .loading import session
from .loading.mirror import Mirror
from .request import Request
from .results import Library, ProbeResult

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import _hints as hints
else:
    hints = LazyModule(f"{__package__}._hints")


class Loader:
    """Pays for mirroring the host once for a run of loads. Threads may share it.

    `search`, `cuda` and `timeout` are defaults for its calls; a call's own `search` comes first.
    The child ends on `close`, after `idle` seconds without a call, and with this process.
    """

    def __init__(
        self,
        search: hints.Paths = (),
        cuda: int | None = None,
        timeout: float | None = None,
        idle: float = 60,
    ) -> None:
        self._search = request.parse("any", search, cuda=cuda, timeout=timeout).search
        self._cuda, self._timeout = cuda, timeout
        self._idle = request.parse_seconds(idle, "idle")
        self._is_closed = False
        # At most one entry, by process id. Whoever pops it owns it, so there is no lock for a
        # fork to leave held.
        self._parked: dict[int, tuple[Mirror, threading.Timer]] = {}

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the child. The libraries stay loaded, and later calls start a child each."""
        self._is_closed = True
        self._take().close()

    def load(self, target: hints.Path, **keywords: hints.Any) -> Library:
        """Takes the keywords of `safeload.load`, as do `aload` and `probe`."""
        wanted = self._parse(target, **keywords)
        return session.already_met(wanted) or self._load([wanted])[0]

    async def aload(self, target: hints.Path, **keywords: hints.Any) -> Library:
        from .loading.background import load_in_thread

        wanted = self._parse(target, **keywords)
        if library := session.already_met(wanted):
            return library
        mirror = self._take()
        library = await load_in_thread(wanted, mirror)
        self._park(mirror)
        return library

    def probe(self, target: hints.Path, **keywords: hints.Any) -> ProbeResult:
        """The child then holds more than the host, so it ends."""
        return session.probe(self._parse(target, **keywords), self._take())

    def load_all(
        self,
        targets: hints.Targets,
        *,
        search: hints.Paths = (),
        cuda: int | None = None,
        scope: hints.Scope = "local",
        timeout: float | None = None,
    ) -> dict[hints.Any, Library]:
        search, cuda, timeout = self._defaults(search, cuda, timeout)
        wanted = request.parse_many(targets, search, cuda, scope, timeout)
        return dict(zip(wanted, self._load(list(wanted.values())), strict=True))

    def _defaults(
        self, search: hints.Paths, cuda: int | None, timeout: float | None
    ) -> tuple[tuple[str, ...], int | None, float | None]:
        return (
            request.parse_search(search) + self._search,
            self._cuda if cuda is None else cuda,
            self._timeout if timeout is None else timeout,
        )

    def _parse(
        self,
        target: hints.Path,
        search: hints.Paths = (),
        cuda: int | None = None,
        timeout: float | None = None,
        **others: hints.Any,
    ) -> Request:
        search, cuda, timeout = self._defaults(search, cuda, timeout)
        return request.parse(target, search, cuda=cuda, timeout=timeout, **others)

    def _load(self, requests: list[Request]) -> list[Library]:
        mirror = self._take()
        libraries = session.load(requests, mirror)
        self._park(mirror)
        return libraries

    def _take(self) -> Mirror:
        """The warm mirror, or a new one if there is none or another thread has it."""
        mirror, timer = self._parked.pop(os.getpid(), (Mirror(), None))
        if timer:
            timer.cancel()
        mirror.is_warm, mirror.cancelled = not self._is_closed, lambda: False
        return mirror

    def _park(self, mirror: Mirror) -> None:
        timer = threading.Timer(
            min(self._idle, threading.TIMEOUT_MAX), lambda: self._take().close()
        )
        timer.daemon = True
        if self._parked.setdefault(os.getpid(), (mirror, timer))[0] is not mirror:
            mirror.close()
            return
        try:
            timer.start()
        except RuntimeError:  # no thread is to be had, so nothing would end an idle child
            self._take().close()
        if self._is_closed:
            self._take().close()
