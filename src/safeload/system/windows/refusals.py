"""Turns the errors of LoadLibraryExW into causes.

Windows gives only a number. The name of a missing DLL or symbol comes from the import tables.
"""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

assert sys.platform == "win32"

from ...base.causes import (
    Cause,
    LoaderRefusal,
    MissingDependency,
    StartupException,
    StartupFailure,
    StepError,
    UndefinedSymbol,
)
from ..binary import BadBinary, Binary, Binding
from . import loader

_ACCESS_DENIED, _MODULE_NOT_FOUND, _BAD_FORMAT, _NO_ACCESS = 5, 126, 193, 998
_INIT_FAILED = 1114
_SYMBOL_NOT_FOUND = (127, 182)  # by name, by ordinal
_SHORTAGES = (4, 8, 14, 1450, 1455)  # of handles, memory or the paging file
_FIRST_EXCEPTION = 0x80000000


def predict(bindings: Sequence[Binding]) -> UndefinedSymbol | None:
    """Find a missing import, which Windows refuses but Wine replaces with a stub that aborts."""
    # The system's own DLLs are left to the loader, because Wine's lack much that is never called.
    # So is a DLL with a manifest, which may not be bound to the loaded DLL of that name at all.
    return _missing_import(
        [
            (dependent, provider)
            for dependent, provider in bindings
            if not (
                dependent.has_own_assemblies or loader.is_system(os.path.dirname(provider.path))
            )
        ]
    )


def interpret(
    error: StepError, path: str, bindings: Sequence[Binding], missing: Sequence[tuple[Binary, str]]
) -> Cause:
    """Turn a Windows error into a cause."""
    code, text = error.code or 0, f"error {error.code}: {error.text}"
    if code in _SHORTAGES:
        raise OSError(errno.ENOMEM, text)
    if code == _MODULE_NOT_FOUND:
        if missing:
            dependent, name = missing[0]
            return MissingDependency(dependent.path, name)
        return LoaderRefusal("missing-dependency", text)
    if code in _SYMBOL_NOT_FOUND:
        undefined = None
        with suppress(BadBinary):  # the loader's error stands, even if the tables cannot be read
            undefined = _missing_import(bindings)
        return undefined or LoaderRefusal("undefined-symbol", text)
    if code == _INIT_FAILED:  # Windows gives this for an access violation too, unlike Wine
        return StartupFailure(text)
    if code == _NO_ACCESS:
        return StartupException(None)
    if code >= _FIRST_EXCEPTION:
        return StartupException(code)
    if code in (_BAD_FORMAT, _ACCESS_DENIED):
        return LoaderRefusal("bad-file", text)
    return LoaderRefusal("load-error", text)


def _missing_import(bindings: Sequence[Binding]) -> UndefinedSymbol | None:
    for dependent, provider in bindings:
        name = os.path.basename(provider.path).lower()
        imports = dependent.imports()
        lacking = provider.missing_exports(
            symbol for dll, symbol in imports if dll and dll.lower() == name
        )
        if lacking:
            return UndefinedSymbol(dependent.path, lacking[0], provider=provider.path)
    return None
