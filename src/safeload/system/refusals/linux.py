"""The messages of glibc and musl. They are in English, as Python leaves LC_MESSAGES alone."""

from __future__ import annotations

import errno
import os
import sys

assert sys.platform != "win32"

import resource

from ..._util import paths
from ..._util.shortages import SHORTAGES
from .refusal import Refusal, missing_dependency, undefined_symbol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .refusal import Bindings, Missing

_ABSENT = os.strerror(errno.ENOENT)
_MISSING_LIBRARY = (
    rf"(?P<name>.+): cannot open shared object file: {_ABSENT}",
    rf"Error loading shared library (?P<name>.+): {_ABSENT}.*",
)
_MISSING_SYMBOL = (
    r"(?P<user>.+): undefined symbol: (?P<symbol>.+)",
    r"(?P<user>.+): symbol (?P<symbol>.+) not defined in file .+",
    r"(?P<provider>.+): (?P<symbol>version `.+') not found \(required by (?P<user>.+)\)",
    r"Error relocating (?P<user>.+): (?P<symbol>\S+): symbol not found",
)
_BAD_FILE = ("invalid ELF header", "file too short", "Permission denied", "cannot read file data")
_NO_ROOM = ("failed to map segment", "cannot map zero-fill pages", "out of memory")


def foresee(bindings: Bindings) -> Refusal | None:
    return None  # RTLD_NOW finds it all


def explain(error: str, path: str, bindings: Bindings, missing: Missing) -> Refusal:
    _raise_if_shortage(error, path)
    if found := _match(_MISSING_LIBRARY, error):
        users = [user.path for user, name in missing if name == found["name"]]
        return missing_dependency(users[0] if users else path, found["name"])
    if found := _match(_MISSING_SYMBOL, error):
        user, symbol = paths.absolute(found["user"]), found["symbol"]
        named = found.get("provider")
        provider = paths.absolute(named) if named else _provider(user, symbol, bindings)
        return undefined_symbol(user, symbol, provider)
    if "wrong ELF class" in error:
        return Refusal("wrong-architecture", error)
    return Refusal(
        "bad-file" if any(words in error for words in _BAD_FILE) else "load-error", error
    )


def _match(patterns: tuple[str, ...], error: str) -> dict[str, str] | None:
    import re

    matches = (re.fullmatch(pattern, error, re.DOTALL) for pattern in patterns)
    return next((match.groupdict() for match in matches if match), None)


def _provider(path: str, symbol: str, bindings: Bindings) -> str | None:
    """A versioned import names the library that must have it."""
    symbol = symbol.partition(",")[0]  # "name, version V"
    ours = [(user, provider) for user, provider in bindings if user.path == path]
    named = {library for library, name in ours[0][0].imports() if name == symbol} if ours else set()
    return next((p.path for _, p in ours if p.soname and p.soname in named), None)


def _raise_if_shortage(error: str, path: str) -> None:
    for number in SHORTAGES:
        if error.endswith(os.strerror(number)):
            raise OSError(number, error)
    # glibc says the same of a noexec mount, and of a segment of absurd size.
    if any(words in error for words in _NO_ROOM):
        limits = {
            resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
        }
        if limits != {resource.RLIM_INFINITY} and not os.statvfs(path).f_flag & os.ST_NOEXEC:
            raise OSError(errno.ENOMEM, error)
