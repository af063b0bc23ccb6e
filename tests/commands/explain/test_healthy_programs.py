"""A healthy program behaves under `safeload explain` as without it, and nothing is left behind."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from support import build, cli, command, file_name, is_gone, wait_until

linux = pytest.mark.linux
CRASH_ON_A_LINE = "print(os.getpid(), flush=True); sys.stdin.readline(); ctypes.string_at(0)"


def start(explain, code):
    words = [sys.executable, "-m", "safeload", "explain", sys.executable, explain.app(code)]
    variables = os.environ | {name: str(value) for name, value in explain.variables.items()}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(words, env=variables, text=True, start_new_session=True, **pipes)


@pytest.mark.quick
def test_the_streams_and_the_status_pass_through_and_the_text_is_one_line(explain):
    explain.run("print('out'); print('err', file=sys.stderr); sys.exit(7)")
    assert (explain.status, explain.output.strip(), explain.report["status"]) == (7, "out", 7)
    assert [line.split()[0] for line in explain.text.splitlines()] == ["err", "safeload:"]
    assert list(explain.report) == ["format", "status", "machine", "crashes", "loads", "problems"]
    assert list(explain.temporary.iterdir()) == []


@linux
def test_the_program_sees_what_it_would_see_alone(explain):
    script = explain.root / "tool"
    script.write_text(f"""#!{sys.executable} -s
import faulthandler, os, pickle, signal, sys
print(sys.argv, sys.orig_argv, sys.flags, sys.path, open("/proc/self/comm").read(), os.open("/", 0))
print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.getsignal(signal.SIGSEGV), faulthandler.is_enabled())
print(sorted(name for name in os.environ if name != "_SAFELOAD_EXPLAIN"), flush=True)
class File: close = os.close
File().close(os.open("/", 0)), pickle.loads(pickle.dumps(os.close))(os.open("/", 0))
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
def test_a_thread_that_blocks_every_signal_but_sigsegv_has_not_crashed(explain):
    code = """
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV})
        time.sleep(0.5)
    """
    assert (explain.run(code).status, explain.report["crashes"]) == (0, [])


@linux
def test_the_loaders_log_never_reaches_a_file_of_a_daemons(explain):
    library = build(explain.root / file_name("late"))
    explain.run(f"""
        import contextlib, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        os.closerange(3, 2048)
        for number in range(3, 2048):
            with contextlib.suppress(OSError): os.close(number)
        files = [open(f"data{{number}}", "w") for number in range(1100)]
        ctypes.CDLL({str(library)!r})
    """)
    assert {file.read_text() for file in explain.root.glob("data*")} == {""}
    assert explain.report["loads"][-1]["path"] == str(library)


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
def test_the_log_stays_small_in_a_long_run(explain):
    explain.run("""
        import contextlib, glob, time
        for count in range(12000):
            with contextlib.suppress(OSError): ctypes.CDLL("libnowhere.so")
            count % 1000 or time.sleep(0.2)
        time.sleep(0.5)
        print(max(map(os.path.getsize, glob.glob(os.environ["TMPDIR"] + "/*/*"))))
    """)
    names = [load["name"] for load in explain.report["loads"]]
    assert (int(explain.output) <= 1 << 20, names.count("libnowhere.so")) == (True, 1)


@linux
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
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
    with start(explain, code) as process:
        process.stdout.readline()
        getattr(os, send)(process.pid, number)
    assert process.returncode == 11


@linux
@pytest.mark.parametrize("how", ["explain is killed", "the program leaves a daemon"])
def test_no_process_stays_frozen_and_no_file_stays_after_explain(explain, how):
    daemonise = "os.fork() and os._exit(0)\n" if "daemon" in how else ""
    with start(explain, daemonise + CRASH_ON_A_LINE) as process:
        program = psutil.Process(int(process.stdout.readline()))
        if not daemonise:
            process.kill()
        process.wait()
        assert not is_gone(program)
    wait_until(lambda: is_gone(program))
    wait_until(lambda: not any(explain.temporary.iterdir()))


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
        (["no-such-program"], 127, "there is no such command"),
    ],
)
def test_bad_usage_runs_nothing(explain, words, status, message):
    done = cli("explain", *words, cwd=explain.root, env=explain.variables)
    assert (done.returncode, done.stdout, message in done.stderr) == (status, "", True)
    assert list(explain.temporary.iterdir()) == []
