"""Calling functions in a fresh process, which knows nothing of the host's libraries."""

from __future__ import annotations

import codecs
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from .. import sending
from .._util.text import printable
from ..errors import ChildDiedError, SafeloadError
from ..loading import session
from ..loading.mirror import Mirror
from ..parent import Child, Failure
from ..request import Request

MAX_RESULT = 1 << 30
_STARTUP_SECONDS = 30
_OUTPUT_LINES = 12


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in a child; its text is the traceback there."""


class FreshProcess:
    """`echo` is given the bytes that arrive on the child's stdout and stderr."""

    def __init__(self, echo: Callable[[bytes, bytes], None] | None = None) -> None:
        self._child = Child(dict(os.environ), runs_python=True, limit=MAX_RESULT, echo=echo)
        self._is_new = True
        self.failure: Failure | None = None  # of the last call

    def __enter__(self) -> FreshProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.close()

    def load(self, requests: Iterable[Request]) -> None:
        """Load libraries there, before it has imported anything of the user's."""
        wanted = [r._replace(check=r.check and sending.sealed(r.check)) for r in requests]
        if wanted:
            self.call(sending.pickled(partial(_load, wanted), "the targets"), "loading the targets")

    def call(self, pickled: bytes, what: str, timeout: float | None = None) -> Any:
        """Call a function from `sending.pickled`, and return or raise what it does."""
        failure = None
        if self._is_new:
            self._is_new = False
            _, failure = self._child.run([sending.adoption()], _STARTUP_SECONDS)
        if not failure:
            self._child.take_output()  # which was an earlier call's
            values, failure = self._child.run([("call", pickled)], timeout or float("inf"))
        self.failure = failure
        if failure:
            raise self._error(failure, what)
        returned, packed, trace = pickle.loads(values[0])
        try:
            value = pickle.loads(packed)
        except Exception as error:
            if returned:
                raise TypeError(f"cannot receive the result of {what}: {error!r}") from error
            value = SafeloadError(
                f"{what} raised an exception that cannot be sent back: {trace.splitlines()[-1]}"
            )
        if returned:
            return value
        raise value from RemoteTraceback(f"in the child process\n{trace.rstrip()}")

    def _error(self, failure: Failure, what: str) -> Exception:
        if failure.status is None:
            return TypeError(failure.text)
        output = self._child.take_output()
        stack = output.rpartition("Fatal Python error")[2].partition("Extension modules")[0]
        lines = stack.splitlines()[1:][:_OUTPUT_LINES] if stack != output else []
        lines = lines or output.splitlines()[-_OUTPUT_LINES:]
        text = "".join(f"\n  | {printable(line)}" for line in lines if line.strip())
        message = f"the process for {what} {failure.text}{text}"
        return ChildDiedError(message, failure.signal, failure.exit_code, output)


def _load(requests: list[Request]) -> None:
    session.load(requests, Mirror())


def echo_to_our_streams() -> Callable[[bytes, bytes], None]:
    decoders = [codecs.getincrementaldecoder("utf-8")("backslashreplace") for _ in range(2)]

    def echo(*chunks: bytes) -> None:
        for stream, decoder, chunk in zip((sys.stdout, sys.stderr), decoders, chunks, strict=True):
            if stream and chunk:
                try:
                    stream.write(decoder.decode(chunk).replace(os.linesep, "\n"))
                    stream.flush()
                except (OSError, ValueError):
                    pass  # a closed stream of ours is no fault of the function's

    return echo
