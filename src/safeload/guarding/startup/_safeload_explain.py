"""Prepares one Python of a program for `safeload explain`, and imports nothing of safeload's.

The Python leaves its evidence in explain's folder, which `commands/explain/watch.py` reads:

    PID.start   how the Python was started
    PID.fork    the id of the Python that this process is a fork of
    PID.error   the imports that an uncaught exception has passed through
    PID.died    the signal that a child has died of, as its parent has seen
    PID.end     on Windows: the Python has reached a normal exit
    loads.PID   glibc's log of every load
    stacks      faulthandler's output. On Windows, each process has its own stacks.PID
"""

import atexit
import faulthandler
import marshal
import os
import sys
import time

_FOLDER, _READER, _DEADLINE = os.environ["_SAFELOAD_EXPLAIN"].rsplit(",", 2)
_SEARCH_VARIABLES = ("PYTHON", "LD_", "GLIBC_TUNABLES", "PATH", "CONDA_PREFIX")


def start(may_restart: bool) -> None:
    """Have this Python leave evidence. It may start again first, if it has run nothing yet."""
    try:
        folder = os.getcwd()
    except OSError:  # it has been deleted
        folder = os.sep
    if sys.platform == "win32":
        descriptor = _dump_stacks_on_windows()
    else:
        linux = __import__("_safeload_explain_linux")
        del sys.modules[linux.__name__]
        descriptor = linux.prepare(_FOLDER, int(_READER), may_restart, _write)
    variables = {
        key: value for key, value in os.environ.items() if key.startswith(_SEARCH_VARIABLES)
    }
    module_path = [os.path.dirname(sys.argv[0]) if sys.argv else ""]
    _write("start", (sys.executable, folder, variables, module_path, descriptor))
    atexit.register(_note_uncaught_exception)


def _write(kind: str, value: object, pid: int | None = None) -> None:
    path = os.path.join(_FOLDER, f"{pid or os.getpid()}.{kind}")
    try:
        with open(f"{path}-partial", "wb") as file:
            marshal.dump(value, file, 2)  # type: ignore[arg-type]
        os.replace(f"{path}-partial", path)
    except (OSError, ValueError):  # explain has ended, or the program has changed its user
        return


def _note_uncaught_exception() -> None:
    """Record which modules were being imported. The exception's text may hold a secret."""
    error = getattr(sys, "last_value", None)
    if not isinstance(error, Exception):
        return
    importing, entry = [], error.__traceback__
    while entry:
        if entry.tb_frame.f_code.co_name == "<module>":
            importing.append(str(entry.tb_frame.f_globals.get("__name__")))
        entry = entry.tb_next
    _write("error", (importing, list(map(str, sys.modules)), list(map(str, sys.path))))


def _dump_stacks_on_windows() -> int:
    stacks = os.open(os.path.join(_FOLDER, f"stacks.{os.getpid()}"), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stacks, all_threads=False)
    if _DEADLINE:
        faulthandler.dump_traceback_later(max(float(_DEADLINE) - time.time(), 0.1), file=stacks)
    atexit.register(_write, "end", None)
    return stacks
