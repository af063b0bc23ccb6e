"""What a child can be asked to do. Each step is one class, with its request, handler and reply.

| File | Steps |
|---|---|
| `mirroring` | `Adopt`, `Follow`, `Begin` and `Exit`, which manage the child itself |
| `opening` | `Open`, and the replay of the host's libraries |
| `health` | `Health`, which calls a library's version functions |
| `importing` | `Import`, which reports each native load |
| `repeating` | `ReplayImport`, and the confinement of every module that the host has already run |
| `listing` | `DescribeLibraries`, for a process that has imported packages |
| `tracing` | `AllowTracing`, and `TraceProbe`, which reads another child's stacks |
| `calling` | The steps that run the user's functions |

The host sends a list of steps. The child replies to each step before it starts the next one, so the
first step with no reply is the one that killed the child. A `Failed` reply ends the list.

The child trusts the host, so steps travel in `marshal`'s format. The host does not trust the child,
so replies are msgpack maps, whose fields the host checks against their annotations. A field may be
a record, or a tuple of any length. Paths travel as bytes, because the two processes may have
different encodings.

Every probe waits for its child to import this package. So the files that a child imports do without
`typing`, and spell out `TYPE_CHECKING = False`.
"""

from __future__ import annotations

import sys

from ..base.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import ClassVar

    from .session import Session

PROTOCOL_VERSION = 12
MAX_TEXT = 8192  # of an error or an exception
DEPTH_VARIABLE = "_SAFELOAD_DEPTH"  # counts children of children
REIMPORT_VARIABLE = "_SAFELOAD_REIMPORT"  # set while a child repeats one of its host's imports
WITHHELD_PREFIX = "_SAFELOAD_LATER_"  # hides a variable from the child until its Python has started
RUN_VARIABLE = "_SAFELOAD_RUN"  # how `safeload run` tells each Python to start the guard


class Reply(Record):
    """A message from a child. A mirror adds its state after the step, if it can read that."""

    descriptor_count: int | None = None
    thread_count: int = 0  # of the threads that libraries have started
    change_counts: tuple[int, ...] = ()  # see `native.change_counts`


class Bulky(Reply):
    """A reply whose `data` may be very large. That travels apart, which saves several copies."""

    data: bytes = b""


class Failed(Reply):
    """The step raised an exception, and the child lives."""

    text: str = ""
    code: int | None = None  # the number of a Windows loader's error
    is_own_error: bool = False  # safeload's code has failed, and not a library or a check


class Greeting(Reply):
    """The child's first message."""

    text: str = ""


class Step(Record):
    """A request to a child. The fields must be hashable, and of types that `marshal` knows."""

    if TYPE_CHECKING:  # hidden, because an annotation would declare a field
        event_types: ClassVar[tuple[type[Reply], ...]]

    label = ""  # what messages call the step, if it runs after a library has loaded
    reply_type = Reply
    event_types = ()  # what the step may send before its reply
    may_fail = False  # the step reports a library's or a function's failure by raising OSError
    reports_state = True  # False where reading the child's state would cost too much
    runs_python = False  # the child needs `site` and the host's module path
    runs_callers_code = False  # which may change anything in the child

    def perform(self, session: Session) -> Reply:
        """Carry the step out, in the child."""
        raise NotImplementedError


def greeting() -> Greeting:
    """Return the child's first message. The host expects exactly what it would say itself."""
    bits = sys.maxsize.bit_length() + 1
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return Greeting(text=f"{bits}-bit Python {version}, protocol {PROTOCOL_VERSION}")


def pack(reply: Reply) -> bytes:
    """Encode a reply as a msgpack map, with its class's name under the key "type".

    The map is wrapped in a msgpack byte string, so that the host knows its length in advance.
    A `Bulky` reply ends with the header of a second byte string, which its `data` then fills.
    """
    fields = {"type": type(reply).__name__, **vars(reply)}
    if not isinstance(reply, Bulky):
        return _encode(_encode(fields))
    return _encode(_encode(fields | {"data": b""})) + _header(b"\xc6", len(reply.data))


def _encode(value: object) -> bytes:
    """Write the widest msgpack form of a value.

    The child does not import msgpack: the child of a plain load has no site-packages, and must
    start quickly.
    """
    match value:
        case None:
            return b"\xc0"
        case bool():
            return b"\xc3" if value else b"\xc2"
        case int():
            return b"\xd3" + value.to_bytes(8, "big", signed=True)
        case bytes():
            return _header(b"\xc6", len(value)) + value
        case str():
            text = value.encode("utf-8", "surrogatepass")
            return _header(b"\xdb", len(text)) + text
        case tuple():
            return _header(b"\xdd", len(value)) + b"".join(map(_encode, value))
        case Record():
            return _encode(vars(value))
        case dict():
            pairs = [_encode(key) + _encode(item) for key, item in value.items()]
            return _header(b"\xdf", len(value)) + b"".join(pairs)
    raise TypeError(f"a child cannot send {value!r}")


def _header(tag: bytes, length: int) -> bytes:
    return tag + length.to_bytes(4, "big")
