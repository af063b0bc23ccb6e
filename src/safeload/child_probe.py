"""The child: it does what the host asks, one step at a time, and may die of it.

The host sends a list of steps, each `[verb, *arguments]`. The child answers every step with
`[error, value]` before it starts the next, so the first step with no answer is the one that
killed it. An error ends the list, except in a replay. Text and paths travel as bytes.

`parent.py` imports this package under another name, so that its `__init__` does not run here.
"""

from __future__ import annotations

import ctypes
import os
import sys

import msgpack

from .system import native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PROTOCOL = 1
DEPTH_VARIABLE = "_SAFELOAD_DEPTH"
MAX_ERROR = 8192


def greeting() -> bytes:
    """The child's first words. The host expects exactly what it would say itself."""
    version = ".".join(map(str, sys.version_info[:2]))
    return f"{sys.maxsize.bit_length() + 1}-bit Python {version}, protocol {PROTOCOL}".encode()


def perform(handles: dict[bytes, int], verb: str, *arguments: Any) -> object:
    def opened(path: bytes) -> ctypes.CDLL:
        return ctypes.CDLL(os.fsdecode(path), handle=handles[path])

    if verb == "replay":  # lazily, as the host may have
        path, is_global = arguments
        native.open_library(path, is_global, lazy=True)
    elif verb == "open":
        handles[arguments[0]] = native.open_library(*arguments)
    elif verb == "footprint":
        return native.footprint()
    elif verb == "health":
        from .child import health

        return health.examine(opened(arguments[0]), *arguments[1:])
    else:
        from . import child_python

        given = [opened(arguments[0])] if verb == "check" else arguments
        return child_python.VERBS[verb](*given)
    return None


def main() -> None:
    os.environ[DEPTH_VARIABLE] = sys.argv[3]
    requests, replies = native.become_child(sys.argv[4:])
    pid = os.getpid()

    def reply(error: bytes | None, value: object) -> None:
        if os.getpid() != pid:  # a library forked, and its copy of us came back here
            native.leave()
        unsent = memoryview(msgpack.packb([error, value]))
        while unsent:
            unsent = unsent[os.write(replies, unsent) :]

    reply(None, greeting())
    handles: dict[bytes, int] = {}
    messages = msgpack.Unpacker(max_buffer_size=0)
    while data := os.read(requests, 1 << 16):
        messages.feed(data)
        for steps in messages:
            for verb, *arguments in steps:
                try:
                    value = perform(handles, verb, *arguments)
                except Exception as error:
                    text = str(error) if type(error) is OSError else repr(error)
                    reply(text[:MAX_ERROR].encode("utf-8", "surrogatepass"), None)
                    if verb != "replay":
                        break
                else:
                    reply(None, value)
    native.leave()
