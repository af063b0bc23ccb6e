"""What to do about each kind of failure. A remedy is the last line of an attempt's message."""

from __future__ import annotations

import os

from .. import catalog
from .._util.text import printable
from ..installed.owners import owner_of_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..already_loaded import LoadedLibrary
    from ..binary import BadBinary, Binary
    from ..system.refusals import Refusal

FIX = "\nFix: "


def with_fix(message: str, fix: str | None) -> str:
    return printable(message) + (f"{FIX}{printable(fix)}." if fix else "")


def for_bad_file(path: str, error: BadBinary) -> str | None:
    if error.status == "wrong-architecture":
        return "install the build for this processor"
    if not os.path.isfile(path) or not str(error).startswith("is "):
        return None
    if str(error).startswith("is a linker script"):
        return "load the versioned file that the script names"
    if not os.access(path, os.R_OK):
        return "let this user read the file"
    return _reinstall(path)


def for_death(path: str, status: str) -> str:
    return "if it is only slow, raise the timeout" if status == "timeout" else _reinstall(path)


def _reinstall(path: str) -> str:
    owner = owner_of_path(path)
    if owner is None:
        return "replace the file with a sound copy"
    if owner.kind == "conda":
        return f"conda install --force-reinstall {owner.name}={owner.version}"
    return f"pip install --force-reinstall --no-deps {owner.name}=={owner.version}"


def for_refusal(refusal: Refusal) -> str | None:
    if refusal.library:
        return for_absent(catalog.by_file_name(refusal.library), refusal.library)
    if refusal.provider:
        return f"upgrade {refusal.provider}"
    if refusal.symbol:
        return "first load the library that defines it, with scope='global', or use another build"
    return None


def for_absent(entry: catalog.Entry | None, name: str) -> str:
    if entry is None:
        return f"install {name}, or name its folder in search= or SAFELOAD_PATH"
    return catalog.vendor_of(entry).install_advice(entry)


def for_wrong_copy(better: Binary | None, culprit: LoadedLibrary) -> str | None:
    if better is None:
        return None
    return f"call safeload.load({better.path!r}) before whatever loads {culprit.path}"
