"""Runs a load on a thread of its own, for asyncio. The loop's executor stays free for others."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import Future

from ..base.errors import ProbeUnavailableError, SafeloadError
from ..base.results import Library
from ..engine.pool import Pool
from ..engine.request import Request
from ..engine.state import state
from ..system import native
from .load import load_all


class _NotInAsyncioError(SafeloadError, RuntimeError):
    """`aload` is being run by another event loop, or by none."""


async def load_in_thread(request: Request, pool: Pool) -> Library:
    """Load without blocking the event loop.

    The thread borrows the mirror, and so ends the child even if this coroutine is never resumed.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise _NotInAsyncioError(
            "aload needs a running asyncio loop. Elsewhere, call safeload.load on a worker thread."
        ) from None
    is_cancelled = threading.Event()
    # An error travels as the result, because asyncio gives some kinds of error other meanings.
    done: Future[Library | BaseException] = Future()

    def work() -> None:
        try:
            (library,) = load_all([request], pool, is_cancelled.is_set)
        except BaseException as error:
            done.set_result(error)
        else:
            done.set_result(library)

    done.set_running_or_notify_cancel()
    try:
        _start_with_full_stack(threading.Thread(target=work, name="safeload", daemon=True))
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


def _start_with_full_stack(thread: threading.Thread) -> None:
    """Start a thread with as much stack as the main thread has, since constructors run on it."""
    with state.lock:  # the size is one setting for the whole process
        usual_size = threading.stack_size(native.main_stack_size())
        try:
            thread.start()
        finally:
            threading.stack_size(usual_size)
