"""Why a library cannot be used, as data. There is one class for each kind of failure.

The "culprit" is the already loaded library that a failure is blamed on.

Code that must react to a failure looks at these classes. Only `advice` turns them into words.
"""

from __future__ import annotations

from typing import Literal

from .problems import Problem
from .record import Record
from .results import Status

Defect = Literal[
    "damaged",
    "forbidden",  # this user may not read the file
    "linker-script",
    "not-a-file",  # a folder, a dangling link, a device
    "other-format",  # a program, a text file, or another system's library
    "over-limit",  # a table is larger than any real library's
    "ruled-out",  # the file has already failed, or breaks a set
    "unnameable",  # the loader would take its path to mean another file
    "wheel",
    "wrong-architecture",
]


CALLERS_CHECK = "check"  # the name of the check that the caller has given
IMPORT_CHECK = "import"  # the name of the check that imports a module
MODULE_INIT = "initialisation"  # in place of a check: an extension module's own init function
# The standard modules that a build of Python leaves out if it lacks a library, and that library.
OPTIONAL_EXTENSIONS = {
    "_bz2": "libbz2",
    "_ctypes": "libffi",
    "_curses": "libncurses",
    "_gdbm": "libgdbm",
    "_lzma": "liblzma",
    "_sqlite3": "libsqlite3",
    "_ssl": "libssl",
    "_tkinter": "libtk",
    "_zstd": "libzstd",
    "readline": "libreadline",
    "zlib": "libz",
}


class Cause(Record):
    """The base of every kind of failure."""


class Unusable(Exception):
    """An exception that carries a cause, for code that cannot return one."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


# What the files alone show


class BadFile(Cause):
    """The candidate, or a dependency, is not a library that this process could load."""

    file: str
    defect: Defect
    detail: str  # the reader's finding, such as "is empty"
    pin_variable: str | None = None  # set if a variable chose this dependency


class TooManyDependencies(Cause):
    """The dependencies are too deep or too many to be real."""

    max_depth: int
    max_files: int


class BrokenRule(Cause):
    """A vendor's rule forbids one of the bindings that the load would make."""

    problem: Problem


class SonameTaken(Cause):
    """The culprit has the candidate's soname, and a process may hold only one such copy."""

    soname: str


# What the system loader refuses


class MissingDependency(Cause):
    """No file has the name that `dependent` needs."""

    dependent: str | None  # None if the caller asked the loader for `name` directly
    name: str
    is_loaders_search: bool = False  # only the system loader looked, and not safeload
    # `diagnose` sorts all the libraries that the load lacks into these two.
    absent: tuple[str, ...] = ()  # the names of those that are not installed
    elsewhere: tuple[str, ...] = ()  # the paths of those that the loader does not find
    alternatives: tuple[str, ...] = ()  # the absent libraries that the program would also take

    @property
    def absent_names(self) -> tuple[str, ...]:
        """The names of the libraries that are not installed, as far as that is known."""
        return self.absent if self.absent or self.elsewhere else (self.name,)


class UndefinedSymbol(Cause):
    """Nothing defines a symbol, or a symbol version, that `dependent` needs."""

    dependent: str
    symbol: str | None  # None if a whole version is missing
    version: str | None = None
    provider: str | None = None  # the file that should have defined it


class StartupException(Cause):
    """Windows caught an exception in a library's start-up code."""

    code: int | None  # None for an access violation, which the loader reports in its own way


class StartupFailure(Cause):
    """Windows' error 1114: a library's start-up code has refused to load, or has crashed."""

    text: str


class LoaderLimit(Cause):
    """glibc has run out of static TLS, or cannot make the stack executable."""

    file: str
    resource: Literal["static-tls", "executable-stack"]


class LoaderRefusal(Cause):
    """Any other refusal, in the loader's own words."""

    status: Status
    text: str


# What happens in a child


class StepError(Cause):
    """The child lives, and reports that a step failed. A probe refines this into another cause."""

    text: str
    code: int | None = None  # the number of a Windows error
    is_own_error: bool = False  # safeload's code has failed, which says nothing about a library


class ChildDeath(Cause):
    """The child crashed, exited or hung."""

    status: Literal["crashed", "exited", "timeout"]
    ending: str  # such as "died of SIGSEGV"
    signal: int | None = None
    exit_code: int | None = None
    file: str | None = None  # the file that the child was loading, checking or importing
    check: str | None = None  # the name of the check that was running, if the file had loaded
    is_stopped: bool = False  # the system call filter may have ended a watched child


# Why an import raises, although no load has failed


class InitRaised(Cause):
    """The init function of an extension module raised an exception."""

    file: str
    text: str
    loaded: tuple[str, ...] = ()  # the libraries that the process had by then


class AbsentExtension(Cause):
    """This Python was built without one of its standard extension modules."""

    module: str


class ForeignBuild(Cause):
    """A package has an extension module only for another Python, processor or system."""

    file: str


# The library loads, but does not meet the request


class Unmet(Cause):
    """The base of the causes for a library that is not the one that was asked for."""


class WrongCuda(Unmet):
    """The library is for another CUDA major."""

    found: int
    wanted: int


class WrongVersion(Unmet):
    """The library's version is unknown, or outside the specifier."""

    found: str | None
    wanted: str


class MissingExports(Unmet):
    """The library lacks symbols that the caller asked for."""

    symbols: tuple[str, ...]


class WrongLibrary(Unmet):
    """The file has the name of a catalog library, but is a different library."""

    name: str
    soname: str | None = None  # the file's soname, if that is what does not match
    symbol_prefix: str | None = None  # else, the prefix that none of its exports has


class CheckFailed(Unmet):
    """The library failed the caller's check, or the vendor's health check."""

    check: str
    detail: str


class Hazardous(Cause):
    """The library loads, but has a hazard, and the request is strict."""

    hazards: tuple[str, ...]


# What other libraries cause


class LoadedCopyUnfit(Cause):
    """The copy that is already loaded does not meet the request."""

    reason: Unmet


class BreaksSet(Cause):
    """The file loads, but then a later member of the same `load_all` does not."""

    member: str


class Interference(Cause):
    """The candidate works in an empty process, and fails beside the culprit."""

    symptom: Cause


# Why there is no verdict


class Unproven(Cause):
    """The base of the causes for which the child's result may not hold in the host."""


class UnreplayableLibrary(Unproven):
    """The candidate relies on the culprit, which a child cannot load."""


class LoadedFileGone(Unproven):
    """A check needs the loaded library's file, which was deleted or replaced."""


class CheckNeedsHost(Unproven):
    """The candidate relies on state that only the host has, and no check may run on that state."""


class ImportRaised(Unproven):
    """The child's import ended in an ordinary exception, which the host's might not."""

    text: str
    is_absent: bool = False  # the child did not find the top-level module at all


class HostOnlySymbol(Unproven):
    """The candidate needs a global symbol that the host has and a child lacks."""

    symbol: str


class AmbiguousDependency(Unproven):
    """The child's loader takes `childs_file`, but the host's might take `other_file`."""

    childs_file: str
    other_file: str
