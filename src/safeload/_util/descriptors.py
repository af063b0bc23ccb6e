"""Opens descriptors so that Ctrl-C cannot leak them.

Python runs a signal handler between bytecodes. In `fd = os.open(...)` that can be after the call
and before the store, and then nothing knows of the descriptor. Here `map` passes each descriptor
to its FileIO within one bytecode. A FileIO closes its descriptor, at the latest when it is freed.
"""

import os
from functools import partial
from io import FileIO
from itertools import chain

from .c_calls import call


def open_file(opener: partial[int], mode: str) -> FileIO:
    """Return the descriptor that `opener` makes, as a file."""
    return next(map(FileIO, call(opener), [mode]))


def pipe() -> list[FileIO]:
    """Return the reading end and the writing end of a new pipe."""
    return list(map(FileIO, chain.from_iterable(call(os.pipe)), ["r", "w"]))
