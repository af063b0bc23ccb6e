"""The types in the public signatures.

A healthy load cannot afford to import `typing`. So the public modules refer to this module through
a LazyModule, and only a type checker or `typing.get_type_hints` ever imports it.
"""

import ctypes
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any as Any
from typing import Literal, TypeVar
from typing import NoReturn as NoReturn

T = TypeVar("T")

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Paths = Path | Iterable[Path]
Names = str | Iterable[str]
CheckFunction = Callable[[ctypes.CDLL], object]
Scope = Literal["local", "global"]
Targets = Path | Iterable[Path] | Mapping[Any, Mapping[str, Any] | None]
FileKind = Literal["headers", "binary", "static", "bitcode"]
Status = Literal[
    "ok",
    "bad-file",
    "wrong-architecture",
    "missing-dependency",
    "undefined-symbol",
    "load-error",
    "crashed",
    "exited",
    "timeout",
    "conflict",
    "rejected",
]
