"""What the host and a child agree on.

The host sends a list of steps, each `(verb, *arguments)`. The child answers each step before it
starts the next, so the first step with no answer is the one that killed the child.

A mirror gets "follow", then a replay between "start_replay" and "finish_replay", and then "begin"
before each probe's own steps.

An answer is `[None, value]`, or `[error text, error number or None]`. An error ends the list,
except in a replay. The answer to "exit" comes, if at all, as the process ends.
While a step runs, the child may also send `[True, event]`; see `importing`.
During "converse", the host sends "message" steps, and the child any number of answers, until
the function returns; see `link`.
Paths, and text from outside, travel as bytes.

The child trusts the host, so steps are in `marshal`'s format. The host does not trust the child,
so answers are in that of `wire`, which can be read safely.
"""

import sys

VERSION = 5
EVENT = True
MAX_TEXT = 8192
DEPTH_VARIABLE = "_SAFELOAD_DEPTH"  # counts children of children
REIMPORT_VARIABLE = "_SAFELOAD_REIMPORT"  # set while a child repeats one of its host's imports
WITHHELD_PREFIX = "_SAFELOAD_LATER_"  # hides a variable from the child until its Python has started
RUN_VARIABLE = "_SAFELOAD_RUN"  # how `safeload run` tells each Python to start the guard

# The modes in which a child runs a library's code. A call that "reaches outside" writes a file,
# uses a socket or a lock, or signals or starts a process.
CONFINED = "confined"  # such a call fails, and the code goes on
WATCHED = "watched"  # such a call ends the child before the call takes effect
FREE = "free"


def greeting() -> bytes:
    """Return the child's first message. The host expects exactly what it would say itself."""
    bits = sys.maxsize.bit_length() + 1
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return f"{bits}-bit Python {version}, protocol {VERSION}".encode()


def encode(text: str) -> bytes:
    """Prepare text from outside for the channel."""
    return text[:MAX_TEXT].encode("utf-8", "surrogatepass")


def decode(data: bytes) -> str:
    """Undo `encode`."""
    return data.decode("utf-8", "surrogatepass")
