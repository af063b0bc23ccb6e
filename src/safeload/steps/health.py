"""The steps that call a library's own functions, for its version or its status. Each may abort."""

from __future__ import annotations

import ctypes
import os

from ..base.record import Record
from ..system import native
from . import Reply, Step
from .opening import Open, opened_library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from .session import Session

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # attributes of a device, in cuda.h

Stamp = tuple[str, bytes | None, str]  # a part's name, its file if it has one, and a symbol
Numbers = tuple[int, ...]  # empty if the library gave an error, as some do with no driver


class Release(Reply):
    """The version and the CUDA major that a library reports. None is "unknown"."""

    version: str | None = None
    cuda: int | None = None
    added: tuple[bytes, ...] = ()  # the libraries that the calls have opened


class Health(Step):
    """Ask an open library for its release. A function that the library lacks is skipped.

    The step fails if the library's parts do not fit. `catalog.Entry` describes the fields.
    """

    path: bytes
    version_call: tuple[str, str] | None
    cuda_call: str | None = None
    stamps: tuple[Stamp, ...] = ()

    label = "health check"
    reply_type = Release
    may_fail = True

    def perform(self, session: Session) -> Reply:
        library, before = opened_library(self.path), set(native.library_names())
        release = session.call(lambda: self._examine(library), session.mode)
        added = [name for name in native.library_names() if name not in before]
        return release._replace(added=tuple(added))

    def _examine(self, library: ctypes.CDLL) -> Release:
        version = cuda = None
        if self.version_call and hasattr(library, self.version_call[1]):
            style, function = self.version_call
            numbers = STYLES[style](library[function])
            if any(numbers) and min(numbers) >= 0:
                version = ".".join(map(str, numbers))
        if self.cuda_call and hasattr(library, self.cuda_call):
            cuda = library[self.cuda_call]() // 1000 or None
        _compare_parts(self.stamps)
        return Release(version=version, cuda=cuda)


class Device(Record):
    """A GPU, as the driver reports it."""

    name: str
    major: int
    minor: int


class DriverStatus(Reply):
    """The result of starting a driver, and the GPUs that it then has."""

    result: int = 0
    devices: tuple[Device, ...] = ()


class StartDriver(Step):
    """Start a driver that has CUDA's interface, and list its GPUs. No call makes a context."""

    path: bytes

    label = "start-up call"
    reply_type = DriverStatus
    may_fail = True

    def perform(self, session: Session) -> Reply:
        library = opened_library(self.path)
        return session.call(lambda: _start_driver(library), session.mode)


def _start_driver(driver: ctypes.CDLL) -> DriverStatus:
    result = driver.cuInit(0) if hasattr(driver, "cuInit") else 0
    if result or not hasattr(driver, "cuDeviceGetCount"):
        return DriverStatus(result=result)
    devices = []
    for ordinal in range(sum(_outputs(driver.cuDeviceGetCount, 1))):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        name = ctypes.create_string_buffer(256)
        errors = (
            driver.cuDeviceGet(ctypes.byref(device), ordinal),
            driver.cuDeviceGetName(name, len(name) - 1, device),
            driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device),
            driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device),
        )
        if not any(errors):
            devices.append(Device(name.value.decode(errors="replace"), major.value, minor.value))
    return DriverStatus(devices=tuple(devices))


def _compare_parts(stamps: Sequence[Stamp]) -> None:
    """Make sure that each part is there, and has the number that the first one has."""
    first_name, first_number = None, None
    for name, path, symbol in stamps:
        part = None
        if path:
            call = Open.for_path(os.fsdecode(path))
            part = native.as_cdll(call.path, native.open_library(call.name, call.flags))
        number = (
            ctypes.c_uint.in_dll(part, symbol).value if part and hasattr(part, symbol) else None
        )
        if first_name is None and number is None:
            return  # this release has no such numbers
        if first_name is None:
            first_name, first_number = name, number
        elif part is None:
            raise OSError(f"its part {name} was not found")
        elif number != first_number:
            raise OSError(f"its parts {first_name} and {name} are of different releases")


def _outputs(function: Any, count: int, *inputs: int) -> Numbers:
    """Call a function that fills in `count` integers, and returns 0 for success."""
    values = [ctypes.c_int(-1) for _ in range(count)]
    if function(*inputs, *map(ctypes.byref, values)):
        return ()
    return tuple([value.value for value in values])


def _property(function: Any) -> Numbers:
    numbers = _outputs(function, 1, 0) + _outputs(function, 1, 1) + _outputs(function, 1, 2)
    return numbers if len(numbers) == 3 else ()


def _thousands(function: Any) -> Numbers:
    values = _outputs(function, 1)
    return (values[0] // 1000, values[0] % 1000 // 10) if values else ()


def _unpack(value: int) -> Numbers:
    return value // 10000, value % 10000 // 100, value % 100


def _packed(function: Any) -> Numbers:
    values = _outputs(function, 1)
    return _unpack(values[0]) if values else ()


def _pointer(function: Any) -> Numbers:
    function.restype = ctypes.POINTER(ctypes.c_int)
    fields = function()
    return tuple(fields[:3]) if fields else ()


def _text(function: Any) -> Numbers:
    function.restype = ctypes.c_char_p
    return _first_version_in(function() or b"")


def _text_buffer(function: Any) -> Numbers:
    buffer = ctypes.create_string_buffer(512)
    function(buffer, len(buffer) - 1)
    return _first_version_in(buffer.value)


def _first_version_in(text: bytes) -> Numbers:
    import re

    found = re.search(rb"\d+(\.\d+)+", text)
    return tuple(map(int, found[0].split(b"."))) if found else ()


# The ways in which a function `f` can give a version.
STYLES: dict[str, Callable[[Any], Numbers]] = {
    "property": _property,  # f(0, 1 or 2, &part)
    "pair": lambda function: _outputs(function, 2),  # f(&major, &minor)
    "triple": lambda function: _outputs(function, 3),  # f(&major, &minor, &patch)
    "thousands": _thousands,  # f(&n), where n is 1000 major + 10 minor
    "packed": _packed,  # f(&n), where n is 10000 major + 100 minor + patch
    "returned": lambda function: _unpack(function()),  # f() returns that same n
    "pointer": _pointer,  # f() returns a pointer to three integers
    "text": _text,  # f() returns a string that has the version in it
    "text-buffer": _text_buffer,  # f(buffer, size) writes such a string
}
