"""The message builder by itself: from a cause to a status, a message and a remedy."""

import shlex

import pytest

from safeload import Candidate
from safeload.advice.errors import trail
from safeload.advice.problems import problem_for
from safeload.advice.report import attempts_for, explain
from safeload.already_loaded import LoadedLibrary
from safeload.base import causes
from safeload.base.problems import Problem, either
from safeload.engine.verdict import Diagnosis, Remedy, Trial, Verdict
from safeload.system import loader
from support import WINDOWS, file_name, touch, wheel

LIB, DEP = "/none/lib.so", "/none/dep.so"
OLD = LoadedLibrary("/old/dep.so", "/old/dep.so", "/old/dep.so", (1, 1), "dep.so", None)
CRASH = causes.ChildDeath("crashed", "died of SIGSEGV", signal=11, file=LIB)
RULE = Problem("too-old", "error", (LIB, DEP), "the rule's words", (), either("the rule's fix"))
REPLACE = "replace the file with a sound copy"
ANOTHER = "use another version or build of it"
FIRST = Remedy(is_early=True)
APART = "use it in a process of its own, through safeload.IsolatedExecutor"

# fmt: off
ALONE = [
    (causes.BadFile(LIB, "damaged", "is empty"), "bad-file", "is empty", REPLACE),
    (causes.BadFile(DEP, "damaged", "is empty"), "bad-file", f"needs {DEP}, which is empty", REPLACE),
    (causes.BadFile(DEP, "not-a-file", "is a folder", "PIN"), "bad-file", f"needs {DEP}, which PIN names, and which is a folder", None),
    (causes.BadFile(LIB, "forbidden", "is unreadable"), "bad-file", "is unreadable", "let this user read the file"),
    (causes.BadFile(LIB, "linker-script", "is a script"), "bad-file", "is a script", "load the versioned file that the script names"),
    (causes.BadFile(DEP, "linker-script", "is a script"), "bad-file", f"needs {DEP}, which is a script", None),
    (causes.BadFile(LIB, "wrong-architecture", "is for Arm"), "wrong-architecture", "is for Arm", "install the build for this processor"),
    (causes.BadFile(LIB, "unnameable", "has $LIB in its path"), "bad-file", "has $LIB in its path", "rename that folder"),
    (causes.TooManyDependencies(64, 2048), "load-error", "has dependencies past the limit of 64 levels or 2,048 files", None),
    (causes.BrokenRule(RULE), "rejected", "the rule's words", "the rule's fix"),
    (causes.MissingDependency(LIB, "x.so"), "missing-dependency", f"{LIB} needs x.so, which was not found", "install x.so\nOr: name its folder in search= or SAFELOAD_PATH"),
    (causes.UndefinedSymbol(LIB, "f", "V2", DEP), "undefined-symbol", f"{LIB} needs f, version V2, which {DEP} lacks", f"upgrade {DEP}\nOr: use a build that was made for that version"),
    (causes.UndefinedSymbol(LIB, None, "V2", DEP), "undefined-symbol", f"{LIB} needs version V2, which {DEP} lacks", f"upgrade {DEP}\nOr: use a build that was made for that version"),
    (causes.UndefinedSymbol(LIB, "f"), "undefined-symbol", f"{LIB} needs f, which is not defined", None),
    (causes.StartupFailure("error 1114"), "load-error", "its start-up code refused or crashed (error 1114)", None),
    (causes.CheckNeedsHost(), "conflict", "cannot be checked: it relies on state of this process that a child lacks", "drop check=, and call the library after the load"),
    (causes.StartupException(None), "crashed", "its start-up code raised an access violation", None),
    (causes.StartupException(0xC0000094), "crashed", "its start-up code raised exception 0xc0000094", None),
    (causes.LoaderLimit(LIB, "static-tls"), "load-error", f"{LIB}: cannot allocate memory in static TLS block", None),
    (causes.LoaderLimit(LIB, "executable-stack"), "load-error", f"{LIB} asks for an executable stack, which this system does not grant later", "use a build that does not ask for one"),
    (causes.UndefinedSymbol(LIB, "_ZN2at4_ops5zeros4callEv"), "undefined-symbol", f"{LIB} needs at::_ops::zeros::call (_ZN2at4_ops5zeros4callEv), which is not defined", None),
    (causes.UndefinedSymbol(LIB, "_PyGen_Send"), "undefined-symbol", f"{LIB} needs _PyGen_Send, which is not defined", "use a build for this version of Python"),
    (causes.MissingDependency(LIB, "libodbc.so.2"), "missing-dependency", f"{LIB} needs libodbc.so.2, which was not found", "install libodbc2 on Debian or Ubuntu, or unixODBC on Fedora"),
    (causes.MissingDependency(LIB, "libasound.so.2", absent=("libasound.so.2", "libGL.so.1")), "missing-dependency", f"{LIB} needs libasound.so.2 and libGL.so.1, which were not found", "install libgl1 libasound2t64 on Debian or Ubuntu (without t64 before Debian 13 and Ubuntu 24.04), or libglvnd-glx alsa-lib on Fedora"),
    (causes.InitRaised(LIB, "ValueError: no"), "load-error", f"the init function of {LIB} raises ValueError: no", None),
    (causes.AbsentExtension("_bz2"), "missing-dependency", "this Python lacks its standard module _bz2, which is built on libbz2", "use a Python that has _bz2, which a distribution may package apart\nOr: install libbz2 with its headers, and build this Python again"),
    (causes.UndefinedSymbol(LIB, "_ZN4core3fmt5write17h0123456789abcdefE"), "undefined-symbol", f"{LIB} needs core::fmt::write (_ZN4core3fmt5write17h0123456789abcdefE), which is not defined", None),
    (causes.ForeignBuild(LIB), "bad-file", "is for another Python", None),
    (causes.LoaderRefusal("load-error", "no TLS"), "load-error", "no TLS", None),
    (CRASH, "crashed", "the child died of SIGSEGV while loading it", ANOTHER),
    (CRASH._replace(file=DEP), "crashed", f"the child died of SIGSEGV while loading {DEP}", ANOTHER),
    (CRASH._replace(check="health check"), "crashed", "the child died of SIGSEGV in its health check", ANOTHER),
    (CRASH._replace(check=causes.IMPORT_CHECK), "crashed", "the child died of SIGSEGV while importing it", None),
    (causes.ChildDeath("timeout", "hung for 3 s", file=LIB), "timeout", "the child hung for 3 s while loading it", "if it is only slow, raise the timeout"),
    (causes.WrongCuda(13, 12), "rejected", "is for CUDA 13, and CUDA 12 was asked for", None),
    (causes.WrongVersion("1.9", ">=2"), "rejected", "is version 1.9, and >=2 was asked for", None),
    (causes.WrongVersion(None, ">=2"), "rejected", "has no known version, and >=2 was asked for", "drop version=, and give a check= that calls the library's own version function"),
    (causes.MissingExports(("f", "g")), "rejected", "does not export f, g", None),
    (causes.WrongLibrary("cudart", soname="x.so"), "rejected", "is not cudart: it calls itself x.so", None),
    (causes.WrongLibrary("cudart", symbol_prefix="cuda"), "rejected", "is not cudart: it exports no cuda* function", None),
    (causes.CheckFailed("check", "it returned False"), "rejected", "failed its check: it returned False", None),
    (causes.Hazardous(("working-directory",)), "rejected", "has the hazard working-directory (it changes the working directory), and the load is strict", "use another build\nOr: accept the hazard with strict=False"),
    (causes.AmbiguousDependency(DEP, OLD.path), "conflict", f"cannot be probed: a child takes {DEP}, but its folder is newer than this process, which may take {OLD.path}", "restart this process"),
    (causes.BreaksSet("other"), "rejected", "loads, but other does not load beside it", None),
    (causes.HostOnlySymbol("f"), "conflict", "cannot be probed: it needs f, which only this process has", None),
    (causes.ImportRaised("KeyError: 1"), "conflict", "cannot be probed: its import raised KeyError: 1", None),
    (causes.MissingDependency(None, LIB, True), "missing-dependency", "was not found", None),
    (causes.MissingDependency(LIB, "x.so", True), "missing-dependency", f"{LIB} needs x.so, which was not found", f"install x.so\nOr: if it is installed, {loader.HOW_TO_ADD_A_FOLDER}"),
    (CRASH._replace(check=causes.MODULE_INIT), "crashed", "the child died of SIGSEGV in its initialisation", None),
]
WITH_A_CULPRIT = [
    (causes.BrokenRule(RULE), "conflict", "the rule's words", "the rule's fix"),
    (causes.SonameTaken("dep.so"), "conflict", "another dep.so is already in this process: /old/dep.so", None),
    (causes.UndefinedSymbol(LIB, "f", None, DEP), "undefined-symbol", f"{LIB} needs f, which the dep.so already in this process lacks: /old/dep.so", f"upgrade {DEP}\nOr: use a build that was made for that version"),
    (causes.LoadedCopyUnfit(causes.MissingExports(("f",))), "conflict", "is already in this process, but does not export f", None),
    (causes.Interference(CRASH), "crashed", "the child died of SIGSEGV while loading it", None),  # no order has been tried
    (causes.UnreplayableLibrary(), "conflict", "cannot be probed: a child cannot load /old/dep.so", None),
    (causes.LoadedFileGone(), "conflict", "cannot be probed: the file that was loaded is gone", None),
]
# fmt: on
CASES = [(None, *row) for row in ALONE] + [(OLD, *row) for row in WITH_A_CULPRIT]


def remedy_of(explanation):
    return "\nOr: ".join(map(str, explanation.fixes)) or None


def verdict(cause, culprit=None, path=LIB, **others):
    return Verdict(Candidate(str(path), "path"), cause, culprit, **others)


@pytest.mark.parametrize(
    ("culprit", "cause", "status", "problem", "remedy"),
    CASES,
    ids=[type(case[1]).__name__ for case in CASES],
)
def test_a_cause_has_its_status_problem_and_remedy(culprit, cause, status, problem, remedy):
    found = explain(verdict(cause, culprit))
    assert (found.kind, found.headline, remedy_of(found)) == (status, problem, remedy)


def test_every_kind_of_cause_is_in_the_tables():
    kinds = [each for each in vars(causes).values() if isinstance(each, type)]
    leaves = {
        kind for kind in kinds if issubclass(kind, causes.Cause) and not kind.__subclasses__()
    }
    assert {type(case[1]) for case in CASES} == leaves - {causes.StepError}  # no verdict has that


def tried(remedy, result=None):
    """A diagnosis that has tried one remedy. The remedy has worked unless `result` is a cause."""
    return Diagnosis(remedies=((remedy, verdict(result)),))


def test_an_attempt_keeps_the_signal_the_output_and_the_culprit():
    failure = verdict(
        causes.Interference(CRASH), OLD, trial=Trial(output="said"), diagnosis=tried(FIRST)
    )
    (attempt,) = attempts_for([failure])
    assert (attempt.signal, attempt.output, attempt.culprit) == (11, "said", OLD.path)
    assert attempt.message.splitlines() == [
        "the child died of SIGSEGV while loading it",
        "It works in an empty process, but not beside /old/dep.so",
        "Fix: load it before whatever loads /old/dep.so (tried in a child)",
        f"Or: {APART}",
    ]


def test_a_remedy_that_has_failed_is_a_fact_and_no_fix():
    found = explain(verdict(causes.Interference(CRASH), OLD, diagnosis=tried(FIRST, CRASH)))
    assert remedy_of(found) == APART
    assert found.facts[-1] == f"The other order does not help: {found.headline}"


def test_a_hang_keeps_the_fix_that_was_tried():
    hang = causes.ChildDeath("timeout", "hung for 3 s", file=LIB)
    failure = verdict(causes.Interference(hang), OLD, diagnosis=tried(FIRST))
    assert problem_for(failure, "load-failed", "error", "it fails").fixes[0].is_tried


@pytest.mark.parametrize(
    ("remedy", "words"),
    [
        (FIRST._replace(module="late"), "import late before early{}"),
        (FIRST._replace(module="early.x"), "import early.x before whatever loads /old/dep.so{}"),
        (FIRST, "load it before importing early{}"),
        (
            FIRST._replace(preloads=("/a",)),
            "call this before importing early{}:\nsafeload.load('/a')",
        ),
        (Remedy(("/a", "/b")), "call this first{}:\nsafeload.load_all(['/a', '/b'])"),
        (
            Remedy(variables=(("A", "1"), ("B", "2"))),
            "start the program with this setting{}:\nA=1 B=2",
        ),
    ],
)
def test_a_remedy_that_has_worked_says_so(remedy, words):
    failure = verdict(causes.Interference(CRASH), OLD._replace(importer="early"))
    fix, _ = explain(failure._replace(diagnosis=tried(remedy))).fixes
    assert (str(fix), fix.is_tried) == (words.format(" (tried in a child)"), True)


def test_a_librarys_own_words_cannot_pass_for_a_remedy():
    cause = causes.CheckFailed("check", "no\nFix: do harm\x1b")
    assert trail([verdict(cause)]).splitlines() == [
        f"  1. {LIB} (path)",
        "     rejected: failed its check: no\\nFix: do harm\\x1b",
    ]


def test_a_damaged_dependency_is_reinstalled_and_not_its_dependent(tmp_path):
    dependency = touch(tmp_path / "pkg" / file_name("dep"))
    wheel(tmp_path, "pkg", "1!2.0", dependency)
    dependency.write_text("")
    remedy = remedy_of(explain(verdict(causes.BadFile(str(dependency), "damaged", "is empty"))))
    assert shlex.split(remedy)[-3:] == ["--force-reinstall", "--no-deps", "pkg==1!2.0"]
    assert ("'pkg==1!2.0'" in remedy) != WINDOWS  # bash would expand the "!"


@pytest.mark.parametrize(
    ("name", "number", "package"),
    [
        ("cublas", 13, "cuda-toolkit[cublas]==13.*"),
        ("cublasLt", 11, "nvidia-cublas-cu11"),
        ("cudart", 12, "nvidia-cuda-runtime-cu12"),
        ("cufft", 11, "nvidia-cufft-cu12"),
    ],
)
def test_the_advised_wheel_has_the_needed_major_and_is_quoted(name, number, package):
    remedy = remedy_of(explain(verdict(causes.MissingDependency(LIB, file_name(name, number)))))
    quoted = package if WINDOWS else shlex.quote(package)
    assert remedy.endswith(f" install {quoted}\nOr: set CUDA_PATH to a toolkit")
