"""The message builder by itself: from a cause to a status, a message and a remedy."""

import shlex

import pytest

from safeload import Candidate, Conflict
from safeload.advice.errors import trail
from safeload.advice.report import attempts_for, explain
from safeload.already_loaded import LoadedLibrary
from safeload.base import causes
from safeload.engine.verdict import Verdict
from safeload.system import loader
from support import WINDOWS, file_name, touch, wheel

LIB, DEP = "/none/lib.so", "/none/dep.so"
OLD = LoadedLibrary("/old/dep.so", "/old/dep.so", "/old/dep.so", (1, 1), "dep.so", None)
CRASH = causes.ChildDeath("crashed", "died of SIGSEGV", signal=11, file=LIB)
RULE = Conflict("too-old", "error", (LIB, DEP), "the rule's words", "the rule's fix")
REPLACE = "replace the file with a sound copy"
LOAD_NEW = "call safeload.load('/new/dep.so') before whatever loads /old/dep.so"
EARLIER = "make this call before whatever loads /old/dep.so, or remove that copy"
APART = "use it in a process of its own, as with safeload.run_isolated"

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
    (causes.MissingDependency(LIB, "x.so"), "missing-dependency", f"{LIB} needs x.so, which was not found", "install x.so, or name its folder in search= or SAFELOAD_PATH"),
    (causes.UndefinedSymbol(LIB, "f", "V2", DEP), "undefined-symbol", f"{LIB} needs f, version V2, which {DEP} lacks", f"upgrade {DEP}"),
    (causes.UndefinedSymbol(LIB, None, "V2", DEP), "undefined-symbol", f"{LIB} needs version V2, which {DEP} lacks", f"upgrade {DEP}"),
    (causes.UndefinedSymbol(LIB, "f"), "undefined-symbol", f"{LIB} needs f, which is not defined", "first load the library that defines it, with scope='global', or use another build"),
    (causes.StartupException(None), "crashed", "its start-up code raised an access violation", None),
    (causes.StartupException(0xC0000094), "crashed", "its start-up code raised exception 0xc0000094", None),
    (causes.LoaderLimit(LIB, "static-tls"), "load-error", f"{LIB}: cannot allocate memory in static TLS block", "start the program with GLIBC_TUNABLES=glibc.rtld.optional_static_tls=16384"),
    (causes.LoaderLimit(LIB, "executable-stack"), "load-error", f"{LIB} asks for an executable stack, which this system does not grant later", f"start the program with GLIBC_TUNABLES=glibc.rtld.execstack=2; or, since few libraries really need it, patchelf --clear-execstack {LIB}"),
    (causes.UndefinedSymbol(LIB, "_ZN2at4_ops5zeros4callEv"), "undefined-symbol", f"{LIB} needs at::_ops::zeros::call (_ZN2at4_ops5zeros4callEv), which is not defined", "first load the library that defines it, with scope='global', or use another build"),
    (causes.UndefinedSymbol(LIB, "_PyGen_Send"), "undefined-symbol", f"{LIB} needs _PyGen_Send, which is not defined", "use a build for this version of Python"),
    (causes.MissingDependency(LIB, "libodbc.so.2"), "missing-dependency", f"{LIB} needs libodbc.so.2, which was not found", "apt-get install libodbc2 on Debian or Ubuntu, or dnf install unixODBC on Fedora"),
    (causes.LoaderRefusal("load-error", "no TLS"), "load-error", "no TLS", None),
    (CRASH, "crashed", "the child died of SIGSEGV while loading it", REPLACE),
    (CRASH._replace(file=DEP), "crashed", f"the child died of SIGSEGV while loading {DEP}", REPLACE),
    (CRASH._replace(check="health check"), "crashed", "the child died of SIGSEGV in its health check", REPLACE),
    (CRASH._replace(check=causes.IMPORT_CHECK), "crashed", "the child died of SIGSEGV while importing it", None),
    (causes.ChildDeath("timeout", "hung for 3 s", file=LIB), "timeout", "the child hung for 3 s while loading it", "if it is only slow, raise the timeout"),
    (causes.WrongCuda(13, 12), "rejected", "is for CUDA 13, and CUDA 12 was asked for", None),
    (causes.WrongVersion("1.9", ">=2"), "rejected", "is version 1.9, and >=2 was asked for", None),
    (causes.WrongVersion(None, ">=2"), "rejected", "has no known version, and >=2 was asked for", "drop version=, and give a check= that calls the library's own version function"),
    (causes.MissingExports(("f", "g")), "rejected", "does not export f, g", None),
    (causes.WrongLibrary("cudart", soname="x.so"), "rejected", "is not cudart: it calls itself x.so", None),
    (causes.WrongLibrary("cudart", symbol_prefix="cuda"), "rejected", "is not cudart: it exports no cuda* function", None),
    (causes.CheckFailed("check", "it returned False"), "rejected", "failed its check: it returned False", None),
    (causes.Hazardous(("working-directory",)), "rejected", "has the hazard working-directory (it changes the working directory), and the load is strict", "use another build, or accept the hazard with strict=False"),
    (causes.AmbiguousDependency(DEP, OLD.path), "conflict", f"cannot be probed: a child takes {DEP}, but its folder is newer than this process, which may take {OLD.path}", "restart this process"),
    (causes.BreaksSet("other"), "rejected", "loads, but other does not load beside it", None),
    (causes.HostOnlySymbol("f"), "conflict", "cannot be probed: it needs f, which only this process has", None),
    (causes.ImportRaised("KeyError: 1"), "conflict", "cannot be probed: its import raised KeyError: 1", None),
    (causes.MissingDependency(None, LIB, True), "missing-dependency", "was not found", None),
    (causes.MissingDependency(LIB, "x.so", True), "missing-dependency", f"{LIB} needs x.so, which was not found", f"install x.so, or if it is installed, {loader.HOW_TO_ADD_A_FOLDER}"),
    (CRASH._replace(check=causes.MODULE_INIT), "crashed", "the child died of SIGSEGV in its initialisation", None),
]
WITH_A_CULPRIT = [
    (causes.BrokenRule(RULE), "conflict", "the rule's words", "the rule's fix"),
    (causes.BrokenRule(RULE, "/new/dep.so"), "conflict", "the rule's words", LOAD_NEW),
    (causes.SonameTaken("dep.so"), "conflict", "another dep.so is already in this process: /old/dep.so", EARLIER),
    (causes.UndefinedSymbol(LIB, "f", None, OLD.path, "/new/dep.so"), "undefined-symbol", f"{LIB} needs f, which the dep.so already in this process lacks: /old/dep.so", LOAD_NEW),
    (causes.LoadedCopyUnfit(causes.MissingExports(("f",))), "conflict", "is already in this process, but does not export f", EARLIER),
    (causes.Interference(CRASH, True), "crashed", "the child died of SIGSEGV while loading it", "load it before whatever loads /old/dep.so"),
    (causes.Interference(CRASH, True, "mod"), "crashed", "the child died of SIGSEGV while loading it", "import mod before whatever loads /old/dep.so"),
    (causes.Interference(CRASH, False), "crashed", "the child died of SIGSEGV while loading it", f"they fail in either order, so {APART}"),
    (causes.Interference(CRASH, None), "crashed", "the child died of SIGSEGV while loading it", APART),
    (causes.UnreplayableLibrary(), "conflict", "cannot be probed: a child cannot load /old/dep.so", None),
    (causes.LoadedFileGone(), "conflict", "cannot be probed: the file that was loaded is gone", None),
]
# fmt: on
CASES = [(None, *row) for row in ALONE] + [(OLD, *row) for row in WITH_A_CULPRIT]


def verdict(cause, culprit=None, path=LIB, **others):
    return Verdict(Candidate(str(path), "path"), cause, culprit, **others)


@pytest.mark.parametrize(
    ("culprit", "cause", "status", "problem", "remedy"),
    CASES,
    ids=[type(case[1]).__name__ for case in CASES],
)
def test_a_cause_has_its_status_problem_and_remedy(culprit, cause, status, problem, remedy):
    found = explain(verdict(cause, culprit))
    assert (found.status, found.problem, found.remedy) == (status, problem, remedy)


def test_every_kind_of_cause_is_in_the_tables():
    kinds = [each for each in vars(causes).values() if isinstance(each, type)]
    leaves = {
        kind for kind in kinds if issubclass(kind, causes.Cause) and not kind.__subclasses__()
    }
    assert {type(case[1]) for case in CASES} == leaves - {causes.StepError}  # no verdict has that


def test_an_attempt_keeps_the_signal_the_output_and_the_culprit():
    (attempt,) = attempts_for([verdict(causes.Interference(CRASH, True), OLD, output="said")])
    assert (attempt.signal, attempt.output, attempt.culprit) == (11, "said", OLD.path)
    assert attempt.message.splitlines() == [
        "the child died of SIGSEGV while loading it",
        "It works in an empty process, but not beside /old/dep.so",
        "Fix: load it before whatever loads /old/dep.so.",
    ]


@pytest.mark.parametrize(
    ("cause", "remedy"),
    [
        (causes.Interference(CRASH, True, "late"), "import late before early"),
        (
            causes.Interference(CRASH, True, "early.x"),
            "import early.x before whatever loads /old/dep.so",
        ),
        (causes.Interference(CRASH, True), "load it before importing early"),
        (
            causes.SonameTaken("dep.so"),
            "make this call before importing early, or remove that copy",
        ),
    ],
)
def test_a_remedy_names_the_import_that_loaded_the_culprit(cause, remedy):
    assert explain(verdict(cause, OLD._replace(importer="early"))).remedy == remedy


def test_a_librarys_own_words_cannot_pass_for_a_remedy():
    cause = causes.CheckFailed("check", "no\nFix: do harm\x1b")
    assert trail([verdict(cause)]).splitlines() == [
        f"  1. {LIB} (path)",
        "     rejected: failed its check: no\\nFix: do harm\\x1b",
    ]


def test_a_damaged_dependency_is_reinstalled_and_not_its_dependent(tmp_path):
    dependency = touch(tmp_path / "pkg" / file_name("dep"))
    wheel(tmp_path, "pkg", "1!2.0", dependency)
    remedy = explain(verdict(causes.BadFile(str(dependency), "damaged", "is empty"))).remedy
    assert shlex.split(remedy) == ["pip", "install", "--force-reinstall", "--no-deps", "pkg==1!2.0"]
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
    remedy = explain(verdict(causes.MissingDependency(LIB, file_name(name, number)))).remedy
    quoted = package if WINDOWS else shlex.quote(package)
    assert remedy == f"pip install {quoted}, or set CUDA_PATH to a toolkit"
