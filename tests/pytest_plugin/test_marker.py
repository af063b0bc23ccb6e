"""A marked test runs in a fresh process, and is reported as usual."""

import re
from xml.etree import ElementTree

import pytest

from support import HANG, SEGFAULT, command, on_load, package


@pytest.mark.portable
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


@pytest.mark.quick
@pytest.mark.portable
def test_a_run_without_the_marker_does_not_import_safeload(pytester):
    pytester.makepyfile("import sys\ndef test_it(): assert 'safeload' not in sys.modules")
    pytester.runpytest_subprocess("--safeload-strict").assert_outcomes(passed=1)


@pytest.mark.portable
def test_last_failed_and_basetemp_are_left_to_the_host(run, pytester):
    run("one_fails").assert_outcomes(passed=2, failed=1)
    assert list(pytester.path.glob("runpytest-*/*/kept"))
    run("one_fails", "--lf").assert_outcomes(failed=1)


@pytest.mark.portable
@pytest.mark.quick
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
    options = f"--timeout-method={method}", "-o", "faulthandler_timeout=999"
    result = run("timeouts", *options, LIBRARY=library)
    result.stdout.fnmatch_lines(["the process for test_holds_the_gil timed out"])
    result.assert_outcomes(passed=1, failed=2)
    assert result.stdout.str().count("Timeout") >= 2


@pytest.mark.portable
def test_a_crash_in_a_fixture_fails_only_its_test(run):
    result = run("dying_fixtures")
    result.assert_outcomes(passed=1, failed=2, errors=1)
    result.stdout.fnmatch_lines(["*give them fixed ids*"])


@pytest.mark.portable
def test_the_marker_works_with_werror_checks_and_common_hooks(run, place, copies):
    place("common_hooks", "conftest.py")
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


def test_env_holds_from_the_start_and_leaves_the_host_alone(run, pytester):
    pytester.mkdir("extra").joinpath("only_there.py").touch()
    run("variables", UNWANTED=1).assert_outcomes(passed=4)


@pytest.mark.linux
def test_env_reaches_the_dynamic_loader(run, copies):
    run("library_path", LIBRARY=copies.second).assert_outcomes(passed=2)


@pytest.mark.portable
def test_a_single_target_takes_its_requirements_directly(run, copies):
    result = run("requirements", LIBRARY=copies.second)
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines_random(["*no_such_symbol*", "*returned False*", "*>=999*"])


@pytest.mark.portable
def test_bad_arguments_fail_their_test_and_name_the_marker(run):
    result = run("bad_arguments")
    result.assert_outcomes(passed=1, failed=8)
    expected = [
        "unknown keyword 'verison'; the marker takes *version*",
        "per must be 'test' or 'module', not 'class'",
        "env must be a mapping*",
        "the value of N in env must be str*",
        "env has 'A=B'*",
        "version needs a single target*",
        "symbols needs a target*",
        "scope must be*",
    ]
    result.stdout.fnmatch_lines([f"@pytest.mark.safeload: {text}" for text in expected])
    assert not re.search("parse|During handling", result.stdout.str())


@pytest.mark.portable
def test_a_crash_in_a_rerun_fails_the_test(run, place):
    place("rerunning", "conftest.py")
    result = run("crashes_when_rerun")
    assert (result.ret, result.parseoutcomes()["failed"]) == (1, 1)


@pytest.mark.portable
def test_an_import_that_ends_otherwise_in_the_child_is_reported_as_it_is(run):
    result = run("choosy_module")
    result.assert_outcomes(skipped=1, failed=1)
    result.stdout.fnmatch_lines(["*could not be collected*", "*ImportError: no backend"])
    result.stdout.fnmatch_lines(["SKIPPED*: not with this backend"])


def test_a_process_exits_normally_and_its_last_hooks_concern_no_test(run, pytester):
    run("leaves_work").assert_outcomes(passed=1)
    assert (pytester.path / "cleaned").exists()


@pytest.mark.linux
@pytest.mark.parametrize("per", ["test", "module"])
def test_a_process_that_crashes_at_exit_is_an_error(run, per):
    result = run("crashes_at_exit", PER=per)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*died of SIGABRT at exit*"])


@pytest.mark.linux
def test_ctrl_c_tears_down_the_childs_fixtures(run, pytester):
    assert run("interrupted").ret == pytest.ExitCode.INTERRUPTED
    assert (pytester.path / "cleaned").exists()
