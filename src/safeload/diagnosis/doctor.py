"""What NVIDIA libraries this environment has, and what a run of imports makes of them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import already_loaded, catalog, child_python, request, sending
from .._util import files
from ..already_loaded import LoadedLibrary
from ..errors import ChildDiedError, ProbeUnavailableError
from ..installed.owners import owner_of
from ..isolation import functions, imports
from ..loading import remedies, session
from ..loading.mirror import Mirror
from ..parent import Failure
from ..results import Conflict, Module, ProbeResult
from ..search import candidates
from ..search.target import Target
from ..system import loader
from ..vendors.nvidia import driver, driver_rules
from ..vendors.nvidia import libraries as nvidia
from .findings import findings

Report = dict[str, Any]
Mapper = Callable[[Callable[[str], Report], Sequence[str]], list[Report]]


def examine_machine(run_all: Mapper) -> Report:
    """Probe every library of the catalog that is here. `run_all` is a parallel `map`."""
    names = [entry.name for entry in nvidia.LIBRARIES if _is_here(entry.name)]
    libraries = run_all(_examine_library, names)
    chosen = [b for each in libraries if each["ok"] and (b := loader.try_read(each["path"]))]
    # What the system loader would take for the driver, which unlike our search may be a stub.
    natural = loader.try_read(driver.library() or "")
    if natural and natural.identity not in [binary.identity for binary in chosen]:
        chosen.insert(0, natural)
    problems = list(driver_rules.conflicts(chosen, always_start=True))
    return _report(libraries, problems, [])


def _is_here(name: str) -> bool:
    target = Target.for_name(name)
    return bool(target.file or any(candidates.in_search_order(target, ())))


def try_probe(wanted: request.Request) -> tuple[ProbeResult, str | None]:
    """For a report on many, where having no verdict on one must not lose the others."""
    try:
        return session.probe(wanted, Mirror()), None
    except ProbeUnavailableError as error:
        return ProbeResult(False, None, None, ()), str(error)


def _examine_library(name: str) -> Report:
    wanted = request.parse(name)
    result, error = try_probe(wanted)
    attempts = result.attempts
    tried = {files.identity(attempt.path) for attempt in attempts}
    found = candidates.in_search_order(wanted.target, ())
    shadowed = [c for c in found if files.identity(c.path) not in tried]
    return {
        "name": name,
        **result.to_dict(),
        "error": error,
        **_facts(result.path or "", attempts[-1].found_via if result.ok else None),
        "version": result.version,
        "shadowed": [c.to_dict() | _facts(c.path, c.found_via) for c in shadowed],
    }


def _facts(path: str, found_via: str | None) -> Report:
    binary = loader.try_read(path)
    owner = binary and owner_of(binary)
    return {
        "found_via": found_via,
        "version": binary and catalog.version_of(binary),
        "cuda": binary and catalog.cuda_of(binary),
        "package": owner and owner.name,
    }


def examine_imports(
    names: Sequence[str], timeout: float, progress: Callable[[str], None]
) -> Report:
    """Import `names` in order in a fresh process, and report on it as it last stood."""
    for name in names:
        imports.check_name(name)
    results: list[Report] = []
    with functions.FreshProcess() as child:

        def residents() -> list[LoadedLibrary]:
            return list(child.call(sending.pickled(already_loaded.libraries, "a call"), "a look"))

        host = residents()
        for name in names:
            progress(f"importing {name}")
            error = failure = None
            output = ""
            try:
                error, refusal = child.call(
                    sending.pickled(partial(_import, name), name), name, timeout
                )
                failure = refusal and Failure(None, refusal)
                host = host if error else residents()
            except ChildDiedError as death:
                failure, output = child.failure, death.output
                error = f"the process {failure.text if failure else 'ended'}"
            attempts = []
            if failure:
                progress(f"finding out why {name} failed")
                attempts.append(imports.explain(name, failure, output, host, timeout).to_dict())
            results.append({"module": name, "ok": not error, "error": error, "attempts": attempts})
            if error:
                break
    libraries = [_loaded_library(r, e) for r in host if (e := catalog.by_file_name(r.key))]
    modules = [Module(r.file, r.soname, r.deleted) for r in host]
    return _report([each for each in libraries if each], findings(modules), results)


def _import(name: str) -> tuple[str | None, str | None]:
    """In the child: the exception as text, and the system loader's refusal behind it."""
    try:
        importlib.import_module(name)
    except BaseException as error:
        return f"{type(error).__name__}: {error}", child_python.loader_refusal(error)
    return None, None


def _loaded_library(resident: LoadedLibrary, entry: catalog.Entry) -> Report | None:
    if entry.is_part:
        return None
    found = {"name": entry.name, "ok": True, "path": resident.file, "attempts": [], "shadowed": []}
    return found | {"error": None} | _facts(resident.file, "loaded")


def _report(libraries: list[Report], problems: list[Conflict], imported: list[Report]) -> Report:
    failed = [each for each in libraries if not each["ok"] and not is_excused(each)]
    is_fine = not failed and all(each["ok"] for each in imported)
    return {
        "ok": is_fine and not any(problem.severity == "error" for problem in problems),
        "driver": {"path": driver.library(), "version": driver.version()},
        "imports": imported,
        "libraries": libraries,
        "problems": [problem.to_dict() for problem in problems],
    }


def is_excused(library: Report) -> bool:
    """Whether it fails as it would on any healthy machine with these packages and no GPU."""
    entry, no_driver = (
        nvidia.by_name(library["name"]),
        remedies.for_absent(catalog.by_name("cuda"), ""),
    )
    return any(
        attempt["status"] == "missing-dependency"
        and (no_driver in attempt["message"] or (entry and entry.is_optional))
        for attempt in library["attempts"]
    )
