"""`run_isolated`, and the pytest plugin."""

import faulthandler
import os
import sys
import textwrap
import threading
import time
from xml.etree import ElementTree

import pytest

import safeload
from support import HANG, SEGFAULT, WINDOWS, children, command, is_loaded, on_load, preload


def test_value_output_and_arguments(capsys):
    def work(a, b):
        print("out"), print("err", file=sys.stderr)
        return os.getpid(), a + b

    pid, total = safeload.run_isolated(work, bytes(3 << 20), b"x")
    assert (pid != os.getpid(), len(total)) == (True, (3 << 20) + 1)
    assert capsys.readouterr() == ("out\n", "err\n")


@pytest.mark.safeload
def test_process_is_fresh_but_for_its_targets(copies):
    preload(copies.build())
    assert safeload.run_isolated(
        lambda: (is_loaded(copies.first), is_loaded(copies.second)), load=copies.second
    ) == (False, True)
    with pytest.raises(safeload.NotFoundError):
        safeload.run_isolated(int, load=["nosuchthing"])


def test_exception_keeps_its_type_and_traceback():
    def fails_in_here():
        raise KeyError("key")

    with pytest.raises(KeyError, match="key") as caught:
        safeload.run_isolated(fails_in_here)
    assert "in fails_in_here" in str(caught.value.__cause__)


def test_crash_exit_and_hang():
    def die(*arguments, **keywords):
        with pytest.raises(safeload.ChildDiedError) as caught:
            safeload.run_isolated(*arguments, **keywords)
        return caught.value

    crash = die(lambda: faulthandler._sigsegv())
    assert (crash.signal, "<lambda>" in crash.output) == (None if WINDOWS else 11, True)
    assert die(os._exit, 0).exit_code == 0
    assert "hung for 0.5 s" in str(die(time.sleep, 999, timeout=0.5))
    assert not children()


def test_what_cannot_be_sent():
    class Picky(Exception):
        def __init__(self, a, b):
            super().__init__(a)

    def picky():
        raise Picky("words", 2)

    with pytest.raises(TypeError, match="cannot send id and its arguments"):
        safeload.run_isolated(id, threading.Lock())
    with pytest.raises(TypeError, match="result"):
        safeload.run_isolated(threading.Lock)
    with pytest.raises(safeload.SafeloadError, match="Picky: words"):
        safeload.run_isolated(picky)


def test_script_is_not_run_again(tmp_path):
    (tmp_path / "script.py").write_text(
        "import safeload\nprint('start')\nBASE = 40\ndef add(n): return BASE + n\n"
        "print(safeload.run_isolated(lambda: safeload.run_isolated(add, 2)))"
    )
    assert command(tmp_path / "script.py").stdout.split() == ["start", "42"]


@pytest.fixture
def run(pytester):
    def run(source, *arguments):
        header = "import faulthandler, os, sys, time, warnings, pytest, safeload\n"
        pytester.makepyfile(test_it=header + textwrap.dedent(source))
        return pytester.runpytest_subprocess("-ra", *arguments, timeout=170)

    return run


ORDINARY = """
    HOST = os.environ.setdefault("HOST", str(os.getpid()))

    @pytest.fixture(scope="module")
    def pid(): return str(os.getpid())

    def test_before(pid): assert pid == HOST

    @pytest.mark.safeload
    class TestMarked:
        @pytest.mark.parametrize("n", [1, "a b::c"])
        def test_fixtures(self, n, pid, tmp_path, record_property):
            record_property("key", n)
            assert HOST != pid == str(os.getpid()) and tmp_path.is_dir()
        def test_fails(self):
            print("said" + " this")
            warnings.warn("care" + "ful")
            assert [1, 2] == [1, 3]
        def test_crashes(self):
            print("last" + " words")
            faulthandler._sigsegv()
        def test_skips(self): pytest.skip("not today")
        @pytest.mark.skip
        def test_marked_skip(self): pass
        @pytest.mark.xfail
        def test_xfails(self): assert 0
        @pytest.mark.xfail
        def test_xfails_by_crashing(self): os._exit(1)
"""


@pytest.mark.parametrize("arguments", [[], ["-n", "2"]], ids=["plain", "xdist"])
def test_marked_tests_behave_as_usual(run, pytester, arguments):
    pytester.makepyfile(test_later="def test_in_another_module(): pass")
    result = run(ORDINARY, "--junitxml=report.xml", *arguments)
    result.assert_outcomes(passed=4, failed=2, skipped=2, xfailed=2)
    result.stdout.fnmatch_lines_random(
        [
            "*At index 1 diff: 2 != 3*",
            "said this",
            "last words",
            '*test_it.py", line * in test_crashes',
            "*UserWarning: careful",
            "*not today",
        ]
    )
    report = ElementTree.parse(pytester.path / "report.xml")
    assert (len(report.findall(".//testcase")), len(report.findall(".//property"))) == (10, 2)


def test_a_run_without_the_marker_does_not_import_safeload(pytester):
    pytester.makepyfile("import sys\ndef test_it(): assert 'safeload' not in sys.modules")
    pytester.runpytest_subprocess("--safeload-strict").assert_outcomes(passed=1)


def test_last_failed_and_basetemp_are_left_to_the_host(run, pytester):
    source = """
        def test_keeps(tmp_path): (tmp_path / "kept").touch()
        @pytest.mark.safeload
        @pytest.mark.parametrize("good", [0, 1])
        def test_it(good, tmp_path): assert good
    """
    run(source).assert_outcomes(passed=2, failed=1)
    assert list(pytester.path.glob("runpytest-*/*/kept"))
    run(source, "--lf").assert_outcomes(failed=1)


def test_targets(run, pytester, copies):
    broken = copies.other("first", "broken", on_load(SEGFAULT))
    pytester.makeconftest(
        "import os, safeload\n"
        "os.environ['EARLY'] = str(any('widget' in m.path for m in safeload.loaded()))"
    )
    source = f"""
        @pytest.mark.safeload("widget", search={str(copies.second.parent)!r})
        def test_loaded_first(): assert os.environ["EARLY"] == "True" and safeload.load("widget").reused
        @pytest.mark.safeload("nosuchthing")
        def test_absent(): pass
        @pytest.mark.safeload({str(broken)!r})
        def test_broken(): pass
    """
    result = run(source)
    result.assert_outcomes(passed=1, skipped=1, failed=1)
    result.stdout.fnmatch_lines_random(["SKIPPED*cannot find nosuchthing*", "*crashed: *"])
    run(source, "--safeload-strict").assert_outcomes(passed=1, failed=2)


@pytest.mark.parametrize("method", ["thread", pytest.param("signal", marks=pytest.mark.linux)])
def test_pytest_timeout_fails_one_test(run, copies, method):
    source = f"""
        import ctypes
        pytestmark = pytest.mark.safeload
        @pytest.mark.timeout(1)
        def test_sleeps(): time.sleep(999)
        @pytest.mark.timeout(1)
        def test_holds_the_gil(): ctypes.PyDLL({str(copies.build(f"void hang(void) {{ {HANG} }}"))!r}).hang()
        def test_after(): pass
    """
    result = run(source, f"--timeout-method={method}")
    result.assert_outcomes(passed=1, failed=2)
    assert result.stdout.str().count("Timeout") >= 2


def test_crash_in_a_fixture(run):
    source = """
        @pytest.fixture
        def before(): os._exit(1)
        @pytest.fixture
        def after(): yield; os._exit(1)
        pytestmark = pytest.mark.safeload
        def test_before(before): pass
        def test_after(after): pass
        @pytest.mark.parametrize("n", [os.getpid()])
        def test_unstable_id(n): pass
    """
    result = run(source)
    result.assert_outcomes(passed=1, failed=2, errors=1)
    result.stdout.fnmatch_lines(["*give them fixed ids*"])


def test_among_warnings_as_errors_checks_and_common_hooks(run, pytester, copies):
    pytester.makeconftest(
        """
        import pytest
        def pytest_collection_modifyitems(items):
            for item in items: item.name += "!"
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item):
            report = yield
            if report.failed: item.funcargs["tmp_path"]
            return report
        """
    )
    source = f"""
        EARLY = any("widget" in module.path for module in safeload.loaded())
        def healthy(library): return library.answer() == 42
        @pytest.mark.safeload({{{str(copies.second)!r}: {{"check": healthy}}}})
        def test_checked(): assert EARLY
        @pytest.mark.safeload
        def test_dies(tmp_path): os._exit(1)
    """
    run(source, "-Werror").assert_outcomes(passed=1, failed=1)
