"""What a marked test covers and logs reaches the host."""

import coverage
import pytest

from support import command


@pytest.fixture
def measured(pytester, place):
    """Return a function that gives the data of the run's coverage of `suites/subject.py`."""
    subject = str(place("subject", "subject.py"))

    def read():
        data = coverage.CoverageData(pytester.path / ".coverage")
        data.read()
        assert not list(pytester.path.glob(".coverage.*"))
        return data, subject

    return read


@pytest.mark.portable
@pytest.mark.parametrize("arguments", [[], ["-n", "2"]], ids=["plain", "xdist"])
def test_coverage_counts_marked_tests_even_before_a_crash(run, measured, arguments):
    options = "--cov=subject", "--cov-branch", "--cov-fail-under=100", "-k", "not unmeasured"
    result = run("covered", *options, *arguments)
    result.assert_outcomes(passed=4, xfailed=1, warnings=0)
    assert result.ret == 0
    assert "CoverageWarning" not in result.stderr.str()
    assert measured()[0].has_arcs()


@pytest.mark.quick
@pytest.mark.portable
def test_coverage_follows_contexts_and_no_cover(run, measured):
    run("covered", "--cov=.", "--cov-context=test", "-k", "alone or unmeasured").assert_outcomes(
        passed=2
    )
    data, subject = measured()
    contexts = {name for names in data.contexts_by_lineno(subject).values() for name in names}
    assert contexts == {"test_it.py::test_alone|run"}


@pytest.mark.portable
@pytest.mark.parametrize("is_parallel", [False, True])
def test_coverage_run_gets_extra_files_only_in_parallel_mode(pytester, place, is_parallel):
    place("subject", "subject.py")
    place("covered", "test_it.py")
    mode = ["--parallel-mode"] if is_parallel else []
    command("-m", "coverage", "run", *mode, "-m", "pytest", "-k", "alone", cwd=pytester.path)
    assert len(list(pytester.path.glob(".coverage*"))) == 1 + is_parallel


@pytest.mark.parametrize("per", ["test", "module"])
def test_records_reach_the_log_file_and_the_live_log(run, pytester, per):
    options = "--log-file=run.log", "--log-file-level=DEBUG", "--log-cli-level=WARNING"
    form = "--log-file-format=%(levelname)s %(name)s %(message)s"
    result = run("logging_tests", *options, form, PER=per)
    result.assert_outcomes(passed=2, failed=1)
    lines = (pytester.path / "run.log").read_text("utf-8").splitlines()
    assert [line for line in lines if " app " in line] == [
        "WARNING app imported",
        "WARNING app from the host",
        "WARNING app setting up",
        "DEBUG app detail <odd> é",
        "ERROR app caught",
        "WARNING app tearing down",
        "WARNING app last words",
    ]
    assert "ZeroDivisionError: division by zero" in lines
    live = result.stdout.str().partition("= FAILURES =")[0]
    assert "detail" not in live
    pytest.LineMatcher(live.splitlines()).fnmatch_lines(
        [
            *("*::test_logs*", "*live log setup*", "*setting up", "*live log call*", "*caught"),
            *("PASSED*", "*live log teardown*", "*tearing down"),
            *("*::test_crashes*", "*live log call*", "*last words", "FAILED*"),
        ]
    )


@pytest.mark.portable
def test_marked_tests_run_without_the_logging_plugin(run):
    run("one_fails", "-p", "no:logging").assert_outcomes(passed=2, failed=1)
