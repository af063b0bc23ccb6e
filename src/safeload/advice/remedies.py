"""Words for the remedies that a child has tried. Each is a phrase that follows "Fix:"."""

from __future__ import annotations

from .. import catalog
from ..already_loaded import LoadedLibrary
from ..already_loaded.importers import finished_importer_of, importer_of
from ..base.modules import is_imported_within, top_package
from ..base.text import listed, shell_command
from ..engine.verdict import Remedy, Verdict

IN_ITS_OWN_PROCESS = "use it in a process of its own, as with safeload.run_isolated"
_GLOBAL_SCOPE = "load it with scope='global'"


def tried(verdict: Verdict) -> str | None:
    """Offer the remedies that have worked in a child, if any has."""
    # A variable comes last, so that no comma follows its value.
    working = sorted(verdict.working_remedies, key=lambda remedy: remedy.variable is not None)
    phrases = [_phrase(remedy, verdict.culprit) for remedy in working]
    return f"{', or '.join(phrases)} (tried in a child)" if phrases else None


def what_was_tried(remedy: Remedy) -> str:
    """Name a remedy that has failed, as the subject of a sentence."""
    if remedy.preloads:
        return f"Loading {listed(remedy.preloads)} first"
    if remedy.variable:
        return f"Changing {remedy.variable[0]}"
    if remedy.dll_directories:
        return f"Searching {listed(remedy.dll_directories)}"
    return "The other order" if remedy.is_early else "The global scope"


def describe(library: LoadedLibrary) -> str:
    """Name a loaded library, with its package and the import that loaded it."""
    description = catalog.describe(library.intact) if library.intact else library.path
    importer = importer_of(library)
    return f"{description}, which import {importer} loaded" if importer else description


def _phrase(remedy: Remedy, culprit: LoadedLibrary | None) -> str:
    if remedy.variable:
        name, value = remedy.variable
        setting = f"with {name}={shell_command(value)}" if value else f"without {name}"
        return f"start the program {setting}"
    if remedy.dll_directories:
        calls = [f"os.add_dll_directory({folder!r})" for folder in remedy.dll_directories]
        return f"call {listed(calls)} first"
    if not remedy.preloads:
        return _go_first(remedy.module, culprit) if culprit and remedy.is_early else _GLOBAL_SCOPE

    scope = ", scope='global'" if remedy.is_global else ""
    call = f"safeload.load_all({list(remedy.preloads)!r}{scope})"
    if len(remedy.preloads) == 1:
        call = f"safeload.load({remedy.preloads[0]!r}{scope})"
    if remedy.is_early and culprit:
        return f"call {call} before {catalog.origin(culprit.path, finished_importer_of(culprit))}"
    return f"call {call} first"


def _go_first(module: str | None, culprit: LoadedLibrary) -> str:
    """Advise the caller to load a library, or to import `module`, before the culprit is loaded.

    If the culprit's importer runs inside the module's own package, the caller cannot reorder the
    two imports. The advice is then to load the library itself first.
    """
    importer = finished_importer_of(culprit)
    if module is None or (importer and is_imported_within(importer, top_package(module))):
        return f"load it before {catalog.origin(culprit.path, importer)}"
    if importer and importer != top_package(module):
        return f"import {module} before {importer}"
    return f"import {module} before {catalog.origin(culprit.path, None)}"
