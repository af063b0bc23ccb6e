"""Turns the `dlerror` messages of glibc and musl into causes.

`native` asks for the messages in English, whatever the locale.
"""

from __future__ import annotations

import errno
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

assert sys.platform != "win32"

import resource

from ...base import paths
from ...base.causes import (
    Cause,
    LoaderLimit,
    LoaderRefusal,
    MissingDependency,
    StepError,
    UndefinedSymbol,
)
from ...base.errors import SHORTAGES
from ..binary import BadBinary, Binary, Binding
from .native import Untranslated

_ABSENT = "No such file or directory"
_MISSING_LIBRARY = (
    rf"(?P<name>.+): cannot open shared object file(: {_ABSENT})?",
    rf"Error loading shared library (?P<name>.+): {_ABSENT}.*",
)
_MISSING_SYMBOL = (
    r"(?P<dependent>.+): undefined symbol: (?P<symbol>.+?)(, version (?P<version>.+))?",
    r"(?P<dependent>.+): symbol (?P<symbol>.+?),? version (?P<version>.+) not defined in file .+",
    r"(?P<provider>.+): version `(?P<version>.+)' not found \(required by (?P<dependent>.+)\)",
    r"Error relocating (?P<dependent>.+): (?P<symbol>\S+): symbol not found",
)
_BAD_FILE = ("invalid ELF header", "file too short", "Permission denied", "cannot read file data")
_NO_ROOM_FOR: dict[str, Literal["static-tls", "executable-stack"]] = {
    "cannot allocate memory in static TLS block": "static-tls",
    "cannot enable executable stack": "executable-stack",
}
_NO_MEMORY = ("failed to map segment", "cannot map zero-fill pages", "out of memory")


def predict(bindings: Sequence[Binding]) -> UndefinedSymbol | None:
    """Return None, since RTLD_NOW makes the loader find every missing symbol."""
    return None


def interpret(
    error: StepError, path: str, bindings: Sequence[Binding], missing: Sequence[tuple[Binary, str]]
) -> Cause:
    """Turn the text of `dlerror` into a cause."""
    text = error.text
    _raise_if_shortage(text, path)

    found = _match(_MISSING_LIBRARY, text)
    if found:
        dependents = [dependent.path for dependent, name in missing if name == found["name"]]
        return MissingDependency(dependents[0] if dependents else path, found["name"])

    found = _match(_MISSING_SYMBOL, text)
    if found:
        dependent, symbol = paths.absolute(found["dependent"]), found.get("symbol")
        if "provider" in found:
            provider: str | None = paths.absolute(found["provider"])
        else:
            provider = _provider_of(found["symbol"], dependent, bindings)
        return UndefinedSymbol(dependent, symbol, found.get("version"), provider)

    for words, resource_name in _NO_ROOM_FOR.items():
        file, found_words, _ = text.partition(f": {words}")
        if found_words:
            return LoaderLimit(_path_of(file, bindings), resource_name)
    if "wrong ELF class" in text:
        return LoaderRefusal("wrong-architecture", text)
    if any(words in text for words in _BAD_FILE):
        return LoaderRefusal("bad-file", text)
    return LoaderRefusal("load-error", text)


def _match(patterns: tuple[str, ...], text: str) -> dict[str, str] | None:
    for pattern in patterns:
        match = re.fullmatch(pattern, text, re.DOTALL)
        if match:
            return match.groupdict()
    return None


def _path_of(name: str, bindings: Sequence[Binding]) -> str:
    """Return the file that the loader means, which it may name by its soname."""
    for _, provider in bindings:
        if provider.soname == name:
            return provider.path
    return paths.absolute(name) if "/" in name else name


def _provider_of(symbol: str, path: str, bindings: Sequence[Binding]) -> str | None:
    """Return the file that must define a symbol for `path`. Only a versioned import names one."""
    own_bindings = [binding for binding in bindings if binding[0].path == path]
    if not own_bindings:
        return None
    dependent = own_bindings[0][0]
    with suppress(BadBinary):  # the loader's error stands, even if the symbols cannot be read
        sonames = {library for library, name in dependent.imports() if name == symbol and library}
        for _, provider in own_bindings:
            if provider.soname in sonames:
                return provider.path
    return None


def _raise_if_shortage(text: str, path: str) -> None:
    """Raise OSError if the load failed for lack of memory or descriptors."""
    for number in SHORTAGES:
        with Untranslated():
            words = os.strerror(number)
        if text.endswith(words):
            raise OSError(number, text)
    if not any(words in text for words in _NO_MEMORY):
        return
    # glibc gives the same messages for a noexec mount, and for a segment of absurd size. So memory
    # is blamed only if it is limited and the mount allows execution.
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    is_limited = any(limit != resource.RLIM_INFINITY for limit in limits)
    if is_limited and not os.statvfs(path).f_flag & os.ST_NOEXEC:
        raise OSError(errno.ENOMEM, text)
