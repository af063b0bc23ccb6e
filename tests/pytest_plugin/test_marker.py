"""A marked test runs in a fresh process, and is reported as usual."""

import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import HANG, SEGFAULT, command, on_load, package

SUITES = Path(__file__).parent / "suites"


@pytest.fixture
def run(pytester, monkeypatch):
    """Run one of the files in `suites/` as test_it.py, with `variables` set."""

    def run(suite, *arguments, **variables):
        shutil.copy(SUITES / f"{suite}.py", pytester.path / "test_it.py")
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return pytester.runpytest_subprocess("-ra", *arguments, timeout=170)

    return run


@pytest.mark.parametrize("arguments", [[], ["-n", "2"]], ids=["plain", "xdist"])
def test_marked_tests_behave_as_usual(run, pytester, arguments):
    pytester.makepyfile(test_later="def test_in_another_module(): pass")
    result = run("ordinary", "--junitxml=report.xml", *arguments)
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
    run("one_fails").assert_outcomes(passed=2, failed=1)
    assert list(pytester.path.glob("runpytest-*/*/kept"))
    run("one_fails", "--lf").assert_outcomes(failed=1)


def test_targets_load_first_and_an_absent_one_skips(run, pytester, copies):
    broken = copies.other("first", "broken", on_load(SEGFAULT))
    pytester.makeconftest(
        "import os, safeload\n"
        "os.environ['EARLY'] = str(any('widget' in m.path for m in safeload.loaded()))"
    )
    result = run("targets", FOLDER=copies.second.parent, BROKEN=broken)
    result.assert_outcomes(passed=1, skipped=1, failed=1)
    result.stdout.fnmatch_lines_random(["SKIPPED*cannot find nosuchthing*", "*crashed: *"])
    run("targets", "--safeload-strict").assert_outcomes(passed=1, failed=2)


@pytest.mark.parametrize("method", ["thread", pytest.param("signal", marks=pytest.mark.linux)])
def test_pytest_timeout_fails_one_test(run, copies, method):
    library = copies.build(f"void hang(void) {{ {HANG} }}")
    result = run("timeouts", f"--timeout-method={method}", LIBRARY=library)
    result.assert_outcomes(passed=1, failed=2)
    assert result.stdout.str().count("Timeout") >= 2


def test_a_crash_in_a_fixture_fails_only_its_test(run):
    result = run("dying_fixtures")
    result.assert_outcomes(passed=1, failed=2, errors=1)
    result.stdout.fnmatch_lines(["*give them fixed ids*"])


def test_the_marker_works_with_werror_checks_and_common_hooks(run, pytester, copies):
    shutil.copy(SUITES / "common_hooks.py", pytester.path / "conftest.py")
    run("checked", "-Werror", LIBRARY=copies.second).assert_outcomes(passed=1, failed=1)


@pytest.mark.linux
@pytest.mark.parametrize("release", ["pytest6", "pytest7"])
def test_an_old_pytest_runs_unmarked_tests_and_explains_a_marked_one(tmp_path, release):
    source = "import pytest\ndef test_plain(): pass\n@pytest.mark.safeload\ndef test_marked(): pass"
    (tmp_path / "test_old.py").write_text(source)
    env = {"PYTHONPATH": package(release), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    words = "-m", "pytest", "-p", "_safeload_pytest", "--assert=plain"
    said = command(*words, env=env, cwd=tmp_path).stdout
    assert f"needs pytest 8 or later, and this is pytest {release[-1]}." in said
    assert re.search("1 passed.* 1 error", said)
