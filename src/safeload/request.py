"""A caller's arguments and environment variables, checked before anything else happens."""

from __future__ import annotations

import os
import sys

from . import paths
from .record import Record
from .search.target import Target
from .system import loader

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ctypes
    from collections.abc import Callable, Iterable
    from typing import Any

    PathArg = str | bytes | os.PathLike[str] | os.PathLike[bytes]
    Paths = PathArg | Iterable[PathArg]
    Symbols = str | Iterable[str]
    Check = Callable[[ctypes.CDLL], object]

DEFAULT_TIMEOUT = 90.0 if sys.platform == "win32" else 30.0  # virus scans are slow
_MEMBER_KEYS = ("version", "symbols", "check")


class Request(Record):
    target: Target
    search: tuple[str, ...] = ()
    version: str | None = None
    cuda: int | None = None
    symbols: tuple[str, ...] = ()
    check: Check | None = None
    is_global: bool = False
    timeout: float = DEFAULT_TIMEOUT


def parse(
    target: PathArg,
    search: Paths = (),
    version: str | None = None,
    cuda: int | None = None,
    symbols: Symbols = (),
    check: Check | None = None,
    scope: str = "local",
    timeout: float | None = None,
) -> Request:
    loader.require_supported()
    if check is not None and not callable(check):
        raise TypeError(f"check must be a function, not {check!r}")
    return Request(
        parse_target(target),
        parse_search(search),
        None if version is None else _parse_version(version),
        parse_cuda(cuda),
        tuple([_text(name, "a symbol") for name in _many(symbols, "symbols")]),
        check,
        _parse_scope(scope),
        parse_timeout(timeout),
    )


def parse_many(
    targets: Any,
    search: Paths = (),
    cuda: int | None = None,
    scope: str = "local",
    timeout: float | None = None,
) -> dict[Any, Request]:
    """`load_all`'s targets, which may be a mapping to each one's own requirements."""
    shared: dict[str, Any] = {"cuda": cuda, "scope": scope, "timeout": timeout}
    shared["search"] = parse("any", search, **shared).search  # checked even with no targets
    requests = {}
    for target in _many(targets, "targets"):
        own = targets[target] if hasattr(targets, "keys") else None
        if own is not None and not hasattr(own, "keys"):
            raise TypeError(f"the requirements of {target!r} must be a mapping, not {own!r}")
        if unknown := [key for key in own or () if key not in _MEMBER_KEYS]:
            raise TypeError(f"{target!r} has {unknown[0]!r}; it may have {', '.join(_MEMBER_KEYS)}")
        requests[target] = parse(target, **shared, **own or {})
    return requests


def parse_target(target: PathArg) -> Target:
    text = paths.tidy(_text(target, "the target"))
    if not text.strip():
        raise ValueError("the target is empty: give a library's name or path")
    if isinstance(target, os.PathLike) or os.sep in text or "/" in text:
        return Target.for_path(paths.absolute(text))
    text = text.strip()
    if loader.is_file_name(text):
        return Target.for_file_name(text)
    return Target.for_name(text)


def parse_search(search: Paths) -> tuple[str, ...]:
    entries = [_text(entry, "a search folder", empty=True) for entry in _many(search, "search")]
    return tuple([folder for entry in entries for folder in paths.split_list(entry)])


def parse_cuda(cuda: int | None) -> int | None:
    name, value = "cuda", cuda
    if cuda is None:
        name, text = "SAFELOAD_CUDA", os.environ.get("SAFELOAD_CUDA", "").strip()
        if not text:
            return None
        value = int(text) if text.isdecimal() and len(text) < 3 else 0
    elif not isinstance(cuda, int) or isinstance(cuda, bool):
        raise TypeError(f"cuda must be a major such as 12, not {cuda!r}")
    if not value or not 0 < value < 100:
        raise ValueError(
            f"{name} must be a major such as 12, not {text if cuda is None else cuda!r}"
        )
    return value


def parse_timeout(timeout: float | None) -> float:
    if timeout is not None:
        return seconds(timeout, "timeout")
    text = os.environ.get("SAFELOAD_TIMEOUT", "").strip()
    try:
        return seconds(float(text), "") if text else DEFAULT_TIMEOUT
    except ValueError:
        raise ValueError(
            f"SAFELOAD_TIMEOUT must be a positive number of seconds, not {text!r}"
        ) from None


def seconds(value: object, name: str) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not value > 0:  # which NaN fails too
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(min(value, 1e300))


def _parse_scope(scope: str) -> bool:
    if scope not in ("local", "global"):
        error = ValueError if isinstance(scope, str) else TypeError
        raise error(f"scope must be 'local' or 'global', not {scope!r}")
    return scope == "global" and loader.HAS_SCOPES


def _parse_version(version: str) -> str:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    if not isinstance(version, str):
        raise TypeError(f"version must be a string such as '>=12.4,<13', not {version!r}")
    try:
        if SpecifierSet(version):
            return version
    except InvalidSpecifier:
        pass
    raise ValueError(f"version must be a specifier such as '>=12.4,<13', not {version!r}")


def _many(value: Any, name: str) -> Iterable[Any]:
    """One string where a list is expected is a list of one."""
    if isinstance(value, str | bytes) or hasattr(value, "__fspath__"):
        return (value,)
    try:
        return () if value is None and name != "targets" else list(value)
    except TypeError:
        raise TypeError(f"{name} must be a string or a list, not {value!r}") from None


def _text(value: PathArg, name: str, empty: bool = False) -> str:
    try:
        text = os.fsdecode(value)
        os.fsencode(text)
    except TypeError:
        raise TypeError(f"{name} must be str, bytes or a path, not {value!r}") from None
    except UnicodeError:
        raise ValueError(f"{name} cannot be a name on this system: {value!r}") from None
    if "\0" in text:
        raise ValueError(f"{name} contains a NUL byte: {text!r}")
    if not (text or empty):
        raise ValueError(f"{name} is empty")
    return text
