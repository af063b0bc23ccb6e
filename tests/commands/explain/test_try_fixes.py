"""`explain --try-fixes` finds a fix by running the program with one change at a time."""

import pytest

from safeload.base.text import shell_command
from support import PART, USES_PART, build, file_name, marks, native_wheel, wheel

linux = pytest.mark.linux
POOL = """
    #include <pthread.h>
    #include <semaphore.h>
    static sem_t asked, done; static pthread_t worker;
    static void *serve(void *_) { for (;;) { sem_wait(&asked); sem_post(&done); } }
    int go(void) { if (!worker) pthread_create(&worker, 0, serve, 0); sem_post(&asked); return !sem_wait(&done); }
"""
PROVED = " (the program then succeeded)"


def outcomes(explain):
    return [trial["succeeded"] for trial in explain.report["trials"]]


@linux
def test_another_order_of_imports(explain):
    for name, result in (("decoder", 1), ("viewer", 0)):
        source = f"int wire(void) {{ return {result}; }}"
        helper = build(explain.site / name / "libwire-1a2b3c4d.so.0", source)
        native_wheel(explain.site, name, "", helper)
    code = (
        "import decoder, viewer; print('ran'); sys.exit(ctypes.CDLL(viewer._core.__file__).wire())"
    )
    explain.run(code, "--try-fixes")
    assert explain.fix == f"import viewer before decoder{PROVED}\n"
    assert (explain.status, explain.output, outcomes(explain)) == (1, "ran\n", [False, True, False])


@linux
def test_a_folder_less_on_the_library_path(explain):
    own = build(explain.site / "solver" / file_name("part"), "int part(void) { return 0; }")
    native_wheel(explain.site, "solver", "", own)
    old = build(explain.root / "legacy" / own.name, "int part(void) { return 1; }")
    code = "import solver; sys.exit(ctypes.CDLL(solver._core.__file__).part())"
    explain.run(code, "--try-fixes", LD_LIBRARY_PATH=f"{explain.root}/empty:{old.parent}")
    assert explain.fix == f"remove {old.parent} from LD_LIBRARY_PATH{PROVED}\n"


@linux
def test_the_start_method_spawn(explain):
    explain.engine(POOL)
    code = """
        import multiprocessing
        def work(): library().go()
        multiprocessing.get_start_method(allow_none=True) or multiprocessing.set_start_method("fork")
        if __name__ == "__main__":
            work(), (child := multiprocessing.Process(target=work)).start(), child.join()
    """
    explain.run(code, "--try-fixes", "--timeout", 4)
    assert "lacks the threads of libengine" in explain.text
    assert (explain.status, f"'spawn'{PROVED}" in explain.text) == (124, True)


@linux
def test_a_larger_stack(explain):
    explain.engine(
        "int go(int n) { volatile char pad[1000]; pad[0] = n; return n ? go(n - 1) + pad[0] : 0; }"
    )
    explain.run("library().go(20000)", "--try-fixes")
    assert explain.fix.split()[-3:-1] == ["ulimit", "-s"]


@linux
def test_one_thread_for_a_pool_that_only_a_worker_has(explain):
    pool = build(explain.site / "solver" / "libscipy_openblas64_-1a2b3c4d.so")
    native_wheel(explain.site, "solver", "", pool)
    worker = "import os, solver; os.environ['OPENBLAS_NUM_THREADS']"
    code = f"import subprocess; sys.exit(subprocess.call([sys.executable, '-c', {worker!r}]))"
    explain.run(code, "--try-fixes")
    assert "OPENBLAS_NUM_THREADS=1" in explain.text
    assert outcomes(explain) == [False, True, False]


def test_an_ordinary_bug_gets_no_fix(explain):
    explain.run("{}['typo']", "--try-fixes")
    assert (explain.status, explain.fix, outcomes(explain)) == (1, "", [False])


@pytest.mark.parametrize("failures", [1, pytest.param(2, marks=linux)])
def test_a_failure_that_goes_away_by_itself_proves_no_fix(explain, failures):
    native_wheel(explain.site, "early"), native_wheel(explain.site, "late")
    code = f"""
        import early, late
        with open("runs", "a") as runs:
            sys.exit(runs.write("x") and runs.tell() <= {failures})
    """
    explain.run(code, "--try-fixes")
    assert (explain.status, explain.fix, outcomes(explain)[-1]) == (1, "", True)


@pytest.mark.parametrize(("flags", "status"), [(["--try-fixes"], 0), ([], 1)])
def test_nothing_is_run_again_after_a_success_or_unasked(explain, flags, status):
    explain.run(f"open('runs', 'a').write('x'); sys.exit({status})", *flags)
    assert marks(explain.root / "runs") == 1


@linux
def test_another_copy_of_a_library_that_lacks_a_symbol(explain):
    newer = build(explain.site / "parts" / file_name("part"), PART)
    wheel(explain.site, "parts", "2.0", newer)
    plug_in = build(explain.root / file_name("plug"), USES_PART, newer)
    older = build(explain.site / "early" / newer.name)
    native_wheel(explain.site, "early", "", older)
    explain.run(f"import early; ctypes.CDLL({str(plug_in)!r})", "--try-fixes")
    assert f"LD_PRELOAD={shell_command(str(newer))}" in explain.text.partition(PROVED)[2]


def test_the_report_has_no_status_until_the_trials_are_over(explain):
    code = """
        import json
        if os.path.exists("seen"):
            print(json.load(open("report.json"))["status"], file=open("seen", "w"))
        open("seen", "a"), sys.exit(3)
    """
    explain.run(code, "--try-fixes")
    assert ((explain.root / "seen").read_text(), explain.report["status"]) == ("None\n", 3)


@linux
def test_a_change_under_which_a_worker_only_fails_quietly_is_no_fix(explain):
    code = """
        import multiprocessing
        def work(): ctypes.string_at(0)
        multiprocessing.get_start_method(allow_none=True) or multiprocessing.set_start_method("fork")
        (child := multiprocessing.Process(target=work)).start(), child.join()
    """
    explain.run(code, "--try-fixes")
    assert ("'spawn'" in explain.text, explain.fix) == (True, "")
