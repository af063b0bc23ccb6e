"""Gives each cause its status, its message and its usual remedy."""

from __future__ import annotations

import os

from ..already_loaded import LoadedLibrary
from ..base import causes
from ..base.text import one_line, shell_command
from ..catalog import installers
from ..engine.verdict import Verdict
from ..system import process
from . import Explanation, packages, remedies
from .missing import explain_missing
from .symbols import explain_symbol

_FOR_THIS_PROCESSOR = "use a build for this processor, or build it from source here"
_OTHER_PROCESSOR = "so it was probably built for another processor"
_HAZARDS = {
    "fails-at-exit": "with it loaded, a normal exit crashes or hangs",
    "floating-point": "it changes flush-to-zero, rounding or traps",
    "signals": "it changes how SIGINT, SIGTERM or SIGPIPE is handled, or arms a timer",
    "working-directory": "it changes the working directory",
    "descriptors": "it closes or replaces stdin, stdout or stderr",
    "replaced-dependency": "it binds to a loaded library whose file has since been replaced, "
    "so the child tested another file",
}


def explain_caveats(hazards: tuple[str, ...], skipped_preload: str | None) -> Explanation:
    """Explain the hazards of a candidate that passed, and a preload that was skipped."""
    caveats = [describe_hazards(hazards)] if hazards else []
    if "floating-point" in hazards:
        caveats.append("a load through safeload puts the floating-point mode back")
    if skipped_preload:
        caveats.append(
            f"dependency {skipped_preload} failed to load on its own; loaded without preloading it"
        )
    return Explanation("ok", "; ".join(caveats))


def explain_failure(verdict: Verdict) -> Explanation:
    """Explain why a candidate failed. That file is the problem's implied subject.

    The facts that follow the problem name the packages, the other files that an import tried, and
    a remedy that has failed. Packages that have overwritten each other outrank any other remedy.
    """
    explanation = explain_cause(verdict)
    facts, remedy = list(explanation.facts), explanation.remedy
    if frame := verdict.frame:
        function = frame.function if frame.symbol else "a function with no name"
        facts.insert(0, f"The child was in {function}, of {os.path.basename(frame.library)}")
    if not isinstance(verdict.cause, causes.Unmet | causes.Unproven | causes.ForeignBuild):
        facts += filter(None, [packages.describe_packages(verdict, explanation.problem)])
    if verdict.alternatives:
        others = [_alternative(each, verdict) for each in verdict.alternatives]
        facts.append(f"The import also tried {'; '.join(others)}")
    if verdict.trials and not verdict.working_remedies:
        failed_remedy, result = verdict.trials[0]
        facts.append(f"{remedies.what_was_tried(failed_remedy)} does not help: {_brief(result)}")
    if explanation.status != "rejected" and (overwriting := packages.overwriting_behind(verdict)):
        facts.append(overwriting.message)
        remedy = overwriting.remedy
    return explanation._replace(facts=tuple(facts), remedy=remedy)


def _alternative(other: Verdict, main: Verdict) -> str:
    """Say briefly what sets another attempt apart from the one that is explained."""
    assert other.failed_load is not None
    path = other.failed_load.call.path
    if not os.path.isfile(path):
        return path
    if not isinstance(other.cause, causes.MissingDependency):
        return f"{os.path.basename(path)}: {_brief(other)}"
    shared = main.cause.absent if isinstance(main.cause, causes.MissingDependency) else ()
    own = [name for name in other.cause.absent if name not in shared] or [other.cause.name]
    return f"{os.path.basename(path)}, which needs {packages.first_and_count(own)}"


def _brief(verdict: Verdict) -> str:
    if isinstance(verdict.cause, causes.ImportRaised):
        return f"the import raises {one_line(verdict.cause.text, 200)}"
    return explain_cause(verdict).problem


def explain_cause(verdict: Verdict) -> Explanation:
    """Explain a failure's cause alone."""
    cause, path, culprit = verdict.cause, verdict.candidate.path, verdict.culprit
    match cause:
        case causes.BadFile():
            return _bad_file(cause, path)
        case causes.ForeignBuild():
            return _foreign_build(cause.file) or Explanation("bad-file", "is for another Python")
        case causes.InitRaised():
            problem = f"the init function of {cause.file} raises {one_line(cause.text)}"
            remedy = packages.change_either_side(cause.file, packages.peers_of(verdict))
            return Explanation("load-error", problem, remedy)
        case causes.TooManyDependencies():
            limits = f"{cause.max_depth} levels or {cause.max_files:,} files"
            return Explanation("load-error", f"has dependencies past the limit of {limits}")
        case causes.MissingDependency():
            return explain_missing(cause, verdict)
        case causes.UndefinedSymbol():
            return explain_symbol(cause, verdict)
        case causes.StartupException():
            return _startup_exception(cause)
        case causes.LoaderLimit():
            return _no_room(cause, verdict)
        case causes.LoaderRefusal():
            return Explanation(cause.status, cause.text)
        case causes.ChildDeath():
            return _death(cause, verdict)
        case causes.BrokenRule():
            remedy = remedies.tried(verdict) or cause.conflict.remedy
            return Explanation(
                "conflict" if culprit else "rejected", cause.conflict.message, remedy
            )
        case causes.Unmet():
            return Explanation("rejected", _unmet(cause), _for_unmet(cause))
        case causes.Hazardous():
            problem = f"{describe_hazards(cause.hazards)}, and the load is strict"
            if cause.hazards == ("replaced-dependency",):
                return Explanation("rejected", problem, "restart this process")
            remedy = "use another build, or accept the hazard with strict=False"
            return Explanation("rejected", problem, remedy)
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
            return Explanation(
                "conflict", problem, remedies.tried(verdict) or "remove one of the copies"
            )
        case causes.LoadedCopyUnfit() if culprit:
            problem = f"is already in this process, but {_unmet(cause.reason)}"
            remedy = remedies.tried(verdict) or _for_unmet(cause.reason)
            return Explanation("conflict", problem, remedy)
        case causes.Interference() if culprit:
            return _interference(cause, verdict, culprit)
    raise NotImplementedError(cause)


def describe_hazards(hazards: tuple[str, ...]) -> str:
    """Say what harm a library does although it loads."""
    described = " and ".join(f"{hazard} ({_HAZARDS[hazard]})" for hazard in hazards)
    return f"has the {'hazard' if len(hazards) == 1 else 'hazards'} {described}"


def _bad_file(cause: causes.BadFile, path: str) -> Explanation:
    if cause.pin_variable:
        problem = f"needs {cause.file}, which {cause.pin_variable} names, and which {cause.detail}"
    elif cause.file != path:
        problem = f"needs {cause.file}, which {cause.detail}"
    else:
        problem = cause.detail
    if cause.defect in ("wrong-architecture", "other-format") and (
        foreign := _foreign_build(cause.file)
    ):
        problem, remedy = f"{problem}. {foreign.problem}", foreign.remedy
    else:
        remedy = _repair(cause, is_dependency=cause.file != path)
    if cause.defect == "wrong-architecture":
        return Explanation("wrong-architecture", problem, remedy)
    return Explanation("bad-file", problem, remedy)


def _repair(cause: causes.BadFile, is_dependency: bool) -> str | None:
    match cause.defect:
        case "damaged" | "other-format":
            return packages.replace_file(cause.file, is_defect_seen=True)
        case "forbidden":
            return "let this user read the file"
        case "unnameable":
            return "rename that folder"
        case "wrong-architecture":
            return "install the build for this processor"
        case "wheel":
            return f"{installers.add(cause.file)}, and then run safeload check"
        case "linker-script" if not is_dependency:
            return "load the versioned file that the script names"
    return None


def _foreign_build(path: str) -> Explanation | None:
    problem, package = packages.describe_foreign_build(path), packages.package_of(path)
    if problem is None or package is None:
        return None
    return Explanation("wrong-architecture", problem, installers.get_for_this_python(package))


def _death(cause: causes.ChildDeath, verdict: Verdict) -> Explanation:
    path, file = verdict.candidate.path, verdict.blamed_file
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
        problem, remedy = f"{problem}, {_OTHER_PROCESSOR}", _FOR_THIS_PROCESSOR
    elif cause.check == causes.CALLERS_CHECK:
        problem = f"loads, but the child {cause.ending} in the caller's check"
        remedy = "make sure that the check calls the library rightly; if it does, use another build"
        if cause.status == "timeout":
            remedy = "if the check is only slow, raise the timeout"
        remedy = remedies.tried(verdict) or remedy
    elif cause.status == "timeout":
        remedy = "if it is only slow, raise the timeout"
    elif cause.check in (causes.IMPORT_CHECK, causes.MODULE_INIT):
        # These run other modules' code too, so the file may not be at fault.
        remedy = packages.change_either_side(file, packages.peers_of(verdict))
    else:
        remedy = packages.replace_file(file, is_defect_seen=False)
    return Explanation(cause.status, problem, remedy)


def _startup_exception(cause: causes.StartupException) -> Explanation:
    exception = f"exception {cause.code:#010x}" if cause.code else "an access violation"
    problem = f"its start-up code raised {exception}"
    if process.is_illegal_instruction((None, cause.code)):
        return Explanation("crashed", f"{problem}, {_OTHER_PROCESSOR}", _FOR_THIS_PROCESSOR)
    return Explanation("crashed", problem)


def _no_room(cause: causes.LoaderLimit, verdict: Verdict) -> Explanation:
    tried = remedies.tried(verdict)
    if cause.resource == "static-tls":
        problem = f"{cause.file}: cannot allocate memory in static TLS block"
        return Explanation("load-error", problem, tried)
    problem = f"{cause.file} asks for an executable stack, which this system does not grant later"
    command = shell_command("patchelf", "--clear-execstack", cause.file)
    remedy = f"since few libraries really need one, {command}"
    return Explanation("load-error", problem, f"{tried}; or, {remedy}" if tried else remedy)


def _interference(
    cause: causes.Interference, verdict: Verdict, culprit: LoadedLibrary
) -> Explanation:
    """Explain a candidate that works in an empty process, but fails beside the culprit."""
    alone = explain_cause(verdict._replace(cause=cause.symptom, culprit=None))
    fact = f"It works in an empty process, but not beside {remedies.describe(culprit)}"
    remedy = remedies.tried(verdict) or remedies.IN_ITS_OWN_PROCESS
    return alone._replace(facts=(fact, *alone.facts), remedy=remedy)


def _for_unmet(cause: causes.Unmet) -> str | None:
    if isinstance(cause, causes.WrongVersion) and cause.found is None:
        return "drop version=, and give a check= that calls the library's own version function"
    return None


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
