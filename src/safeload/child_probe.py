"""The child. It carries out the host's steps one at a time, and may die of any of them.

`steps` describes the protocol.
The child imports this package under another name, so that the package's `__init__` does not run.
"""

from __future__ import annotations

import gc
import marshal
import os
import sys

from .base import c_calls, shadows
from .steps import (
    DEPTH_VARIABLE,
    MAX_TEXT,
    WITHHELD_PREFIX,
    Bulky,
    Failed,
    Reply,
    Step,
    greeting,
    pack,
)
from .steps.session import Session
from .system import EXPLAIN_VARIABLE, FREE, child, native

_LARGE = 1 << 16


def main() -> None:
    """Serve the host until the host closes the channel, or leaves it idle."""
    _, _, depth, *arguments = sys.argv
    os.environ[DEPTH_VARIABLE] = depth
    # Only a probe has this variable withheld. The crash of any other child is the program's.
    if sys.platform != "win32" and (address := os.environ.get(WITHHELD_PREFIX + EXPLAIN_VARIABLE)):
        c_calls.run(child.excusing_calls(address))
    for name in [name for name in os.environ if name.startswith(WITHHELD_PREFIX)]:
        os.environ[name.removeprefix(WITHHELD_PREFIX)] = os.environ.pop(name)
    server = Server(*child.become_child(arguments))
    gc.enable()  # the command line turned it off, to start sooner
    server.send(greeting())
    for module in ("mirroring", "opening", "health"):  # now, while the host is still planning
        _import_steps(module)
    server.serve()


def _import_steps(module: str) -> object:
    return shadows.import_module(f"{__package__}.steps.{module}")


class Server:
    """Reads steps from one descriptor, and writes their replies to another."""

    def __init__(self, requests: int, replies: int) -> None:
        self._requests = open(requests, "rb", closefd=False)  # noqa: SIM115  # for the child's life
        self._session = Session(replies, self.send, self._receive)

    def serve(self) -> None:
        """Run steps until the child ends."""
        while self._has_request_in_time():
            for step in self._receive():
                reply = self._perform(step)
                self.send(reply)
                if isinstance(reply, Failed):
                    break
        # An idle child has only the host's libraries, whose destructors must never run.
        child.exit_immediately()

    def _has_request_in_time(self) -> bool:
        seconds = self._session.idle_seconds
        return seconds is None or child.await_request(self._requests.fileno(), seconds)

    def _receive(self) -> list[Step]:
        """Wait for the host's next steps. Leave if the host is gone, or in a forked process."""
        if os.getpid() != self._session.pid or not self._requests.peek(1):
            child.exit_immediately()
        steps = []
        for module, name, fields in marshal.load(self._requests):
            steps.append(getattr(_import_steps(module), name)(**fields))
        return steps

    def _perform(self, step: Step) -> Reply:
        session = self._session
        try:
            if step.runs_python:  # which needs to write files, if only its bytecode
                reply = session.call(lambda: step.perform(session), FREE)
            else:
                reply = step.perform(session)
        except native.LoaderError as error:
            return Failed(text=str(error)[:MAX_TEXT], code=error.code)
        except Exception as error:
            is_expected = step.may_fail and isinstance(error, OSError)
            text = str(error) if type(error) is OSError else repr(error)
            return Failed(text=text[:MAX_TEXT], is_own_error=not is_expected)
        return _with_state(reply, session) if session.is_mirror and step.reports_state else reply

    def send(self, reply: Reply) -> None:
        """Write a reply or an event."""
        if os.getpid() != self._session.pid:  # a constructor forked, and the fork returned here
            child.exit_immediately()
        packed = pack(reply)
        data = reply.data if isinstance(reply, Bulky) else b""
        # One write for a small reply, so that the host wakes only once.
        for piece in (packed + data,) if len(data) < _LARGE else (packed, data):
            unsent = memoryview(piece)
            while unsent:
                unsent = unsent[os.write(self._session.replies, unsent) :]


def _with_state(reply: Reply, session: Session) -> Reply:
    try:
        return reply._replace(
            descriptor_count=child.descriptor_count(),
            thread_count=session.library_thread_count(),
            change_counts=tuple(native.change_counts()),
        )
    except OSError:  # a library may have used up the descriptors, or changed the user
        return reply
