"""An installed package, and what its record says about its files."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES

from ..base import files
from ..base.record import Record
from ..base.shadows import import_module
from ..system import headers, loader
from ..system.binary import BadBinary, Binary

_MAX_DEPTH = 10  # folders between a file and its site-packages or conda prefix
# Where an environment, and a user's own installation, have site-packages under their prefix.
if sys.platform == "win32":
    _SITES = ("Lib/site-packages", "Python*/site-packages")
else:
    _SITES = (
        "lib/python*/site-packages",
        "lib64/python*/site-packages",
        "lib/python*/dist-packages",
    )
_INIT_FILES = ("__init__.py", "__init__.pyc", *[f"__init__{each}" for each in EXTENSION_SUFFIXES])
_EXTENSIONS = (".so", ".pyd")
NEVER_IMPORTED = ("test", "tests", "testing", "doc", "docs", "example", "examples", "benchmarks")


class RecordedFile(Record):
    """A file as its package recorded it. The file may be gone."""

    path: str
    relative: str  # with "/", from the folder that the package was installed into
    size: int | None = None
    digest: str | None = None  # its SHA-256, in hex or in the URL-safe base64 of a RECORD
    site: str | None = None  # the folder of the module path that the file is under, if there is one

    @property
    def name(self) -> str:
        """The file's name, as the system loader compares names."""
        return loader.name_key(os.path.basename(self.path))

    @property
    def sha256(self) -> str | None:
        """The recorded hash in hex, if there is one."""
        if self.digest is None or len(self.digest) == 64:
            return self.digest and self.digest.lower()
        base64 = import_module("base64")  # which loads libz, as a healthy load must not
        try:
            return bytes.hex(base64.urlsafe_b64decode(self.digest + "=="))
        except ValueError:
            return None

    @property
    def module(self) -> str:
        """The dotted name by which the file would be imported."""
        in_site = self.relative.rpartition("site-packages/")[2]
        return in_site.partition(".")[0].replace("/", ".").removesuffix(".__init__")

    @property
    def is_extension(self) -> bool:
        """Whether this Python could import the file."""
        _, dot, suffix = os.path.basename(self.path).partition(".")
        if dot + suffix not in EXTENSION_SUFFIXES:
            return False
        try:
            return _has_entry_point(headers.read(self.path), module_name(self.path))
        except BadBinary:
            return "." in suffix  # a tag such as "abi3" shows what the file was meant to be

    @property
    def is_for_another_python(self) -> bool:
        """Whether the file's name has the tag of another Python, or of another system."""
        _, dot, suffix = os.path.basename(self.path).partition(".")
        is_tagged = suffix.startswith(("cpython-", "cp3", "pypy")) and suffix.endswith(_EXTENSIONS)
        return is_tagged and dot + suffix not in EXTENSION_SUFFIXES

    def is_as_recorded(self) -> bool | None:
        """Compare the file with its record. Return None if the record has no hash to compare."""
        if not os.path.isfile(self.path) or self.size not in (None, os.path.getsize(self.path)):
            return False
        return files.sha256(self.path) == self.sha256 if self.sha256 else None


class Package:
    """A wheel or a conda package.

    `root` is its site-packages folder or its conda prefix. `info` is its .dist-info folder, if it
    is a Python package. `files` are its libraries and extension modules.
    """

    def __init__(
        self,
        kind: str,
        name: str,
        version: str,
        root: str,
        info: str | None = None,
        natives: Iterable[RecordedFile] = (),
        top_modules: Iterable[str] = (),
    ) -> None:
        self.kind = kind  # "wheel" or "conda"
        self.key = normalise(name)
        self.root = root
        self.info = info
        self.files = tuple(natives)
        self.top_modules = list(top_modules)
        self.all_infos = [info] if info else []  # a conda package may have several
        self.conda_record: str | None = None  # the path of its file in conda-meta
        self.conda_files: dict[str, str | None] = {}  # the hash of every file, by relative path
        self.conda_depends: dict[str, str] = {}  # the versions that it requires, by name
        self.has_own_finder = False  # an editable whose files only an import can reveal
        self._name, self._version = name, version
        self._metadata: str | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def fields(self, name: str) -> list[str]:
        """List the values of one field of the metadata."""
        if self._metadata is None:
            names = ("METADATA", "PKG-INFO") if self.info else ()
            data = b"".join(files.contents(os.path.join(self.info or "", name)) for name in names)
            text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n")
            self._metadata = text.partition("\n\n")[0]
        # Not `email.parser`, whose import would load the system's libz into the host.
        return re.findall(
            rf"^{name}:(.*(?:\n[ \t].*)*)", self._metadata, re.MULTILINE | re.IGNORECASE
        )

    @property
    def name(self) -> str:
        """The name as the package spells it. This reads the metadata, and `key` does not."""
        spelled = self._from_metadata("Name")
        return spelled if is_valid_name(spelled) else self._name

    @property
    def version(self) -> str:
        """The version, from the name of the record's folder unless it is escaped or absent."""
        if self._version and "_" not in self._version:
            return self._version
        return self._from_metadata("Version") or self._version

    def _from_metadata(self, field: str) -> str:
        values = self.fields(field) if self.kind == "wheel" else []
        return values[0].strip() if values else ""

    def modules(self) -> list[str]:
        """List the modules to import so that the package loads its native files.

        These are the modules that hold native files, and before them the pure Python modules that
        seem to wrap them: cffi comes before _cffi_backend. A wrapper may prepare the load, as by
        adding a DLL directory. If no module holds a native file, every top-level module is listed.
        """
        native = list(filter(None, map(module_holding, self.files)))
        public = [
            name
            for name in self.top_modules
            if not native or normalise(name) == self.key or _starts_a_word_in(name, native)
        ]
        public.sort(key=native.__contains__)
        return [name for name in dict.fromkeys(public + native) if name not in NEVER_IMPORTED]


class Owner(Record):
    """The package that installed a file, and its record of that file."""

    package: Package
    file: RecordedFile
    is_intact: bool = True  # False if the file's size shows that something has overwritten it


def normalise(name: str) -> str:
    """Normalise a package's name (PEP 503)."""
    return re.sub(r"[-_.]+", "-", name.strip()).lower()


def is_valid_name(name: str) -> bool:
    """Say whether text is a package's name, for a wheel or for conda."""
    return re.fullmatch(r"\w[\w.-]*", name) is not None


def is_native(file_name: str) -> bool:
    """Say whether a file is named as this system's libraries and extension modules are."""
    version = "" if sys.platform == "win32" else file_name.partition(".so.")[2]
    # Each part of a version starts with a digit. "1.1.1k" is a version, and "1-gdb.py" is not.
    is_version = all(part[:1].isdigit() for part in version.split("."))
    return loader.is_file_name(file_name) and (is_version or not version)


def module_name(path: str) -> str:
    """Return the last part of the name of a file's module. An `__init__` has its folder's name."""
    folder, file_name = os.path.split(path)
    stem = file_name.partition(".")[0]
    return os.path.basename(folder) if stem == "__init__" else stem


@functools.lru_cache(maxsize=8192)
def _has_entry_point(binary: Binary, module: str) -> bool:
    entry_points = [f"PyInit_{module}", f"PyModExport_{module}"]  # the second is PEP 793's
    return binary.missing_exports(entry_points) != entry_points


def has_init(folder: str) -> bool:
    """Say whether a folder is a regular package, and not a namespace."""
    return any(os.path.isfile(os.path.join(folder, name)) for name in _INIT_FILES)


def _starts_a_word_in(name: str, modules: Iterable[str]) -> bool:
    return any(f"_{name}" in f"_{module}".replace(".", "_") for module in modules)


def module_holding(file: RecordedFile) -> str | None:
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


def ancestors(path: str) -> Iterator[str]:
    """Yield the folders above a file, nearest first, as far as a package's root can be."""
    for _ in range(_MAX_DEPTH):
        path, name = os.path.split(path)
        if not name:
            return
        yield path


def sites_in(prefix: str) -> list[str]:
    """List the site-packages folders of a prefix."""
    return [site for pattern in _SITES for site in files.expand(prefix, pattern)]


def prefixes_of(site: str) -> list[str]:
    """List the prefixes that have this folder as their site-packages."""
    if not site.endswith("-packages"):
        return []
    return [prefix for prefix in ancestors(site) if site in sites_in(prefix)]
