"""Gives each cause its status, its message and its usual remedy."""

from __future__ import annotations

from ..already_loaded import LoadedLibrary
from ..base import causes
from ..system import process
from . import Explanation, remedies
from .missing import explain_missing
from .symbols import explain_symbol

_OTHER_PROCESSOR = "so it was probably built for another processor"
_HAZARDS = {
    "fails-at-exit": "with it loaded, a normal exit crashes or hangs",
    "floating-point": "it changes flush-to-zero, rounding or traps, which safeload undoes",
    "signals": "it changes how SIGINT, SIGTERM or SIGPIPE is handled, or arms a timer",
    "working-directory": "it changes the working directory",
    "descriptors": "it closes or replaces stdin, stdout or stderr",
    "replaced-dependency": "it binds to a loaded library whose file has since been replaced, "
    "so the child tested another file",
}


def explain_caveats(hazards: tuple[str, ...], skipped_preload: str | None) -> Explanation:
    """Explain the hazards of a candidate that passed, and a preload that was skipped."""
    caveats = [_describe_hazards(hazards)] if hazards else []
    if skipped_preload:
        caveats.append(
            f"dependency {skipped_preload} failed to load on its own; loaded without preloading it"
        )
    return Explanation("ok", "; ".join(caveats))


def explain_cause(cause: causes.Cause, path: str, culprit: LoadedLibrary | None) -> Explanation:
    """Explain why the candidate at `path` failed. That file is the problem's implied subject."""
    match cause:
        case causes.BadFile():
            return _bad_file(cause, path)
        case causes.TooManyDependencies():
            limits = f"{cause.max_depth} levels or {cause.max_files:,} files"
            return Explanation("load-error", f"has dependencies past the limit of {limits}")
        case causes.MissingDependency():
            return explain_missing(cause)
        case causes.UndefinedSymbol():
            return explain_symbol(cause, culprit)
        case causes.StartupException():
            return _startup_exception(cause)
        case causes.LoaderLimit():
            return _no_room(cause)
        case causes.LoaderRefusal():
            return Explanation(cause.status, cause.text)
        case causes.ChildDeath():
            return _death(cause, path)
        case causes.BrokenRule():
            return _broken_rule(cause, culprit)
        case causes.Unmet():
            return Explanation("rejected", _unmet(cause), remedies.for_unmet(cause))
        case causes.Hazardous():
            problem = f"{_describe_hazards(cause.hazards)}, and the load is strict"
            return Explanation("rejected", problem, remedies.for_hazards(cause.hazards))
        case causes.AmbiguousDependency():
            problem = (
                f"cannot be probed: a child takes {cause.childs_file}, but its folder is newer "
                f"than this process, which may take {cause.other_file}"
            )
            return Explanation("conflict", problem, "restart this process")
        case causes.BreaksSet():
            return Explanation("rejected", f"loads, but {cause.member} does not load beside it")
        case causes.Unproven():
            return Explanation("conflict", f"cannot be probed: {_unproven(cause, culprit)}")
        case causes.SonameTaken() if culprit:
            problem = (
                f"another {cause.soname} is already in this process: {remedies.describe(culprit)}"
            )
            return Explanation("conflict", problem, remedies.call_earlier(culprit))
        case causes.LoadedCopyUnfit() if culprit:
            problem = f"is already in this process, but {_unmet(cause.reason)}"
            remedy = remedies.for_unmet(cause.reason) or remedies.call_earlier(culprit)
            return Explanation("conflict", problem, remedy)
        case causes.Interference() if culprit:
            return _interference(cause, path, culprit)
    raise NotImplementedError(cause)


def _describe_hazards(hazards: tuple[str, ...]) -> str:
    described = " and ".join(f"{hazard} ({_HAZARDS[hazard]})" for hazard in hazards)
    return f"has the {'hazard' if len(hazards) == 1 else 'hazards'} {described}"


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


def _death(cause: causes.ChildDeath, path: str) -> Explanation:
    file = cause.file or path
    if cause.check == causes.IMPORT_CHECK:
        when = "while importing it"
    elif cause.check:
        when = f"in its {cause.check}"
    elif file == path:
        when = "while loading it"
    else:
        when = f"while loading {file}"
    problem = f"the child {cause.ending} {when}"

    remedy: str | None
    if process.is_illegal_instruction((cause.signal, cause.exit_code)):
        problem, remedy = f"{problem}, {_OTHER_PROCESSOR}", remedies.FOR_THIS_PROCESSOR
    elif cause.check == causes.CALLERS_CHECK:
        problem = f"loads, but the child {cause.ending} in the caller's check"
        remedy = remedies.for_crashed_check(cause)
    elif cause.status == "timeout":
        remedy = "if it is only slow, raise the timeout"
    elif cause.check in (causes.IMPORT_CHECK, causes.MODULE_INIT):
        remedy = None  # these run other modules' code too, so the file may not be at fault
    else:
        remedy = remedies.replace_crashing(file)
    return Explanation(cause.status, problem, remedy)


def _startup_exception(cause: causes.StartupException) -> Explanation:
    exception = f"exception {cause.code:#010x}" if cause.code else "an access violation"
    problem = f"its start-up code raised {exception}"
    if process.is_illegal_instruction((None, cause.code)):
        return Explanation("crashed", f"{problem}, {_OTHER_PROCESSOR}", remedies.FOR_THIS_PROCESSOR)
    return Explanation("crashed", problem)


def _no_room(cause: causes.LoaderLimit) -> Explanation:
    if cause.resource == "static-tls":
        problem = f"{cause.file}: cannot allocate memory in static TLS block"
        return Explanation("load-error", problem, remedies.reserve_tls(cause.file))
    problem = f"{cause.file} asks for an executable stack, which this system does not grant later"
    return Explanation("load-error", problem, remedies.allow_executable_stack(cause.file))


def _interference(cause: causes.Interference, path: str, culprit: LoadedLibrary) -> Explanation:
    """Explain a candidate that works in an empty process, but fails beside the culprit."""
    alone = explain_cause(cause.symptom, path, None)
    diagnosis = f"It works in an empty process, but not beside {remedies.describe(culprit)}"
    remedy = remedies.keep_apart(cause, culprit)
    if isinstance(cause.symptom, causes.LoaderLimit):  # the culprit only used up a limited resource
        remedy = f"{remedy}, or {alone.remedy}" if cause.works_if_first else alone.remedy or remedy
    return alone._replace(diagnosis=diagnosis, remedy=remedy)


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
        case causes.WrongLibrary(soname=None):
            return f"is not {cause.name}: it exports no {cause.symbol_prefix}* function"
        case causes.WrongLibrary():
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
