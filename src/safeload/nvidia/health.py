"""Version calls and self-checks. They may abort, so only a child runs them. None needs a GPU."""

from __future__ import annotations

import ctypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Numbers = tuple[int, ...] | None


def _out(function: Any, count: int, *first: int) -> Numbers:
    """Call a function that fills in `count` integers. With no driver some give an error."""
    values = [ctypes.c_int(-1) for _ in range(count)]
    failed = function(*first, *map(ctypes.byref, values))
    return None if failed else tuple([value.value for value in values])


def _property(function: Any) -> Numbers:
    parts = [_out(function, 1, index) for index in range(3)]
    return None if None in parts else tuple([part[0] for part in parts if part])


def _thousands(function: Any) -> Numbers:
    value = _out(function, 1)
    return value and (value[0] // 1000, value[0] % 1000 // 10)


def _unpack(value: int) -> Numbers:
    return value // 10000, value % 10000 // 100, value % 100


def _packed(function: Any) -> Numbers:
    value = _out(function, 1)
    return value and _unpack(value[0])


def _npp(function: Any) -> Numbers:
    function.restype = ctypes.POINTER(ctypes.c_int)
    fields = function()
    return tuple(fields[:3]) if fields else None


_STYLES: dict[str, Callable[[Any], Numbers]] = {
    "property": _property,  # f(0, 1 or 2, &part)
    "pair": lambda function: _out(function, 2),  # f(&major, &minor)
    "triple": lambda function: _out(function, 3),
    "thousands": _thousands,  # f(&n), where n is 1000 major + 10 minor
    "packed": _packed,  # f(&n), where n is 10000 major + 100 minor + patch
    "returned": lambda function: _unpack(function()),  # the same n, returned
    "npp": _npp,  # returns a pointer to three integers
    "status": lambda function: (function(0),),  # no version, but the error that f(0) returns
}


def examine(
    library: ctypes.CDLL, call: list[str] | None, cuda_call: str | None, self_check: str | None
) -> tuple[str | None, int | None]:
    """The version and the CUDA major that a library reports. A function it lacks is not called."""
    version = cuda = None
    if call and hasattr(library, call[1]):
        numbers = _STYLES[call[0]](library[call[1]])
        if numbers and min(numbers) >= 0 and any(numbers):
            version = ".".join(map(str, numbers))
    if cuda_call and hasattr(library, cuda_call):
        cuda = library[cuda_call]() // 1000 or None
    if self_check and hasattr(library, self_check) and (code := library[self_check]()):
        raise OSError(f"{self_check} gave error {code}")
    return version, cuda
