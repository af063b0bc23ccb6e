"""The one place where a cause gets its status, its message and its remedy."""

from __future__ import annotations

from .. import catalog, causes
from ..already_loaded import LoadedLibrary
from ..already_loaded.importers import importer_of
from . import Explanation, remedies

_HAZARDS = {
    "fails-at-exit": "with it loaded, a normal exit crashes or hangs",
    "floating-point": "it changes flush-to-zero, rounding or traps, which safeload undoes",
    "signals": "it changes how SIGINT, SIGTERM or SIGPIPE is handled, or arms a timer",
    "working-directory": "it changes the working directory",
    "descriptors": "it closes or replaces stdin, stdout or stderr",
    "replaced-dependency": "it binds to a loaded library whose file has since been replaced, "
    "so the child tested another file",
}


def explain_doubts(hazards: tuple[str, ...], skipped_preload: str | None) -> Explanation:
    """Explain what is amiss with a candidate that passed."""
    doubts = [_describe_hazards(hazards)] if hazards else []
    if skipped_preload:
        doubts.append(
            f"dependency {skipped_preload} failed to load on its own; loaded without preloading it"
        )
    return Explanation("ok", "; ".join(doubts))


def _describe_hazards(hazards: tuple[str, ...]) -> str:
    described = " and ".join(f"{hazard} ({_HAZARDS[hazard]})" for hazard in hazards)
    return f"has the {'hazard' if len(hazards) == 1 else 'hazards'} {described}"


def explain_cause(cause: causes.Cause, path: str, culprit: LoadedLibrary | None) -> Explanation:
    """Explain why the candidate at `path` failed. The problem's subject is that file."""
    match cause:
        case causes.BadFile():
            return _bad_file(cause, path)
        case causes.TooManyDependencies():
            limits = f"{cause.max_depth} levels or {cause.max_files:,} files"
            return Explanation("load-error", f"has dependencies past the limit of {limits}")
        case causes.MissingDependency():
            return _missing_dependency(cause)
        case causes.UndefinedSymbol():
            return _undefined_symbol(cause, culprit)
        case causes.StartupException():
            exception = f"exception {cause.code:#010x}" if cause.code else "an access violation"
            return Explanation("crashed", f"its start-up code raised {exception}")
        case causes.LoaderRefusal():
            return Explanation(cause.status, cause.text)
        case causes.ChildDeath():
            return _death(cause, path)
        case causes.BrokenRule():
            return _broken_rule(cause, culprit)
        case causes.Unmet():
            return Explanation("rejected", _unmet(cause))
        case causes.Hazardous():
            problem = f"{_describe_hazards(cause.hazards)}, and the load is strict"
            return Explanation("rejected", problem, remedies.for_hazards(cause.hazards))
        case causes.AmbiguousDependency():
            problem = (
                f"cannot be probed: a child takes {cause.childs_file}, but its folder is newer "
                f"than this process, which may take {cause.other_file}"
            )
            return Explanation("conflict", problem, "restart this process")
        case causes.SpoilsSet():
            return Explanation("rejected", f"loads, but {cause.member} does not load beside it")
        case causes.Unproven():
            return Explanation("conflict", f"cannot be probed: {_unproven(cause, culprit)}")
        case causes.SonameTaken() if culprit:
            problem = f"another {cause.soname} is already in this process: {_describe(culprit)}"
            return Explanation("conflict", problem, remedies.call_earlier(culprit))
        case causes.LoadedCopyUnfit() if culprit:
            problem = f"is already in this process, but {_unmet(cause.reason)}"
            return Explanation("conflict", problem, remedies.call_earlier(culprit))
        case causes.Interference() if culprit:
            return explain_cause(cause.symptom, path, None)._replace(
                finding=f"It works in an empty process, but not beside {_describe(culprit)}",
                remedy=remedies.keep_apart(cause, culprit),
            )
    raise NotImplementedError(cause)


def _bad_file(cause: causes.BadFile, path: str) -> Explanation:
    if cause.pin_variable:
        problem = f"needs {cause.file}, which {cause.pin_variable} names, and which {cause.detail}"
    elif cause.file != path:
        problem = f"needs {cause.file}, which {cause.detail}"
    else:
        problem = cause.detail
    remedy = remedies.repair(cause, is_dependency=cause.file != path)
    if cause.defect == "wrong-architecture":
        return Explanation("wrong-architecture", problem, remedy)
    return Explanation("bad-file", problem, remedy)


def _missing_dependency(cause: causes.MissingDependency) -> Explanation:
    problem = "was not found"
    if cause.dependent:
        problem = f"{cause.dependent} needs {cause.name}, which {problem}"
    if cause.is_loaders_search:
        return Explanation("missing-dependency", problem, remedies.show_to_loader(cause.name))
    remedy = remedies.install(catalog.by_file_name(cause.name), cause.name)
    return Explanation("missing-dependency", problem, remedy)


def _undefined_symbol(cause: causes.UndefinedSymbol, culprit: LoadedLibrary | None) -> Explanation:
    needed = [cause.symbol] if cause.symbol else []
    if cause.version:
        needed.append(f"version {cause.version}")
    needs = f"{cause.dependent} needs {', '.join(needed)}"

    if culprit:
        problem = f"{needs}, which the {culprit.key} already in this process lacks: "
        problem += _describe(culprit)
    elif cause.provider:
        problem = f"{needs}, which {cause.provider} lacks"
    else:
        problem = f"{needs}, which is not defined"

    if culprit and cause.better_copy:
        remedy = remedies.load_first(cause.better_copy, culprit)
    elif cause.provider:
        remedy = f"upgrade {cause.provider}"
    else:
        remedy = "first load the library that defines it, with scope='global', or use another build"
    return Explanation("undefined-symbol", problem, remedy)


def _death(cause: causes.ChildDeath, path: str) -> Explanation:
    if cause.check == causes.IMPORT_CHECK:  # the module's own file is rarely the one at fault
        return Explanation(cause.status, f"the child {cause.fate} while importing it")
    file = cause.file or path
    if cause.check:
        when = f"in its {cause.check}"
    elif file == path:
        when = "while loading it"
    else:
        when = f"while loading {file}"
    problem = f"the child {cause.fate} {when}"
    if cause.status == "timeout":
        return Explanation("timeout", problem, "if it is only slow, raise the timeout")
    if cause.check == causes.MODULE_INIT:  # which runs other modules' code too
        return Explanation(cause.status, problem)
    return Explanation(cause.status, problem, remedies.reinstall(file))


def _broken_rule(cause: causes.BrokenRule, culprit: LoadedLibrary | None) -> Explanation:
    problem, remedy = cause.conflict.message, cause.conflict.remedy
    if culprit is None:
        return Explanation("rejected", problem, remedy)
    if cause.better_copy:
        remedy = remedies.load_first(cause.better_copy, culprit)
    return Explanation("conflict", problem, remedy)


def _unmet(cause: causes.Unmet) -> str:
    match cause:
        case causes.WrongCuda():
            return f"is for CUDA {cause.found}, and CUDA {cause.wanted} was asked for"
        case causes.WrongVersion(found=None):
            return f"has no known version, and {cause.wanted} was asked for"
        case causes.WrongVersion():
            return f"is version {cause.found}, and {cause.wanted} was asked for"
        case causes.MissingExports():
            return f"does not export {', '.join(cause.symbols)}"
        case causes.Impostor(soname=None):
            return f"is not {cause.name}: it exports no {cause.symbol_prefix}* function"
        case causes.Impostor():
            return f"is not {cause.name}: it calls itself {cause.soname}"
        case causes.CheckFailed():
            return f"failed its {cause.check}: {cause.detail}"
    raise NotImplementedError(cause)


def _unproven(cause: causes.Unproven, culprit: LoadedLibrary | None) -> str:
    match cause:
        case causes.UnreplayableLibrary() if culprit:
            return f"a child cannot load {culprit.path}"
        case causes.LoadedFileGone():
            return "the file that was loaded is gone"
        case causes.ImportRaised():
            return f"its import raised {cause.text}"
        case causes.HostOnlySymbol():
            return f"it needs {cause.symbol}, which only this process has"
    raise NotImplementedError(cause)


def _describe(library: LoadedLibrary) -> str:
    description = catalog.describe(library.intact) if library.intact else library.path
    importer = importer_of(library)
    return f"{description}, which import {importer} loaded" if importer else description
