"""`safeload run` guards an unchanged program, and is otherwise invisible."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import venv

import pytest

from support import WINDOWS, cli, command, native_package, on_load

linux = pytest.mark.linux
TRIES_FAST = """
    def backend():
        try:
            import fast
        except ImportError:
            return "slow"
        return "fast"
"""


@pytest.fixture
def app(tmp_path):
    def write(*sources, name="app.py"):
        (tmp_path / name).write_text("".join(map(textwrap.dedent, sources)))
        return tmp_path / name

    return write


@pytest.mark.quick
@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"], ["-c", "import app"]])
def test_each_way_to_start_python_is_guarded(app, tmp_path, program):
    core = native_package(tmp_path, "fast", on_load("abort();"))
    app(TRIES_FAST, "print(backend())")
    done = cli("run", sys.executable, *program, cwd=tmp_path)
    assert (done.returncode, done.stdout.strip(), core.name in done.stderr) == (0, "slow", True)


@linux
def test_a_console_script_is_guarded(app, tmp_path):
    native_package(tmp_path, "fast", on_load("abort();"))
    app(TRIES_FAST, "def test_backend(): assert backend() == 'slow'", name="test_app.py")
    done = cli("run", "pytest", cwd=tmp_path, env={"PATH": os.path.dirname(sys.executable)})
    assert "1 passed" in done.stdout


def test_the_pythons_that_a_program_starts_are_guarded(app, tmp_path):
    native_package(tmp_path, "fast", on_load("abort();"))
    main = """
        import multiprocessing, subprocess, sys
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(backend), flush=True)
            subprocess.run([sys.executable, "-c", "import app; print(app.backend())"])
    """
    done = cli("run", sys.executable, app(TRIES_FAST, main), cwd=tmp_path)
    assert done.stdout.split() == ["slow", "slow"]


@pytest.mark.quick
def test_arguments_streams_and_the_status_pass_through(app):
    program = app("import sys; print(sys.argv[1:], input()); print('e', file=sys.stderr); exit(7)")
    words = ["--strict", "--json", "--", "two words", ""]
    line = [sys.executable, "-m", "safeload", "run", "--", sys.executable, program, *words]
    done = subprocess.run(line, input="said", capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (7, f"{words} said\n", "e\n")


@linux
def test_a_signal_reaches_the_program_itself(app):
    program = app("import os, time; print(os.getpid(), flush=True); time.sleep(99)")
    line = [sys.executable, "-m", "safeload", "run", sys.executable, program]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    ignored = cli("run", "grep", "SigIgn", "/proc/self/status").stdout
    assert ignored == command("SigIgn", "/proc/self/status", program=[shutil.which("grep")]).stdout


def test_the_program_has_its_own_module_path_and_modules(app, tmp_path):
    (tmp_path / "site").mkdir()
    app("origin = 'own'", name="site/sitecustomize.py")
    app("origin = 'own'", name="psutil.py")
    program = app(
        "import psutil, sitecustomize, sys; print(psutil.origin, sitecustomize.origin, sys.path)"
    )
    env = {"PYTHONPATH": tmp_path / "site"}
    plain = command(program, env=env).stdout
    nested = cli("run", sys.executable, "-m", "safeload", "run", sys.executable, program, env=env)
    assert (nested.stdout, nested.stderr, plain.startswith("own own")) == (plain, "", True)


@pytest.mark.portable
def test_strict_and_the_timeout_reach_the_guard(copies):
    code = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
    copies.build(on_load('chdir("/"); nap(1000);'))
    results = [
        cli("run", *flags, sys.executable, "-c", code, copies.first)
        for flags in ([], ["--strict"], ["--timeout", "0.3"])
    ]
    assert [done.returncode for done in results] == [0, 1, 1]
    assert "hung for 0.3 s" in results[2].stderr


@pytest.mark.parametrize("variable", ["", "1"])
def test_crash_handlers_are_the_programs_own_choice(app, variable):
    program = app("import faulthandler, sqlite3; print(faulthandler.is_enabled())")
    done = cli("run", sys.executable, program, env={"PYTHONFAULTHANDLER": variable})
    assert done.stdout.strip() == str(bool(variable))


@linux
@pytest.mark.parametrize("is_the_commands", [True, False])
def test_a_pth_file_is_guarded_in_the_commands_own_python(tmp_path, is_the_commands):
    venv.create(tmp_path / "env", symlinks=True)
    python, (site,) = tmp_path / "env/bin/python", (tmp_path / "env/lib").glob("*/site-packages")
    native_package(site, "fast", on_load("abort();"))
    (site / "a.pth").write_text("import fast")
    (site / "z.pth").write_text("\n".join(sys.path))
    runner = ["-S", "-c", f"import sys; sys.path += {sys.path!r}; import safeload.__main__"]
    words = "run", python.with_name("python3"), "-c", "print('ran')"
    done = command(*runner, *words, program=[python]) if is_the_commands else cli(*words)
    if is_the_commands:
        assert (done.stdout, "cannot import fast._core safely" in done.stderr) == ("ran\n", True)
    else:
        assert done.returncode == -signal.SIGABRT


@linux
@pytest.mark.parametrize("locale", [[], ["LC_CTYPE=C"], ["LC_CTYPE=C.UTF-8"]])
def test_the_program_gets_only_two_new_variables(locale):
    bare = ["env", "-i", f"PATH={os.environ['PATH']}", *locale]
    plain, guarded = [
        set(command(*runner, "env", program=bare).stdout.splitlines())
        for runner in ([], [sys.executable, "-m", "safeload", "run"])
    ]
    assert sorted(line.partition("=")[0] for line in plain ^ guarded) == [
        "PYTHONPATH",
        "_SAFELOAD_RUN",
    ]


def test_a_wrong_command_gets_a_clear_error(app, tmp_path):
    unknown = cli("run", "nosuchcommand")
    assert (unknown.returncode, "nosuchcommand: there is no such" in unknown.stderr) == (127, True)
    assert [cli("run", *words).returncode for words in ([], ["--timeout", "0", "x"])] == [2, 2]
    if not WINDOWS:
        script = cli("run", app("", name="my app.py"), "--token=secret")
        assert (script.returncode, "secret" in script.stderr) == (126, False)
        assert f" safeload run python '{tmp_path}/my app.py'\n" in script.stderr
