"""A healthy program behaves under `safeload explain` as without it, and nothing is left behind."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from support import build, cli, command, file_name, wait_until

linux = pytest.mark.linux
# Real-time signals are queued, so each one that is sent must arrive.
LOADS_AMID_SIGNALS = """
    #include <dlfcn.h>
    #include <pthread.h>
    static _Atomic int arrived, finished;
    static void count(int number) { arrived++; }
    static void *load(void *index) {
        char name[99];
        for (int n = 0; n < 100; n++) sprintf(name, "libnowhere%ld-%d.so", (long)index, n), dlopen(name, 2), dlerror();
        for (finished++;;) pause();
    }
    int go(void) {
        pthread_t threads[8];
        signal(SIGRTMIN, count);
        for (long i = 0; i < 8; i++) pthread_create(&threads[i], 0, load, (void *)i);
        for (int i = 0; i < 1000; i++) pthread_kill(threads[i % 8], SIGRTMIN), usleep(200);
        for (int i = 0; i < 12000 && (finished < 8 || arrived < 1000); i++) nap(10);
        return arrived;
    }
"""


@pytest.mark.quick
def test_the_streams_and_the_status_pass_through_and_the_text_is_short(explain):
    explain.run("print('out'); print('err', file=sys.stderr); sys.exit(7)")
    assert (explain.status, explain.output.strip(), explain.report["status"]) == (7, "out", 7)
    assert [line.split()[0] for line in explain.text.splitlines()] == [
        "err",
        "safeload:",
        "safeload:",
    ]
    assert list(explain.report) == [
        "format",
        "status",
        "machine",
        "crashes",
        "loads",
        "problems",
        "trials",
    ]
    assert list(explain.temporary.iterdir()) == []


@linux
def test_the_program_sees_what_it_would_see_alone(explain):
    script = explain.root / "tool"
    python = explain.root / "python"  # the first line of a script cannot have a space in a path
    python.symlink_to(sys.executable)
    script.write_text(f"""#!{python} -s
import faulthandler, os, signal, sys
print(sys.argv, sys.orig_argv, sys.flags, sys.path, open("/proc/self/comm").read(), os.open("/", 0))
print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.getsignal(signal.SIGSEGV), faulthandler.is_enabled())
print(sorted(name for name in os.environ if name != "_SAFELOAD_EXPLAIN"), flush=True)
print(sorted(os.listdir("/proc/self/fd")), os.close, os.waitpid, "_socket" in sys.modules)
print([line for line in open("/proc/self/status") if line.startswith(("SigCgt", "SigIgn"))], flush=True)
os.system("ls /proc/self/fd")
""")
    script.chmod(0o755)
    variables = explain.variables | {"LANG": "C", "LC_ALL": "", "LC_CTYPE": ""}
    plain = command("an argument", program=[script], env=variables)
    assert cli("explain", script, "an argument", env=variables).stdout == plain.stdout != ""


@linux
def test_a_program_that_handles_sigsegv_itself_goes_on(explain):
    explain.engine("""#include <setjmp.h>
        static sigjmp_buf back; static void handle(int n) { siglongjmp(back, 1); }
        void go(void) { signal(SIGSEGV, handle); if (!sigsetjmp(back, 1)) *(volatile int *)0 = 1; }""")
    explain.run("library().go()")
    assert (explain.status, explain.report["crashes"]) == (0, [])


@linux
def test_a_thread_that_blocks_every_signal_may_load(explain):
    library = build(explain.root / file_name("late"))
    code = f"""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.CDLL({str(library)!r})
    """
    assert (explain.run(code).status, explain.report["loads"][-1]["path"]) == (0, str(library))


@linux
@pytest.mark.parametrize("setting", ["ulimit -n 256", "ulimit -n 20", "exec >&-"])
def test_few_descriptors_or_a_closed_stream_change_nothing(explain, setting):
    shell = ["sh", "-c", f'{setting}; exec "$0" "$@"', sys.executable]
    explain.run(
        "file = open('data', 'w'); print('progress', flush=True); ctypes.string_at(0)", python=shell
    )
    assert (explain.crash["python"][0]["function"], (explain.root / "data").read_text()) == (
        "string_at",
        "",
    )


@linux
def test_no_load_and_no_signal_is_lost_among_threads(explain):
    explain.engine(LOADS_AMID_SIGNALS)
    explain.run("print(library().go())")
    names = {load["name"] for load in explain.report["loads"] if "nowhere" in load["name"]}
    assert (explain.status, explain.output, len(names)) == (0, "1000\n", 8 * 100)


@linux
def test_a_setuid_program_keeps_its_privileges_after_a_fork(explain):
    """The kernel takes them from a process that is traced as it calls `execve`."""
    explain.engine("""
        void go(void) { execl("/bin/grep", "grep", "TracerPid", "/proc/self/status", NULL); }""")
    explain.run("engine = library(); os.waitpid(os.fork() or engine.go(), 0)")
    assert explain.output.split() == ["TracerPid:", "0"]


@linux
def test_job_control_stops_and_continues_the_program(explain):
    with explain.start("print(os.getpid(), flush=True); input(); import sqlite3") as process:
        program = psutil.Process(int(process.stdout.readline()))
        os.killpg(process.pid, signal.SIGSTOP)
        wait_until(lambda: "stop" in program.status())
        print(file=process.stdin, flush=True)
        time.sleep(0.3)
        assert "stop" in program.status()
        os.killpg(process.pid, signal.SIGCONT)
    assert process.returncode == 0


@linux
def test_ctrl_c_ends_a_shells_loop(explain):
    app = explain.app(
        "import time; print('round', flush=True); time.sleep(0.5); os.killpg(0, 2); time.sleep(9)"
    )
    loop = (
        "setsid",
        "-w",
        "env",
        "--default-signal=INT",
        "bash",
        "-c",
        'for i in 1 2; do "$@"; done',
        "-",
    )
    done = command(sys.executable, "-m", "safeload", "explain", sys.executable, app, program=loop)
    assert done.stdout == "round\n"


@linux
def test_a_python_that_nobody_answers_runs_as_it_would_alone(explain):
    """As on another node of a cluster, which has the same variables."""
    code = "import os; print(len(os.listdir('/proc/self/fd')), flush=True); os.abort()"
    variables = json.loads(explain.run("import json; print(json.dumps(dict(os.environ)))").output)
    done = command("-c", code, env=variables)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGABRT, "4\n", "")


@linux
@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGXCPU", None)]
)
@pytest.mark.parametrize("send", ["kill", "killpg"])
def test_a_signal_arrives_once(explain, number, send):
    code = f"""
        import signal, time
        got = []
        signal.signal({number}, lambda *_: got.append(1))
        time.sleep(0.3); print(flush=True)
        while not got: time.sleep(0.05)
        time.sleep(0.3); sys.exit(10 + len(got))
    """
    with explain.start(code) as process:
        process.stdout.readline()
        getattr(os, send)(process.pid, number)
    assert process.returncode == 11


@linux
@pytest.mark.parametrize("send", ["kill", "killpg"])
def test_under_nohup_a_signal_reaches_only_a_program_that_handles_it(explain, send):
    code = """
        import signal, time
        got = []
        print(flush=True); input(); time.sleep(0.5)
        signal.signal(signal.SIGHUP, lambda *_: got.append(1))
        print(flush=True)
        for _ in range(400): got or time.sleep(0.05)
        time.sleep(0.3); sys.exit(10 + bool(got))
    """
    with explain.start(code, launcher=["nohup"]) as process:
        process.stdout.readline()
        getattr(os, send)(process.pid, signal.SIGHUP)
        print(file=process.stdin, flush=True)
        process.stdout.readline()
        getattr(os, send)(process.pid, signal.SIGHUP)
    assert process.returncode == 11


@linux
@pytest.mark.parametrize("how", ["explain is killed", "its group is", "the program ends"])
def test_a_daemon_is_left_with_no_breakpoint(explain, how):
    code = f"""
        import threading
        if os.fork():
            sys.exit() if {"ends" in how} else os.wait()
            sys.exit()
        os.setsid()
        def load(): input(); import sqlite3; print("loaded", flush=True)
        (thread := threading.Thread(target=load)).start()
        print(os.getpid(), flush=True); thread.join()
    """

    def tracer():
        return int(re.search(r"TracerPid:\s*(\d+)", Path(f"/proc/{daemon}/status").read_text())[1])

    with explain.start(code) as process:
        daemon = int(process.stdout.readline())
        if "ends" not in how:
            (os.killpg if "group" in how else os.kill)(process.pid, signal.SIGKILL)
        wait_until(lambda: not tracer())
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "loaded\n"
    assert list(explain.temporary.iterdir()) == []


@linux
def test_the_commands_status_outlives_a_tracer_that_is_killed(explain):
    explain.run("os.kill(os.getppid(), 9); os._exit(7)")
    assert (explain.status, explain.report["status"]) == (7, 7)


@linux
def test_a_program_can_load_after_its_tracer_was_killed(explain):
    explain.run("import time; os.kill(os.getppid(), 9); time.sleep(3); import sqlite3")
    assert explain.status == 0


@pytest.mark.portable
def test_a_command_that_cannot_start_leaves_an_older_report(explain):
    (report := explain.root / "report.json").write_text("older")
    assert cli("explain", "--report", report, "no-such-program").returncode == 127
    assert report.read_text() == "older"


@pytest.mark.portable
@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "explain needs a command"),
        (["--timeout", "-1", sys.executable], 2, "timeout"),
        (
            ["--report", "no/folder/report.json", sys.executable, "-c", "print(1)"],
            2,
            "cannot write the report",
        ),
        (["--pid", "0"], 2, "--pid needs"),
        (["--pid", "1", "python"], 2, "takes no command"),
        (["no-such-program"], 127, "there is no such command"),
    ],
)
def test_bad_usage_runs_nothing(explain, words, status, message):
    done = cli("explain", *words, cwd=explain.root, env=explain.variables)
    assert (done.returncode, done.stdout, message in done.stderr) == (status, "", True)
    assert list(explain.temporary.iterdir()) == []
