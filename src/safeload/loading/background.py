"""Runs a load on a thread of its own, for asyncio. The loop's executor stays free for others."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import Future
from contextlib import AbstractContextManager

from ..errors import ProbeUnavailableError
from ..probing.mirror import Mirror
from ..request import Request
from ..results import Library
from . import calls


async def load_in_thread(request: Request, mirror: AbstractContextManager[Mirror]) -> Library:
    """Load without blocking the event loop.

    The thread enters `mirror`, and so ends the child even if this coroutine is never resumed.
    """
    is_cancelled = threading.Event()
    # An error travels as the result, because asyncio gives some kinds of error other meanings.
    done: Future[Library | BaseException] = Future()

    def work() -> None:
        try:
            with mirror as entered:
                entered.is_cancelled = is_cancelled.is_set
                (library,) = calls.load_all([request], entered)
        except BaseException as error:
            done.set_result(error)
        else:
            done.set_result(library)

    done.set_running_or_notify_cancel()
    try:
        threading.Thread(target=work, name="safeload", daemon=True).start()
    except RuntimeError as error:
        raise ProbeUnavailableError(f"no verdict: {error}") from error
    try:
        result = await asyncio.wrap_future(done)
    except asyncio.CancelledError:
        is_cancelled.set()
        await asyncio.wrap_future(done)  # this takes a moment, after which the child is gone
        raise
    if isinstance(result, BaseException):
        raise result
    return result
