"""Load native libraries without risking the process.

A library is loaded here only after the same file, with the same dependencies, has loaded in a
spawned child that looks like this process.

PYTEST_DONT_REWRITE: a marked test's process imports this before it starts pytest.
"""

from .api import (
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
from .warm import Loader

__version__ = "0.2.0"

__all__ = [
    "Attempt",
    "Candidate",
    "ChildDiedError",
    "Conflict",
    "Guard",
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
if not TYPE_CHECKING:

    def __getattr__(name):
        """Import `safeload.pathfinder` on first use."""
        if name != "pathfinder":
            raise AttributeError(f"module 'safeload' has no attribute {name!r}")
        from importlib import import_module

        return import_module(".pathfinder", __name__)
