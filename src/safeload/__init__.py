"""Load native libraries without risking the process.

A library is loaded here only after the same file, with the same dependencies, has loaded in a
spawned child that looks like this process.

PYTEST_DONT_REWRITE: a marked test's process imports this before it starts pytest.
"""

from .base.shadows import StandardLibraryFirst as _StandardLibraryFirst

with _StandardLibraryFirst():
    from typing import TYPE_CHECKING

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
    from .base import __version__ as __version__
    from .base.errors import (
        ChildDiedError,
        LoadError,
        NotFoundError,
        ProbeUnavailableError,
        SafeloadError,
        UnsafeImportError,
    )
    from .base.results import Attempt, Candidate, Conflict, Library, Module, ProbeResult, Report
    from .catalog import vendors as vendors  # fills the catalog
    from .guarding import Guard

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

if TYPE_CHECKING:
    from .commands.executor import IsolatedExecutor
else:

    def __getattr__(name):
        """Import `safeload.pathfinder` and `IsolatedExecutor` on first use."""
        from .base import shadows

        if name == "pathfinder":
            return shadows.import_module(f"{__name__}.pathfinder")
        if name == "IsolatedExecutor":
            return shadows.import_module(f"{__name__}.commands.executor").IsolatedExecutor
        raise AttributeError(f"module 'safeload' has no attribute {name!r}")
