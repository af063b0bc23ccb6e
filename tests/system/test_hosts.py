"""Loads work in processes that are set up as services are, and short of resources."""

import errno
import os

import psutil
import pytest

import safeload
from support import SEGFAULT, children, on_load, python, script

pytestmark = pytest.mark.safeload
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
        except safeload.ProbeUnavailableError:
            outcomes.append(None)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (outcomes[0], outcomes[-1], False in outcomes, children()) == (None, True, False, [])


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


@linux
def test_another_system_fails_on_use_and_not_on_import():
    code = script("load_on_another_system")
    assert python(code).startswith("darwin is not supported")
