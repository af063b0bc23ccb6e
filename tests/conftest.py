import os
import signal
import tempfile
import tracemalloc

import pytest

pytest.register_assert_rewrite("support")

import support  # noqa: E402

pytest_plugins = ["pytester"]

# This machine's own toolkits must not decide a test.
for name in list(os.environ):
    if name.startswith(
        ("SAFELOAD_", "CUDA_", "CUDNN_", "NCCL_", "CONDA_", "MKL", "TBB", "CMPLR_", "ROCM_", "HIP_")
    ):
        del os.environ[name]

# Nor must nohup, or a shell's `&`. Children inherit an ignored signal, but not a handler.
for name in ("SIGINT", "SIGQUIT", "SIGHUP"):
    if hasattr(signal, name) and signal.getsignal(signal.Signals[name]) == signal.SIG_IGN:
        signal.signal(signal.Signals[name], lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run the tests that need gigabytes")
    parser.addoption("--quick", action="store_true", help="run only a few tests of each slow file")
    parser.addoption("--all", action="store_true", help="under Wine, also run the portable tests")
    parser.addoption(
        "--share", default="0/1", metavar="I/N", help="run every Nth test, from the Ith"
    )


def pytest_configure(config):
    """Give the run a cache of compiled libraries, which its workers and children inherit."""
    if support.CACHE_VARIABLE not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="compiled-")
        config.add_cleanup(folder.cleanup)
        os.environ[support.CACHE_VARIABLE] = folder.name


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    unwanted = {"linux" if support.WINDOWS else "windows"}
    if not config.getoption("large"):
        unwanted.add("large")
    if support.WINE and not config.getoption("all"):
        unwanted.add("portable")
    wanted = [item for item in items if not unwanted & {mark.name for mark in item.iter_markers()}]
    if config.getoption("quick"):
        wanted = quick_selection(wanted)
    first, step = map(int, config.getoption("share").split("/"))
    kept = wanted[first::step]
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


def quick_selection(items):
    """The tests that are marked `quick`, and all the tests of each file that has none of those."""
    sampled = {item.path for item in items if item.get_closest_marker("quick")}
    return [item for item in items if item.get_closest_marker("quick") or item.path not in sampled]


@pytest.fixture
def copies(tmp_path):
    return support.Copies(tmp_path)


@pytest.fixture
def on_path(monkeypatch):
    """Put sets of real packages, or folders, at the front of sys.path, in the order given."""

    def put(*sets):
        for each in reversed(sets):
            monkeypatch.syspath_prepend(support.package(each) if isinstance(each, str) else each)

    return put


@pytest.fixture
def site(tmp_path, on_path):
    (tmp_path / "site").mkdir()
    on_path(tmp_path / "site")
    return tmp_path / "site"


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def hanging(copies, runs):
    return copies.other(
        "first", "hanging", support.on_load(support.leave_mark(runs) + support.HANG)
    )


@pytest.fixture
def no_huge_allocation():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20
