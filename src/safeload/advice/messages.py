"""Gives each cause its status, its message and its usual fixes."""

from __future__ import annotations

import os

from ..already_loaded import LoadedLibrary
from ..base import causes
from ..base.problems import Fixes, Problem, either, fix
from ..base.results import Status
from ..base.text import listed, one_line
from ..catalog import installers
from ..engine.verdict import Verdict
from ..system import machine, process
from . import packages, remedies, with_status
from .missing import by_project, explain_missing
from .symbols import explain_symbol

FOR_THIS_PROCESSOR = either("use a build for this processor", "build it from source here")
_RESTART = either("restart this process")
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


def explain_caveats(hazards: tuple[str, ...], skipped_preload: str | None) -> Problem:
    """Explain the hazards of a candidate that passed, and a preload that was skipped."""
    caveats = [describe_hazards(hazards)] if hazards else []
    if "floating-point" in hazards:
        caveats.append("a load through safeload puts the floating-point mode back")
    if skipped_preload:
        caveats.append(
            f"dependency {skipped_preload} failed to load on its own; loaded without preloading it"
        )
    return with_status("ok", "; ".join(caveats))


def explain_failure(verdict: Verdict, names_owner: bool = True) -> Problem:
    """Explain why a candidate failed. That file is the headline's implied subject.

    The facts name the packages, the other files that an import tried, and a remedy that has failed.
    Without `names_owner`, the file's package is named only beside its peers. Packages that have
    overwritten each other outrank any other fix.
    """
    problem = explain_cause(verdict)
    facts, fixes = list(problem.facts), problem.fixes
    if frame := verdict.diagnosis.frame:
        function = frame.function if frame.symbol else "a function with no name"
        facts.insert(0, f"The child was in {function}, of {os.path.basename(frame.library)}")
    is_files_fault = not isinstance(verdict.cause, causes.Unmet | causes.Unproven)
    if is_files_fault and (package := packages.package_of(verdict.blamed_file)):
        if peers := packages.peers_of(verdict):
            facts.append(f"The failing file belongs to {package}, and uses {listed(peers)}")
        elif names_owner:
            facts.append(f"The failing file belongs to {package}")
    if others := verdict.diagnosis.alternatives:
        facts.append(f"The import also tried {'; '.join(map(_alternative, others))}")
    if verdict.diagnosis.remedies and not verdict.working_remedies:
        failed_remedy, result = verdict.diagnosis.remedies[0]
        facts.append(f"{remedies.what_was_tried(failed_remedy)} does not help: {_brief(result)}")
    if problem.kind != "rejected" and (overwriting := packages.overwriting_behind(verdict)):
        facts += [overwriting.headline, *overwriting.facts]
        fixes = overwriting.fixes
    return problem._replace(facts=tuple(facts), fixes=fixes)


def _alternative(other: Verdict) -> str:
    """Say briefly why another file that an import tried has failed."""
    assert other.trial.failed_load is not None
    path = other.trial.failed_load.call.path
    if not os.path.isfile(path):
        return path
    if isinstance(other.cause, causes.MissingDependency):
        lacking = other.cause.absent or [other.cause.name]
        return f"{os.path.basename(path)}, which needs {by_project(lacking)}"
    return f"{os.path.basename(path)}: {_brief(other)}"


def _brief(verdict: Verdict) -> str:
    if isinstance(verdict.cause, causes.ImportRaised):
        return f"the import raises {one_line(verdict.cause.text, 200)}"
    return explain_cause(verdict).headline


def explain_cause(verdict: Verdict) -> Problem:
    """Explain a failure's cause alone."""
    cause, path, culprit = verdict.cause, verdict.candidate.path, verdict.culprit
    match cause:
        case causes.BadFile():
            return _bad_file(cause, path)
        case causes.ForeignBuild():
            return _foreign_build(cause.file) or with_status("bad-file", "is for another Python")
        case causes.InitRaised():
            headline = f"the init function of {cause.file} raises {one_line(cause.text)}"
            fixes = packages.change_either_side(
                cause.file, packages.peers_of(verdict), is_coupled=True
            )
            return with_status("load-error", headline, fixes)
        case causes.AbsentExtension():
            return _absent_extension(cause.module)
        case causes.TooManyDependencies():
            limits = f"{cause.max_depth} levels or {cause.max_files:,} files"
            return with_status("load-error", f"has dependencies past the limit of {limits}")
        case causes.MissingDependency():
            return explain_missing(cause, verdict)
        case causes.UndefinedSymbol():
            return explain_symbol(cause, verdict)
        case causes.StartupException():
            return _startup_exception(cause)
        case causes.StartupFailure():
            return with_status("load-error", f"its start-up code refused or crashed ({cause.text})")
        case causes.LoaderLimit():
            return _no_room(cause, verdict)
        case causes.LoaderRefusal():
            return with_status(cause.status, cause.text)
        case causes.ChildDeath():
            return _death(cause, verdict)
        case causes.BrokenRule():
            status: Status = "conflict" if culprit else "rejected"
            rule = cause.problem
            return with_status(status, rule.message, remedies.tried(verdict) or rule.fixes)
        case causes.Unmet():
            return with_status("rejected", _unmet(cause), _for_unmet(cause))
        case causes.Hazardous():
            headline = f"{describe_hazards(cause.hazards)}, and the load is strict"
            if cause.hazards == ("replaced-dependency",):
                return with_status("rejected", headline, _RESTART)
            fixes = either("use another build", "accept the hazard with strict=False")
            return with_status("rejected", headline, fixes)
        case causes.AmbiguousDependency():
            headline = (
                f"cannot be probed: a child takes {cause.childs_file}, but its folder is newer "
                f"than this process, which may take {cause.other_file}"
            )
            return with_status("conflict", headline, _RESTART)
        case causes.BreaksSet():
            return with_status("rejected", f"loads, but {cause.member} does not load beside it")
        case causes.CheckNeedsHost():
            headline = "cannot be checked: it relies on state of this process that a child lacks"
            return with_status(
                "conflict", headline, either("drop check=, and call the library after the load")
            )
        case causes.Unproven():
            return with_status("conflict", f"cannot be probed: {_unproven(cause, culprit)}")
        case causes.SonameTaken() if culprit:
            headline = (
                f"another {cause.soname} is already in this process: {remedies.describe(culprit)}"
            )
            return with_status("conflict", headline, remedies.tried(verdict))
        case causes.LoadedCopyUnfit() if culprit:
            headline = f"is already in this process, but {_unmet(cause.reason)}"
            fixes = remedies.tried(verdict) or _for_unmet(cause.reason)
            return with_status("conflict", headline, fixes)
        case causes.Interference() if culprit:
            return _interference(cause, verdict, culprit)
    raise NotImplementedError(cause)


def describe_hazards(hazards: tuple[str, ...]) -> str:
    """Say what harm a library does although it loads."""
    described = " and ".join(f"{hazard} ({_HAZARDS[hazard]})" for hazard in hazards)
    return f"has the {'hazard' if len(hazards) == 1 else 'hazards'} {described}"


def _bad_file(cause: causes.BadFile, path: str) -> Problem:
    if cause.pin_variable:
        headline = f"needs {cause.file}, which {cause.pin_variable} names, and which {cause.detail}"
    elif cause.file != path:
        headline = f"needs {cause.file}, which {cause.detail}"
    else:
        headline = cause.detail
    if cause.defect in ("wrong-architecture", "other-format") and (
        foreign := _foreign_build(cause.file)
    ):
        headline, fixes = f"{headline}. {foreign.headline}", foreign.fixes
    else:
        fixes = _repair(cause, is_dependency=cause.file != path)
    if cause.defect == "wrong-architecture":
        return with_status("wrong-architecture", headline, fixes)
    return with_status("bad-file", headline, fixes)


def _repair(cause: causes.BadFile, is_dependency: bool) -> Fixes:
    match cause.defect:
        case "damaged" | "other-format":
            return packages.replace_file(cause.file, is_defect_seen=True)
        case "forbidden":
            return either("let this user read the file")
        case "unnameable":
            return either("rename that folder")
        case "wrong-architecture":
            return either("install the build for this processor")
        case "wheel":
            return either(fix(installers.add(cause.file), "and then run safeload check"))
        case "linker-script" if not is_dependency:
            return either("load the versioned file that the script names")
    return ()


def _absent_extension(module: str) -> Problem:
    library = causes.OPTIONAL_EXTENSIONS[module]
    headline = f"this Python lacks its standard module {module}, which is built on {library}"
    fixes = either(
        f"use a Python that has {module}, which a distribution may package apart",
        f"install {library} with its headers, and build this Python again",
    )
    return with_status("missing-dependency", headline, fixes)


def _foreign_build(path: str) -> Problem | None:
    headline, package = packages.describe_foreign_build(path), packages.package_of(path)
    if headline is None or package is None:
        return None
    fixes = either(installers.get_for_this_python(package))
    return with_status("wrong-architecture", headline, fixes)


def _death(cause: causes.ChildDeath, verdict: Verdict) -> Problem:
    path, file = verdict.candidate.path, verdict.blamed_file
    if cause.check == causes.IMPORT_CHECK:
        when = "while importing it"
    elif cause.check:
        when = f"in its {cause.check}"
    elif file == path:
        when = "while loading it"
    else:
        when = f"while loading {file}"
    headline = f"the child {cause.ending} {when}"

    if process.is_illegal_instruction((cause.signal, cause.exit_code)):
        return with_status(cause.status, f"{headline}, {_OTHER_PROCESSOR}", FOR_THIS_PROCESSOR)
    limits = machine.tight_limits()
    if cause.check == causes.CALLERS_CHECK:
        headline = f"loads, but the child {cause.ending} in the caller's check"
        fixes = either("make sure that the check calls the library rightly", "use another build")
        if cause.status == "timeout":
            fixes = either("if the check is only slow, raise the timeout")
    elif cause.status == "timeout":
        fixes = either("if it is only slow, raise the timeout")
    elif limits:  # the file may be sound
        fixes = ()
    elif verdict.trial.fails_only_in_fork:
        fixes = either(remedies.IN_ITS_OWN_PROCESS)
    elif cause.check in (causes.IMPORT_CHECK, causes.MODULE_INIT):
        # These run other modules' code too, so the file may not be at fault.
        fixes = packages.change_either_side(file, packages.peers_of(verdict))
    else:
        fixes = packages.replace_file(file, is_defect_seen=False)
    facts = [f"The process has {listed(limits)}"] if limits else []
    if verdict.trial.fails_only_in_fork:
        facts.append("That child was a fork of this process. A new child with its libraries passed")
    return with_status(cause.status, headline, remedies.tried(verdict) or fixes, *facts)


def _startup_exception(cause: causes.StartupException) -> Problem:
    exception = f"exception {cause.code:#010x}" if cause.code else "an access violation"
    headline = f"its start-up code raised {exception}"
    if process.is_illegal_instruction((None, cause.code)):
        return with_status("crashed", f"{headline}, {_OTHER_PROCESSOR}", FOR_THIS_PROCESSOR)
    return with_status("crashed", headline)


def _no_room(cause: causes.LoaderLimit, verdict: Verdict) -> Problem:
    tried = remedies.tried(verdict)
    if cause.resource == "static-tls":
        headline = f"{cause.file}: cannot allocate memory in static TLS block"
        return with_status("load-error", headline, tried)
    headline = f"{cause.file} asks for an executable stack, which this system does not grant later"
    return with_status(
        "load-error", headline, either(*tried, "use a build that does not ask for one")
    )


def _interference(cause: causes.Interference, verdict: Verdict, culprit: LoadedLibrary) -> Problem:
    """Explain a candidate that works in an empty process, but fails beside the culprit."""
    alone = explain_cause(verdict._replace(cause=cause.symptom, culprit=None))
    fact = f"It works in an empty process, but not beside {remedies.describe(culprit)}"
    return alone._replace(facts=(fact, *alone.facts), fixes=remedies.for_clash(verdict))


def _for_unmet(cause: causes.Unmet) -> Fixes:
    if isinstance(cause, causes.WrongVersion) and cause.found is None:
        return either(
            "drop version=, and give a check= that calls the library's own version function"
        )
    return ()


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
