"""Calls that run with no bytecode between them.

Each call is a lazy iterator. It makes the call, and yields the result, when it is consumed. `map`,
`filter` and `itertools` are written in C, as is a call through `ctypes.PyDLL`, so a whole chain of
them runs within one bytecode. That solves two problems.

A raw fork of a process with other threads cannot safely run bytecode. One of those threads may have
asked for the GIL. The interpreter checks for that between bytecodes, and would wait for ever to
hand the GIL to a thread that the fork does not have.

Python also runs signal handlers between bytecodes. In `fd = os.open(...)`, Ctrl-C can strike after
the call and before the store, and leak the descriptor. `open_file` and `pipe` wrap each descriptor
in a FileIO within the same bytecode. A FileIO closes its descriptor when it is freed.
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


def open_file(opener: Callable[[], int], mode: str) -> FileIO:
    """Return the descriptor that `opener` makes, as a file."""
    return next(map(FileIO, call(opener), [mode]))


def pipe() -> list[FileIO]:
    """Return the reading end and the writing end of a new pipe."""
    return list(map(FileIO, chain.from_iterable(call(os.pipe)), ["r", "w"]))
