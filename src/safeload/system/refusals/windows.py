"""Windows gives a number and no names, so the names come from the import tables."""

from __future__ import annotations

import ctypes
import errno
import os
import sys

assert sys.platform == "win32"

from .. import loader
from .refusal import Refusal, missing_dependency, undefined_symbol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .refusal import Bindings, Missing

_ACCESS_DENIED, _MODULE_NOT_FOUND, _BAD_FORMAT, _ACCESS_VIOLATION = 5, 126, 193, 998
_SYMBOL_NOT_FOUND = (127, 182)  # by name, by ordinal
_SHORTAGES = (4, 8, 14, 1450, 1455)  # of handles, memory or the paging file


def foresee(bindings: Bindings) -> Refusal | None:
    """Wine gives a missing import a stub that aborts when called, where Windows gives error 127.

    The system's own DLLs are left to the loader, as Wine's lack much that is never called.
    """
    return _missing_import(
        [pair for pair in bindings if not loader.is_system(os.path.dirname(pair[1].path))]
    )


def explain(error: str, path: str, bindings: Bindings, missing: Missing) -> Refusal:
    code = _code(error)
    if code in _SHORTAGES:
        raise OSError(errno.ENOMEM, error)
    if code == _MODULE_NOT_FOUND:
        if missing:
            return missing_dependency(missing[0][0].path, missing[0][1])
        return Refusal("missing-dependency", error)
    if code in _SYMBOL_NOT_FOUND:
        return _missing_import(bindings) or Refusal("undefined-symbol", error)
    if code == _ACCESS_VIOLATION or code >= 0x80000000:  # the loader caught an exception
        what = "an access violation" if code == _ACCESS_VIOLATION else f"exception {code:#010x}"
        return Refusal("crashed", f"its start-up code raised {what}")
    return Refusal("bad-file" if code in (_BAD_FORMAT, _ACCESS_DENIED) else "load-error", error)


def _code(error: str) -> int:
    """Our own text starts with it. That of `import` or ctypes has only the system's sentence."""
    number = error.removeprefix("error ").partition(":")[0]
    if number.isdecimal():
        return int(number)
    if error.startswith("Could not find module"):
        return _MODULE_NOT_FOUND
    known = (_MODULE_NOT_FOUND, *_SYMBOL_NOT_FOUND, _BAD_FORMAT, _ACCESS_VIOLATION)
    return next((code for code in known if ctypes.FormatError(code).strip(". \r\n") in error), 0)


def _missing_import(bindings: Bindings) -> Refusal | None:
    for user, provider in bindings:
        name = os.path.basename(provider.path).lower()
        wanted = [symbol for library, symbol in user.imports() if (library or "").lower() == name]
        if lacking := provider.lacking(wanted):
            return undefined_symbol(user.path, lacking[0], provider.path)
    return None
