"""Words for the remedies that a child or the program has tried."""

from __future__ import annotations

from .. import catalog
from ..already_loaded import LoadedLibrary
from ..already_loaded.importers import finished_importer_of, importer_of
from ..base.modules import is_imported_within, top_package
from ..base.problems import Command, Fix, Fixes, fix
from ..base.text import listed, shell_command
from ..engine.verdict import Remedy, Verdict
from ..system import loader

IN_ITS_OWN_PROCESS = "use it in a process of its own, through safeload.IsolatedExecutor"


def tried(verdict: Verdict) -> Fixes:
    """Offer the remedies that have worked in a child."""
    return tuple([as_tried_fix(remedy, verdict.culprit) for remedy in verdict.working_remedies])


def as_tried_fix(remedy: Remedy, culprit: LoadedLibrary | None = None) -> Fix:
    """Word a remedy that has worked in a child."""
    return with_proof(as_fix(remedy, culprit), "tried in a child")


def for_clash(verdict: Verdict) -> Fixes:
    """Offer the fixes for code that works alone. A trial that did not end rules out no order."""
    return (*tried(verdict), fix(IN_ITS_OWN_PROCESS)) if verdict.diagnosis.remedies else ()


def with_proof(untried: Fix, proof: str) -> Fix:
    """Say of a remedy's fix how it is known to work."""
    words, *commands = untried.lines
    return Fix((f"{words} ({proof})", *commands), is_tried=True)


def what_was_tried(remedy: Remedy) -> str:
    """Name a remedy that has failed, as the subject of a sentence."""
    if remedy.preloads:
        return f"Loading {listed(remedy.preloads)} first"
    if remedy.variables:
        return f"Changing {listed(dict(remedy.variables))}"
    if remedy.dll_directories:
        return f"Searching {listed(remedy.dll_directories)}"
    return "The other order" if remedy.is_early else "The global scope"


def describe(library: LoadedLibrary) -> str:
    """Name a loaded library, with its package and the import that loaded it."""
    description = catalog.describe(library.intact) if library.intact else library.path
    importer = importer_of(library)
    return f"{description}, which import {importer} loaded" if importer else description


def as_fix(remedy: Remedy, culprit: LoadedLibrary | None = None) -> Fix:
    """Word a remedy: a sentence, and then anything that is to be copied."""
    if remedy.variables:
        return _for_variables(dict(remedy.variables))
    if remedy.dll_directories:
        calls = [Command(f"os.add_dll_directory({each!r})") for each in remedy.dll_directories]
        return fix("call this first", *calls)
    if remedy.before:
        return fix(f"import {remedy.module} before {remedy.before}")
    if remedy.start_method:
        call = Command(f"multiprocessing.set_start_method({remedy.start_method!r})")
        return fix(f"use the start method {remedy.start_method!r}", call)
    if remedy.stack_kib:
        return fix(
            "start the program with a larger stack", Command(f"ulimit -s {remedy.stack_kib}")
        )
    if remedy.preloads:
        return _for_preloads(remedy, culprit)
    if culprit and remedy.is_early:
        return fix(_go_first(remedy.module, culprit))
    return fix("load it with scope='global'")


def _for_variables(variables: dict[str, str]) -> Fix:
    (name, value), *_ = variables.items()
    present, wanted = loader.variables_at_start().get(name, "").split(":"), value.split(":")
    if not value or set(wanted) < set(present):
        removed = [each for each in present if each and each not in wanted]
        return fix(f"remove {listed(removed or ['everything'])} from {name}")
    settings = [f"{name}={shell_command(value)}" for name, value in variables.items()]
    return fix("start the program with this setting", Command(" ".join(settings)))


def _for_preloads(remedy: Remedy, culprit: LoadedLibrary | None) -> Fix:
    scope = ", scope='global'" if remedy.is_global else ""
    call = f"safeload.load_all({list(remedy.preloads)!r}{scope})"
    if len(remedy.preloads) == 1:
        call = f"safeload.load({remedy.preloads[0]!r}{scope})"
    if remedy.is_early and culprit:
        earlier = catalog.origin(culprit.path, finished_importer_of(culprit))
        return fix(f"call this before {earlier}", Command(call))
    return fix("call this first", Command(call))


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
