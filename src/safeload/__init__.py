"""Load native libraries without risking the process.

A library is loaded here only after the same file, with the same dependencies, has loaded in a
spawned child that looks like this process.

Packages import safeload at the top, and may never use it. So only the errors are imported now, and
each other name on its first use.

PYTEST_DONT_REWRITE: a marked test's process imports this before it starts pytest.
"""

from .base.shadows import StandardLibraryFirst as _StandardLibraryFirst

with _StandardLibraryFirst():
    from .base import __version__ as __version__
    from .base import deferred as _deferred
    from .base.errors import (
        ChildDiedError,
        LoadError,
        NotFoundError,
        ProbeUnavailableError,
        SafeloadError,
        UnsafeImportError,
    )

__all__ = [
    "Attempt",
    "Candidate",
    "ChildDiedError",
    "Conflict",
    "Guard",
    "IsolatedExecutor",
    "Library",
    "LoadError",
    "Loader",
    "Module",
    "NotFoundError",
    "ProbeResult",
    "ProbeUnavailableError",
    "Report",
    "SafeloadError",
    "UnsafeImportError",
    "aload",
    "check_environment",
    "conflicts",
    "find",
    "guard",
    "import_module",
    "load",
    "load_all",
    "load_first",
    "loaded",
    "locate",
    "probe",
    "run_isolated",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api import (
        Loader,
        aload,
        check_environment,
        conflicts,
        find,
        guard,
        import_module,
        load,
        load_all,
        load_first,
        loaded,
        locate,
        probe,
        run_isolated,
    )
    from .base.results import Attempt, Candidate, Conflict, Library, Module, ProbeResult, Report
    from .commands.executor import IsolatedExecutor
    from .guarding import Guard
else:

    def __getattr__(name):
        if name == "pathfinder":
            value = _deferred.import_part("pathfinder")
        elif name == "IsolatedExecutor":
            value = _deferred.import_part("commands.executor").IsolatedExecutor
        elif name in __all__:
            value = getattr(_deferred.import_core("api"), name)
        else:
            raise AttributeError(f"module 'safeload' has no attribute {name!r}")
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
