"""Lists of calls that run with no bytecode between them.

A fork of a process that has other threads cannot run bytecode. Those threads may have asked for the
GIL, and the interpreter would wait for ever to hand it over. `map`, `filter` and `itertools` are
written in C, as is a call through `ctypes.PyDLL`. A chain of those never looks at that request.

Each call is a lazy iterator. It makes the call, and yields the result, when it is consumed.
"""

from __future__ import annotations

import os
from _collections_abc import Iterator
from io import FileIO
from itertools import chain, starmap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

Call = Iterator["Any"]


def call(function: Callable[..., Any], *arguments: object) -> Call:
    """Return a call that has not been made yet."""
    return starmap(function, [arguments])


def store(owner: object, field: str, values: Iterable[object]) -> Call:
    """Return a call that sets an attribute to the first of some values, if there is one."""
    return map(setattr, [owner], [field], values)


def run(calls: Iterable[Call]) -> None:
    """Make some calls, in order."""
    list(chain.from_iterable(calls))


# Opens descriptors so that Ctrl-C cannot leak them.
#
# Python runs a signal handler between bytecodes. In `fd = os.open(...)` that can be after the call
# and before the store, and then nothing knows of the descriptor. Here `map` passes each descriptor
# to its FileIO within one bytecode. A FileIO closes its descriptor, at the latest when it is freed.


def open_file(opener: Callable[[], int], mode: str) -> FileIO:
    """Return the descriptor that `opener` makes, as a file."""
    return next(map(FileIO, call(opener), [mode]))


def pipe() -> list[FileIO]:
    """Return the reading end and the writing end of a new pipe."""
    return list(map(FileIO, chain.from_iterable(call(os.pipe)), ["r", "w"]))
