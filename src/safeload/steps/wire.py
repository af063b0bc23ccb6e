"""The format of a child's messages, which the host can read without trusting the child.

A message is the tag "M", its length, and one value. A value is a tag, a number, and any content.
Each tag is one byte, and each number is eight. msgpack would serve, but importing it adds a quarter
to a child's start and a twentieth to a whole load, and is itself a native load.
"""

from __future__ import annotations

import sys
from io import BytesIO

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HEADER_SIZE = 9
_MAX_ITEMS = _MAX_DEPTH = 8  # of lists


def pack(value: object) -> bytes:
    """Write one message."""
    body = _write(value)
    return _header(b"M", len(body)) + body


def _header(tag: bytes, number: int) -> bytes:
    return tag + number.to_bytes(8, "big", signed=True)


def _write(value: object) -> bytes:
    match value:
        case None:
            return _header(b"N", 0)
        case bool():
            return _header(b"?", value)
        case int():
            return _header(b"I", value)
        case bytes():
            return _header(b"B", len(value)) + value
        case str():
            return _header(b"S", len(value.encode())) + value.encode()
        case list() | tuple():
            return _header(b"L", len(value)) + b"".join(map(_write, value))
    raise TypeError(f"a child cannot send {value!r}")


def take_message(received: bytearray, limit: int) -> bytes | None:
    """Remove the first message, if it has arrived whole. Anything else raises ValueError."""
    if received and not received.startswith(b"M"):
        raise ValueError("a message starts wrongly")
    if len(received) < _HEADER_SIZE:
        return None
    end = _HEADER_SIZE + int.from_bytes(received[1:_HEADER_SIZE], "big")
    if end > limit:
        raise ValueError("a message is larger than the limit")
    if len(received) < end:
        return None
    body = bytes(memoryview(received)[_HEADER_SIZE:end])
    del received[:end]
    return body


def unpack(body: bytes) -> Any:
    """Return the value in a message from `take_message`, or raise ValueError."""
    return _read(BytesIO(body), depth=0)


def _read(stream: BytesIO, depth: int) -> Any:
    header = _read_exactly(stream, _HEADER_SIZE)
    number = int.from_bytes(header[1:], "big", signed=True)
    match header[:1]:
        case b"N":
            return None
        case b"?":
            return bool(number)
        case b"I":
            return number
        case b"B":
            return _read_exactly(stream, number)
        case b"S":
            return _read_exactly(stream, number).decode()
        case b"L" if number <= _MAX_ITEMS and depth < _MAX_DEPTH:
            return [_read(stream, depth + 1) for _ in range(number)]
    raise ValueError("a value is of no known kind, or is too long or deep a list")


def _read_exactly(stream: BytesIO, size: int) -> bytes:
    data = stream.read(min(max(size, 0), sys.maxsize))
    if len(data) != size:
        raise ValueError("a value is longer than its message")
    return data
