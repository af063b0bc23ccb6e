"""Loads work in processes that are set up as services are, and short of resources."""

import errno
import os
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import safeload
from support import (
    PART,
    SEGFAULT,
    USES_PART,
    build,
    children,
    command,
    need,
    needs_variable,
    on_load,
    python,
    script,
    truncate,
)

linux = pytest.mark.linux


@linux
@pytest.mark.parametrize(
    "setting",
    [
        "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)",
        "os.close(0); os.close(1); os.close(2)",
        "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (2048, r.getrlimit(r.RLIMIT_NOFILE)[1]))\n"
        "for _ in range(1500): os.dup(0)",
        "os.environ.update(HOME='/nonexistent', TMPDIR='/proc')",
        "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
        "open('struct.py', 'w').write('raise SystemExit')",
        "os.environ['PYTHONHOME'] = '/another/python'",
        "import gevent.monkey; gevent.monkey.patch_all()",
        "import eventlet; eventlet.monkey_patch()",
        "sys.executable = '/bin/false'",
        "sys.executable = ''; sys.frozen = True",
    ],
)
def test_a_load_works_in_a_host_set_up_as_services_are(copies, tmp_path, setting):
    copies.build(on_load("abort();"))
    code = f"out = os.dup(1)\n{setting}\n"
    code += "lib = safeload.load('widget', search=sys.argv[1:], check=lambda lib: True)\n"
    code += "os.write(out, os.fsencode(lib.path))"
    assert python(code, *copies.search, cwd=tmp_path) == str(copies.second)


@pytest.mark.parametrize("check", ["None", "lambda library: True"])
def test_a_python_home_that_was_set_later_reaches_only_the_library(copies, check):
    copies.build(on_load(needs_variable("PYTHONHOME")))
    code = (
        f"os.environ['PYTHONHOME'] = '/none'; print(safeload.probe(sys.argv[1], check={check}).ok)"
    )
    assert python(code, copies.first) == "True"


@linux
@pytest.mark.parametrize("framework", ["gevent", "eventlet"])
def test_greenlets_and_their_thread_pools_get_true_verdicts(copies, framework):
    copies.build(on_load(SEGFAULT))
    said = command(script("load_in_greenlets"), framework, *copies.search)
    assert said.stdout.split() == ["11"] * 6 + [str(copies.second)], said.stderr


@linux
def test_a_host_under_address_sanitizer_can_load(copies):
    runtime = command("-print-file-name=libasan.so", program=["gcc"]).stdout.strip()
    need(os.path.isabs(runtime), "gcc's libasan")
    code = "safeload.loaded(); print(safeload.load(sys.argv[1]).cdll.answer())"
    env = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    assert python(code, copies.second, env=env) == "42"


@linux
def test_a_translated_locale_changes_no_verdict(copies, tmp_path):
    need(os.path.exists("/usr/share/i18n/locales/de_DE"), "Debian's package locales")
    command("-i", "de_DE", "-f", "UTF-8", tmp_path / "de_DE.UTF-8", program=["localedef"])
    part = copies.other("gone", "part", PART)
    files = [copies.build(USES_PART, part), copies.other("first", "needy", USES_PART)]
    part.unlink()
    code = """
        import locale
        locale.setlocale(locale.LC_ALL, "")
        print(os.strerror(2).split()[0], *[safeload.probe(f).attempts[0].status for f in sys.argv[1:]])
    """
    env = {"LOCPATH": tmp_path, "LC_ALL": "de_DE.UTF-8", "LANGUAGE": "de"}
    assert python(code, *files, env=env) == "Datei missing-dependency undefined-symbol"


@pytest.mark.parametrize("call", ["probe", "Loader.probe"])
def test_an_interrupt_at_any_moment_leaks_nothing(copies, call):
    assert python(script("interrupt_probes"), copies.second, call) == "nothing leaked"


@pytest.mark.safeload
@linux
def test_a_crash_writes_no_core_file(copies, tmp_path, monkeypatch):
    import resource

    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (hard, hard))
    monkeypatch.chdir(tmp_path)
    copies.build(on_load(SEGFAULT))
    copies.falls_through("crashed")
    assert not list(tmp_path.glob("*core*"))
    assert safeload.probe(
        copies.second, check=lambda _: resource.getrlimit(resource.RLIMIT_CORE)[0] <= 1
    ).ok


@pytest.mark.quick
@pytest.mark.safeload
@linux
def test_out_of_descriptors_is_no_verdict(copies):
    import resource

    limits, outcomes = resource.getrlimit(resource.RLIMIT_NOFILE), []
    for spare in range(24):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (psutil.Process().num_fds() - 1 + spare, limits[1])
        )
        try:
            outcomes.append(safeload.probe("widget", search=copies.search).ok)
        except safeload.ProbeUnavailableError as error:
            assert "SAFELOAD_PYTHON" not in str(error)
            outcomes.append(None)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (outcomes[0], outcomes[-1], False in outcomes, children()) == (None, True, False, [])


@pytest.mark.safeload
@linux
def test_out_of_memory_is_no_verdict(copies):
    import resource

    copies.build("char room[1500 << 20];")
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, resource.RLIM_INFINITY))
    with pytest.raises(safeload.ProbeUnavailableError, match=copies.first.name):
        copies.load()


@linux
def test_out_of_processes_is_no_verdict():
    code = script("probe_without_processes")
    said = python(code, env={"SAFELOAD_PYTHON": "/bin/sh"})  # which any user may run
    assert said.startswith(f"cannot start a child with /bin/sh: {os.strerror(errno.EAGAIN)}")


@pytest.fixture
def public_folder():
    """A folder that any user may read, with a copy of safeload in `copy`."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shutil.copytree(safeload.__path__[0], Path(folder, "copy/safeload"))
        yield Path(folder)


@pytest.mark.quick
@linux
@pytest.mark.parametrize("options", [[], ["--used"]])
def test_losing_access_to_safeload_is_no_verdict(public_folder, options):
    crashing = build(public_folder / "libcrashing.so", on_load("abort();"))
    said = python(script("lose_access"), public_folder / "copy", crashing, *options)
    assert said.split() == ["ProbeUnavailableError"] * 13


@linux
def test_a_guard_that_has_lost_access_says_so_or_blocks(public_folder):
    sound = build(public_folder / "libsound.so")
    damaged = truncate(build(public_folder / "libdamaged.so"))
    code = """
import ctypes, os, sys, safeload
safeload.guard()
os.chmod(os.environ["PYTHONPATH"], 0)
os.geteuid() or os.setuid(65534)
sys.path.clear()  # so that `logging` is out of reach too, wherever Python is
print(ctypes.CDLL(sys.argv[1]).answer())
try: ctypes.CDLL(sys.argv[2])
except safeload.LoadError: print("blocked")
"""
    # The interpreter is named, since the new user may be unable to find one.
    env = {"PYTHONPATH": public_folder / "copy", "SAFELOAD_PYTHON": sys.executable}
    done = command("-c", code, sound, damaged, env=env)
    assert done.stdout.split() == ["42", "blocked"], done.stderr
    assert f"{sound}: loading it unguarded" in done.stderr
    assert "can no longer read safeload's files" in done.stderr


@pytest.mark.quick
@linux
def test_a_crash_is_blocked_although_it_cannot_be_explained(copies):
    code = """
        import ctypes
        safeload.guard()
        sys.modules.update(dict.fromkeys(["safeload.advice.messages"]))
        import logging; logging.basicConfig(stream=sys.stdout)
        try: ctypes.CDLL(sys.argv[1])
        except safeload.LoadError as error: print("SIGABRT" in str(error))
    """
    logged, caught = python(code, copies.build(on_load("abort();"))).splitlines()
    assert (logged.startswith("ERROR"), "died of SIGABRT" in logged, caught) == (True, True, "True")


@pytest.mark.quick
@linux
def test_another_system_fails_on_use_and_not_on_import():
    code = script("load_on_another_system")
    assert python(code).startswith("darwin is not supported")
