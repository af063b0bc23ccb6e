"""With `per="module"`, the tests of a module that have equal markers share a process."""

import psutil
import pytest

from support import HANG, SEGFAULT, on_load


@pytest.fixture
def diary(pytester, monkeypatch):
    """Return a function that lists what `suites/diary.py` has noted, by process."""
    file = pytester.path / "diary"
    monkeypatch.setenv("DIARY", str(file))

    def read():
        by_pid = {}
        for line in file.read_text().splitlines():
            pid, event = line.split()
            by_pid.setdefault(int(pid), []).append(event)
        assert not [pid for pid in by_pid if psutil.pid_exists(pid)]
        return [" ".join(events) for events in by_pid.values()]

    return read


@pytest.fixture(autouse=True)
def _fixtures_that_take_notes(place):
    place("diary", "conftest.py")


@pytest.mark.quick
@pytest.mark.portable
def test_equal_markers_share_a_process_and_its_fixtures(run, place, diary):
    place("shared", "test_second.py")
    run("shared").assert_outcomes(passed=14, failed=2)
    shared = "up test_a test_fails class-up test_b test_c class-down test_d down"
    one_module = [shared, "up test_other_marker down", "up test_alone down"]
    host = "up test_unmarked down up test_unmarked down"
    assert diary() == [*one_module, host, *one_module]


@pytest.mark.portable
def test_workers_of_xdist_each_keep_one_process(run, diary):
    run("many_shared", "-n", "2").assert_outcomes(passed=12)
    processes = diary()
    assert len(processes) <= 2
    assert all(events.startswith("up ") and events.endswith(" down") for events in processes)


@pytest.mark.portable
@pytest.mark.parametrize("method", ["thread", pytest.param("signal", marks=pytest.mark.linux)])
def test_the_rest_go_on_in_a_new_process_after_a_crash_or_timeout(run, diary, copies, method):
    library = copies.build(f"void hang(void) {{ {HANG} }}")
    result = run("shared_deaths", f"--timeout-method={method}", LIBRARY=library)
    result.assert_outcomes(passed=5, failed=3)
    result.stdout.fnmatch_lines(
        ["the process for test_crashes *", "*line * in test_crashes", "last words"]
    )
    assert "earlier words" not in result.stdout.str()
    assert "wrap_session" not in result.stdout.str().partition("_ test_sleeps _")[0]
    assert [events.removesuffix(" down") for events in diary()] == [
        "up test_first test_crashes",
        "up test_second test_sleeps",
        "up test_third test_holds_the_gil",
        "up test_with_a_limit test_outlasts_that_limit",
    ]


@pytest.mark.portable
@pytest.mark.parametrize("ending", ["raises", "crashes"])
@pytest.mark.parametrize("last", ["test_skipped", "test_unmarked"])
def test_a_fixture_that_outlives_its_tests_fails_the_modules_last(run, ending, last):
    selection = "not test_unmarked" if last == "test_skipped" else "test_"
    result = run("late_teardown", "-k", selection, ENDING=ending)
    assert result.parseoutcomes()["errors"] == 1
    said = {
        "raises": "*RuntimeError: too late*",
        "crashes": "*process for the module's shared tests, after test_uses_it, *",
    }[ending]
    result.stdout.fnmatch_lines([f"*ERROR at teardown of {last}*", said])


@pytest.mark.portable
@pytest.mark.parametrize("stop", ["fail", "exit", "interrupt", "interrupt_host"])
def test_a_run_that_stops_early_still_tears_down(run, diary, stop):
    result = run("shared_stops", "-x", STOP=stop)
    assert result.ret == (1 if stop == "fail" else 2)
    events = diary()[0]
    assert events.endswith(" down") and "test_never" not in events


@pytest.mark.portable
def test_a_target_that_fails_is_tried_once_for_all_that_share_it(run, copies, tmp_path):
    tries = tmp_path / "tries"
    count = f'FILE *f = fopen("{tries.as_posix()}", "a"); fputc(120, f); fclose(f);'
    broken = copies.other("first", "broken", "#include <stdio.h>\n" + on_load(count + SEGFAULT))
    run("shared_target", "-k", "test_0", LIBRARY=broken).assert_outcomes(failed=1)
    once = tries.read_text()
    run("shared_target").assert_outcomes(failed=3)
    assert tries.read_text() == once * 2


def test_a_crash_between_tests_does_not_fail_the_next(run):
    result = run("dies_idle")
    result.assert_outcomes(passed=3, errors=1)
    result.stdout.fnmatch_lines(["*shared tests, after test_starts_a_thread, *"])
