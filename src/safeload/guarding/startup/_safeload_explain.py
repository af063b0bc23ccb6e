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

_FOLDER, _READER, _DESCRIPTOR, _DEADLINE = os.environ["_SAFELOAD_EXPLAIN"].rsplit(",", 3)
_SEARCH_VARIABLES = ("PYTHON", "LD_", "GLIBC_TUNABLES", "PATH", "CONDA_PREFIX")
_NAME_VARIABLE = "_SAFELOAD_PROCESS_NAME"
_SIGNAL_BITS = 0x7F  # of a status from `waitpid`


def start(may_restart: bool) -> None:
    """Have this Python leave evidence. It may start again first, if it has run nothing yet."""
    if sys.platform == "win32":
        _dump_stacks_on_windows()
    elif not _freeze_on_crash(may_restart):
        return
    variables = {
        key: value for key, value in os.environ.items() if key.startswith(_SEARCH_VARIABLES)
    }
    _write("start", (sys.executable, os.getcwd(), sys.argv[0] if sys.argv else "", variables))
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


if sys.platform == "win32":

    def _dump_stacks_on_windows() -> None:
        path = os.path.join(_FOLDER, f"stacks.{os.getpid()}")
        stacks = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOINHERIT)
        faulthandler.enable(stacks, all_threads=False)
        if _DEADLINE:
            faulthandler.dump_traceback_later(max(float(_DEADLINE) - time.time(), 0.1), file=stacks)
        atexit.register(_write, "end", None)

else:

    def _freeze_on_crash(may_restart: bool) -> bool:
        """Return False if that is done already, as in a subinterpreter.

        `faulthandler.enable` would not do. At exit it puts back the handlers that it found, and so
        takes SIGSEGV away from a JVM whose threads still need it.
        """
        from importlib.machinery import SourceFileLoader

        package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        freeze = type(sys)("_safeload_freeze")
        path = os.path.join(package, "system", "linux", "freeze.py")
        SourceFileLoader(freeze.__name__, path).exec_module(freeze)
        if freeze.is_armed(os.getpid()):
            return False

        stacks_path, descriptor = os.path.join(_FOLDER, "stacks"), int(_DESCRIPTOR)
        if may_restart and "LD_DEBUG" not in os.environ and _is_plain_python_on_glibc():
            _restart_with_loader_log(stacks_path, descriptor)
        _tidy_after_restart(stacks_path)
        stacks = os.open(stacks_path, os.O_WRONLY | os.O_APPEND)
        try:
            if not os.path.lexists(f"/proc/self/fd/{descriptor}"):
                os.dup2(stacks, descriptor, inheritable=False)
                faulthandler.register(freeze.DUMP_SIGNAL, descriptor, all_threads=False)
        finally:
            os.close(stacks)
        freeze.arm(int(_READER))
        freeze.follow_handlers()
        _note_crashed_children(freeze.CRASH_SIGNALS)

        def note_fork(first_pid: int = os.getpid()) -> None:
            freeze.allow_tracing(int(_READER))
            _write("fork", first_pid)

        os.register_at_fork(after_in_child=note_fork)
        return True

    def _note_crashed_children(crash_signals: tuple[int, ...]) -> None:
        """A child that has its own handler may die without freezing. Only its parent sees that."""
        original = os.waitpid

        def waitpid(pid: int, options: int, /) -> tuple[int, int]:
            child, status = original(pid, options)
            if child and status & _SIGNAL_BITS in crash_signals:
                _write("died", status & _SIGNAL_BITS, child)
            return child, status

        os.waitpid = waitpid

    def _is_plain_python_on_glibc() -> bool:
        program = os.path.realpath("/proc/self/exe")
        is_python = os.path.basename(program).startswith("python")
        is_glibc = "CS_GNU_LIBC_VERSION" in os.confstr_names
        return is_python and is_glibc and program == os.path.realpath(sys.executable)

    def _restart_with_loader_log(stacks_path: str, descriptor: int) -> None:
        """Replace this Python with one whose loader keeps a log. The loader decides that at exec.

        The loader opens its log on the lowest free descriptor, and goes on writing there even if
        the program closes it. So every descriptor up to a high one is filled for the exec.
        """
        variables = dict(os.environb)
        variables[b"LD_DEBUG"] = b"files,libs"
        variables[b"LD_DEBUG_OUTPUT"] = os.fsencode(os.path.join(_FOLDER, "loads"))
        with open("/proc/self/comm", "rb") as name, open("/proc/self/environ", "rb") as initial:
            variables[os.fsencode(_NAME_VARIABLE)] = name.read().rstrip(b"\n")
            entries = [entry.partition(b"=") for entry in initial.read().split(b"\0")]
        # In the C locale, Python has set LC_CTYPE as it started (PEP 538).
        variables.pop(b"LC_CTYPE", None)
        variables.update({key: value for key, _, value in entries if key == b"LC_CTYPE"})
        try:
            filler = os.open(stacks_path, os.O_RDONLY)
            while filler < descriptor:
                os.set_inheritable(filler, True)
                filler = os.dup(filler)
            os.set_inheritable(filler, True)
            os.execve(sys.executable, sys.orig_argv, variables)
        except OSError:  # such as a low limit on descriptors
            return

    def _tidy_after_restart(stacks_path: str) -> None:
        for name in os.listdir("/proc/self/fd"):
            try:
                path = os.readlink(f"/proc/self/fd/{name}")
            except OSError:  # the descriptor that listed the others
                continue
            if path == stacks_path:
                os.close(int(name))
            elif os.path.dirname(path) == _FOLDER:
                os.set_inheritable(int(name), False)
        if _NAME_VARIABLE in os.environ:
            del os.environ["LD_DEBUG"], os.environ["LD_DEBUG_OUTPUT"]
            with open("/proc/self/comm", "wb") as process_name:
                process_name.write(os.fsencode(os.environ.pop(_NAME_VARIABLE)))
