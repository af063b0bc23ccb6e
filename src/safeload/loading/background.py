"""A load on a thread of its own, for asyncio. The loop's executor is left free for others."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import Future

from ..errors import ProbeUnavailableError
from ..request import Request
from ..results import Library
from . import session
from .mirror import Mirror


async def load_in_thread(request: Request, mirror: Mirror) -> Library:
    cancelled = threading.Event()
    mirror.cancelled = cancelled.is_set
    done: Future[Library | BaseException] = Future()

    def work() -> None:
        try:
            done.set_result(session.load([request], mirror)[0])
        except BaseException as error:
            done.set_result(error)

    done.set_running_or_notify_cancel()
    try:
        threading.Thread(target=work, name="safeload", daemon=True).start()
    except RuntimeError as error:
        raise ProbeUnavailableError(f"no verdict could be had: {error}") from error
    try:
        outcome = await asyncio.wrap_future(done)
    except asyncio.CancelledError:
        cancelled.set()
        done.add_done_callback(lambda _: mirror.close())  # even if it had just succeeded
        await asyncio.wrap_future(done)  # a moment, after which the child is gone
        raise
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
