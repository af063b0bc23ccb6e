"""`safeload explain` speaks while a service runs, and says where a running process is."""

import os
import signal
import sys
from datetime import datetime, timezone

import psutil
import pytest

from safeload.commands.explain import watch as watching
from safeload.commands.explain.evidence import Load
from support import (
    SEGFAULT,
    build,
    cli,
    is_gone,
    native_wheel,
    on_load,
    start_host,
    wait_until,
    wheel,
)

pytestmark = pytest.mark.linux

ENGINE = f"""
    #include <pthread.h>
    void crash(void) {{ {SEGFAULT} }}
    void stick(void) {{ static pthread_mutex_t m; pthread_mutex_lock(&m); pthread_mutex_lock(&m); puts(""); }}
    void fall_back(void) {{ void *dlopen(char *, int); dlopen("libinfer.so.10", 2); puts(""); }}
"""


@pytest.fixture(autouse=True)
def engine(explain):
    return explain.engine(ENGINE)


@pytest.mark.quick
def test_a_workers_crash_is_told_with_its_time_while_the_server_runs(explain):
    with explain.start("os.waitpid(os.fork() or library().crash(), 0); input()") as server:
        wait_until(lambda: explain.reread().report["crashes"] and "app.py" in explain.text)
        os.killpg(server.pid, signal.SIGKILL)
    when = datetime.fromisoformat(explain.reread().crash["time"])
    assert (explain.report["status"], explain.crash["package"]) == (None, "engine")
    assert abs(datetime.now(timezone.utc) - when).total_seconds() < 60
    assert explain.text.startswith(f"safeload: {when.astimezone():%H:%M:%S} process ")


def test_a_silent_fall_back_is_told_while_the_server_runs(explain):
    wheel(explain.site, "infer-libs", "10.3", build(explain.site / "infer_libs/libinfer.so.10"))
    with explain.start("library().fall_back(); sys.stdin.read()"):
        wait_until(lambda: "Fix:" in explain.reread().text)
    assert explain.reread().text.count("could not open libinfer.so.10") == 1


def test_the_evidence_on_a_long_lived_service_stays_bounded():
    watch, gone = watching.Watch(), 1 << 23  # above any process's id
    for pid in (os.getpid(), gone, gone + 1):
        watch.add_python(pid, ())
    master, _, failing = watch.pythons
    failing.add_load(Load(failing.pid, "libnowhere.so", "", None))
    for pid in range(gone + 2, gone + watching.MAX_PROCESSES + 9):
        watch.add_python(pid, ())
    assert (len(watch.pythons), len(watch.owners)) == (watching.MAX_PYTHONS, watching.MAX_PROCESSES)
    assert (watch.pythons[:2], watch.owners[os.getpid()]) == ([master, failing], master)


def test_many_workers_that_crash_at_once_each_have_a_stack(explain):
    explain.run("""
        engine, (start, starter) = library(), os.pipe()
        for _ in range(12):
            if not os.fork(): os.close(starter), os.read(start, 1), engine.crash()
        os.close(starter)
        print({os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(12)})
    """)
    symbols = [crash["native"][0]["symbol"] for crash in explain.report["crashes"]]
    assert (explain.output, symbols) == ("{-11}\n", ["crash"] * 12)


MASTER = """
    import signal, threading, time
    signal.signal(signal.SIGABRT, lambda *_: sys.exit(1))
    signal.signal(signal.SIGTERM, lambda *_: None)
    engine = library()
    if not (worker := os.fork()):
        threading.Thread(target=time.sleep, args=[99], daemon=True).start()
        {work}
    for name in {signals}:
        time.sleep(1.2); os.kill(worker, signal.Signals[name])
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize("signals", [["SIGABRT", "SIGKILL"], ["SIGKILL"]], ids="-".join)
def test_a_worker_that_its_master_kills_in_a_deadlock_has_hung(explain, signals):
    crash = explain.run(MASTER.format(work="engine.stick()", signals=signals)).crash
    assert (explain.output, crash["phase"], crash["package"]) == ("-9\n", "hung", "engine")
    assert ("in stick, " in explain.text, crash["python"][0]["line"]) == (True, 10)


@pytest.mark.parametrize(
    ("signals", "phases"), [(["SIGKILL"], []), (["SIGTERM", "SIGKILL"], ["hung"])]
)
def test_a_worker_in_python_code_has_hung_only_if_it_ignored_a_request(explain, signals, phases):
    explain.run(MASTER.format(work="time.sleep(99)", signals=signals))
    assert [crash["phase"] for crash in explain.report["crashes"]] == phases


def test_the_guards_probes_are_no_workers(explain):
    native_wheel(explain.site, "fast", on_load(SEGFAULT))
    guarded = sys.executable, "-m", "safeload", "run", sys.executable
    explain.run("try: import fast\nexcept ImportError: pass", python=guarded)
    assert (explain.status, explain.report["crashes"], explain.report["problems"]) == (0, [], [])


def test_the_function_of_run_isolated_is_the_programs_own(explain, engine):
    explain.run(f"""
        import safeload
        try: safeload.run_isolated(lambda: ctypes.CDLL({str(engine)!r}).crash())
        except safeload.ChildDiedError: pass
    """)
    assert explain.crash["package"] == "engine"


def test_a_report_may_go_to_a_stream(explain):
    done = cli("explain", "--report", "/dev/stdout", sys.executable, "-c", "pass")
    assert done.stdout.count('"format"') == 1


# --pid


@pytest.mark.parametrize("flags", [[], ["--children"]])
def test_a_running_process_is_shown_and_goes_on(engine, flags):
    code = "worker = os.fork() or ctypes.CDLL(sys.argv[1]).stick()"
    with start_host(code, engine) as server:
        server.stdout.readline()
        (worker,) = psutil.Process(server.pid).children()
        try:
            wait_until(lambda: any("libengine" in each.path for each in worker.memory_maps()))
            done = cli("explain", "--pid", server.pid if flags else worker.pid, *flags)
            assert (done.returncode, done.stdout.count("is running")) == (0, 1 + len(flags))
            assert "in stick, libengine.so.1 (wheel engine 2.5)" in done.stdout
            assert (is_gone(worker), worker.status()) == (False, psutil.STATUS_SLEEPING)
        finally:
            worker.kill()
    assert server.returncode == 0


def test_a_service_under_explain_shows_its_python_frames(explain):
    with explain.start(
        "def serve(): print(os.getpid(), flush=True); sys.stdin.read()\nserve()"
    ) as server:
        done = cli("explain", "--pid", int(server.stdout.readline()))
    assert (done.returncode, "at app.py:3 in serve" in done.stdout) == (0, True)


def test_a_process_that_is_gone_is_an_error():
    with start_host("") as host:
        pass
    done = cli("explain", "--pid", host.pid)
    assert (done.returncode, "no running process" in done.stderr) == (1, True)
