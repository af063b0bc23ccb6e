"""An installed package, and its native files."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES

from ..base import files
from ..base.record import Record
from ..system import headers, loader
from ..system.binary import BadBinary

TYPE_CHECKING = False
if TYPE_CHECKING:
    from email.message import Message

_INIT_FILES = ("__init__.py", "__init__.pyc", *[f"__init__{each}" for each in EXTENSION_SUFFIXES])
_NEVER_IMPORTED = ("test", "tests", "testing", "doc", "docs", "example", "examples", "benchmarks")


class NativeFile(Record):
    """A library or an extension module, as its package recorded it. The file may be gone."""

    path: str
    relative: str  # with "/", from the folder that the package was installed into
    size: int | None = None
    sha256: str | None = None  # in hex
    site: str | None = None  # the folder of the module path that the file is under, if there is one

    @property
    def name(self) -> str:
        """The file's name, as the system loader compares names."""
        return loader.name_key(os.path.basename(self.path))

    @property
    def is_extension(self) -> bool:
        """Whether this Python could import the file."""
        module, dot, suffix = os.path.basename(self.path).partition(".")
        if dot + suffix not in EXTENSION_SUFFIXES:
            return False
        try:
            return not headers.read(self.path).lacking([f"PyInit_{module}"])
        except BadBinary:
            return "." in suffix  # a tag such as "abi3" shows what the file was meant to be

    @property
    def is_for_another_python(self) -> bool:
        """Whether the file's name has the tag of another Python, or of another system."""
        _, dot, suffix = os.path.basename(self.path).partition(".")
        is_tagged = suffix.startswith(("cpython-", "cp3", "pypy"))
        return is_tagged and dot + suffix not in EXTENSION_SUFFIXES

    def is_as_recorded(self) -> bool | None:
        """Compare the file with its record. None means that the record cannot tell."""
        if not os.path.isfile(self.path) or self.size not in (None, os.path.getsize(self.path)):
            return False
        return files.sha256(self.path) == self.sha256 if self.sha256 else None


class Package:
    """A wheel or a conda package. `info` is its .dist-info folder, if it is a Python package."""

    def __init__(
        self, kind: str, name: str, version: str, info: str | None, natives: Iterable[NativeFile]
    ) -> None:
        self.kind = kind
        self.key = normalise(name)
        self.info = info
        self.files = tuple(natives)
        self.top_modules: list[str] = []  # set by whoever has read the whole record
        self._name, self._version = name, version

    def __repr__(self) -> str:
        return f"<{self.kind} {self.key}>"

    @functools.cached_property
    def _metadata(self) -> Message:
        from email.parser import HeaderParser

        names = ("METADATA", "PKG-INFO") if self.info else ()
        data = b"".join(files.contents(os.path.join(self.info or "", name)) for name in names)
        return HeaderParser().parsestr(data.decode("utf-8", "replace"))

    def fields(self, name: str) -> list[str]:
        """List the values of one field of the metadata."""
        return self._metadata.get_all(name, [])

    @property
    def name(self) -> str:
        """The name as the package spells it."""
        return self._spelled("Name", self._name)

    @property
    def version(self) -> str:
        """The version as the package spells it."""
        return self._spelled("Version", self._version)

    def _spelled(self, field: str, from_folder: str) -> str:
        values = self.fields(field) if self.kind == "wheel" else []
        return values[0].strip() if values else from_folder

    def modules(self) -> list[str]:
        """List what to import, so that the package loads its native files."""
        native = list(filter(None, map(_module_holding, self.files)))
        # A public module goes first, as cffi before _cffi_backend. It may prepare the other's load.
        public = [
            name
            for name in self.top_modules
            if not native or normalise(name) == self.key or _starts_a_word_in(name, native)
        ]
        public.sort(key=native.__contains__)
        return [name for name in dict.fromkeys(public + native) if name not in _NEVER_IMPORTED]


class Holding(Record):
    """A native file, and the package that has recorded it."""

    package: Package
    file: NativeFile


def _starts_a_word_in(name: str, modules: Iterable[str]) -> bool:
    return any(f"_{name}" in f"_{module}".replace(".", "_") for module in modules)


def normalise(name: str) -> str:
    """Return the spelling that every spelling of a package's name shares (PEP 503)."""
    return "-".join(name.lower().replace("-", " ").replace("_", " ").replace(".", " ").split())


def is_native(file_name: str) -> bool:
    """Say whether a file is named as this system's libraries and extension modules are."""
    after_version = file_name.partition(".so.")[2].strip(".0123456789")  # as in libfoo.so.1-gdb.py
    return loader.is_file_name(file_name) and not (after_version and sys.platform != "win32")


def has_init(folder: str) -> bool:
    """Say whether a folder is a regular package, and not a namespace."""
    return any(os.path.isfile(os.path.join(folder, name)) for name in _INIT_FILES)


def _module_holding(file: NativeFile) -> str | None:
    """Return the outermost package around a file, below any namespace such as `google`."""
    if file.site is None:
        return None
    *folders, file_name = os.path.relpath(file.path, file.site).split(os.sep)
    for count, folder in enumerate(folders, 1):
        if not folder.isidentifier():
            return None
        if has_init(os.path.join(file.site, *folders[:count])):
            return ".".join(folders[:count])
    module = file_name.partition(".")[0]
    is_module = module.isidentifier() and (file.is_extension or file.is_for_another_python)
    return ".".join([*folders, module]) if is_module else None
