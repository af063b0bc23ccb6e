"""Tells `safeload explain` about one Python of a program, and imports nothing of safeload's.

The Python reports how it was started, and at its end an uncaught exception. On Linux, each report
is a connection to `commands/explain/linux_supervisor.py`, which then traces the process.
On Windows, each report is a file in the folder that `commands/explain/windows.py` reads.
"""

import atexit
import marshal
import os
import sys
import time

_ADDRESS = os.environ["_SAFELOAD_EXPLAIN"]
_SEARCH_VARIABLES = ("PYTHON", "LD_", "GLIBC_TUNABLES", "PATH", "CONDA_PREFIX")
_WORDS_FOR_NATIVE_CODE = ("librar", ".so", ".dll", "symbol", "function '")
_SECONDS_TO_ANSWER = 10
_USE_FAULTHANDLER = b"dump"  # the answer if no tracer can read this process's Python frames
_HIGH_DESCRIPTOR = 1000
_CRASH_SIGNALS = (4, 6, 7, 8, 11)  # those that faulthandler handles


def start() -> None:
    """Report this Python's start. If nobody answers, as on another machine, this raises."""
    if "_SAFELOAD_TRIAL" in os.environ:
        _make_change(*os.environ["_SAFELOAD_TRIAL"].split())
    try:
        folder = os.getcwd()
    except OSError:  # it has been deleted
        folder = os.sep
    variables = {key: os.environ[key] for key in os.environ if key.startswith(_SEARCH_VARIABLES)}
    module_path = [os.path.dirname(sys.argv[0]) if sys.argv else ""]
    _report("start", (sys.executable, folder, variables, module_path))
    atexit.register(_report_uncaught_exception)


def _make_change(package: str, action: str, argument: str) -> None:
    """For a trial of `--try-fixes`, act just before the program first imports a package."""
    is_done = False

    def on_event(event: str, details: tuple[object, ...]) -> None:
        nonlocal is_done
        if is_done or event != "import" or not f"{details[0]}.".startswith(f"{package}."):
            return
        is_done = True
        if action == "import":
            __import__(argument)
        else:
            __import__("multiprocessing").set_start_method(argument, force=True)

    sys.addaudithook(on_event)


def _report_uncaught_exception() -> None:
    """Report which modules were being imported. The exception's text may hold a secret."""
    error = getattr(sys, "last_value", None)
    if not isinstance(error, Exception):
        return
    try:
        importing, entry = [], error.__traceback__
        while entry:
            name = str(entry.tb_frame.f_globals.get("__name__"))
            if entry.tb_frame.f_code.co_name == "<module>" and name not in sys.modules:
                importing.append(name)
            entry = entry.tb_next
        imported = [name for name in map(str, sys.modules) if "." not in name]
        path = list(map(str, sys.path))
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        _report("error", (importing, imported, path, _looks_native(error, importing), absent))
    except Exception:  # explain has ended, or the exception has no text
        return


def _looks_native(error: Exception, importing: list[str]) -> bool:
    """Say whether an exception speaks of a library, or has come straight out of an import."""
    if isinstance(error, ModuleNotFoundError) and error.name:  # a package may lack its extension
        return "." in error.name and error.name.rpartition(".")[0] in importing
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry is None or isinstance(error, SyntaxError):
        return False
    import opcode

    code = entry.tb_frame.f_code
    if code.co_filename.endswith((".pyx", ".pxd")):  # Cython adds such frames
        return True
    instruction = opcode.opname[code.co_code[entry.tb_lasti]]
    text = str(error).lower()
    return instruction.startswith("IMPORT_") or any(word in text for word in _WORDS_FOR_NATIVE_CODE)


if sys.platform == "win32":
    _FOLDER, _, _DEADLINE = _ADDRESS.rpartition(",")

    def _report(kind: str, value: object) -> None:
        path = os.path.join(_FOLDER, f"{os.getpid()}.{kind}")
        with open(f"{path}-partial", "wb") as file:
            marshal.dump(value, file, 2)  # type: ignore[arg-type]
        os.replace(f"{path}-partial", path)
        if kind == "start":
            _use_faulthandler()

    def _use_faulthandler() -> None:
        import faulthandler

        stacks = os.open(os.path.join(_FOLDER, f"stacks.{os.getpid()}"), os.O_WRONLY | os.O_CREAT)
        faulthandler.enable(stacks, all_threads=False)
        if _DEADLINE:
            faulthandler.dump_traceback_later(max(float(_DEADLINE) - time.time(), 0.1), file=stacks)
        atexit.register(os.write, stacks, b"The process has reached a normal exit")

else:

    def _report(kind: str, value: object) -> None:
        had_module = "_socket" in sys.modules
        import _socket

        if not had_module:
            del sys.modules["_socket"]
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        try:
            connection.settimeout(_SECONDS_TO_ANSWER)
            connection.connect("\0" + _ADDRESS)
            connection.recv(16)  # until explain is ready
            connection.send(marshal.dumps((kind, value), 2))  # type: ignore[arg-type]
            if connection.recv(16) == _USE_FAULTHANDLER:
                connection.setblocking(True)
                _use_faulthandler(connection.fileno())
        finally:
            connection.close()

    def _use_faulthandler(connection: int) -> None:
        """Have a crash send its Python frames over the connection. Forks inherit that."""
        import faulthandler
        import fcntl

        if faulthandler.is_enabled():  # the program prints its own
            return
        # A high number, so that the program's descriptors keep theirs.
        lowest = min(_HIGH_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") - 2)
        faulthandler.enable(
            fcntl.fcntl(connection, fcntl.F_DUPFD_CLOEXEC, lowest), all_threads=False
        )
        atexit.register(_keep_later_handlers)

    def _keep_later_handlers() -> None:
        """Turn faulthandler off, and keep each handler that a library has installed since.

        As Python ends, faulthandler would put back the handlers that it found. A JVM, whose threads
        fault on purpose, would die of that.
        """
        import ctypes
        import faulthandler
        from itertools import chain, starmap

        libc = ctypes.PyDLL(None)
        python = ctypes.cast(ctypes.pythonapi.Py_IncRef, ctypes.c_void_p)

        def file_of(address: object) -> int:
            info = (ctypes.c_size_t * 4)()
            libc.dladdr(address, info)
            return int(info[1])

        later = []
        for number in _CRASH_SIGNALS:
            action = (ctypes.c_size_t * 32)()
            libc.sigaction(number, None, action)
            if file_of(ctypes.c_size_t(action[0])) != file_of(python):
                later.append((number, action, None))
        # These run with no bytecode in between, which keeps the gap to microseconds.
        list(chain(starmap(faulthandler.disable, [()]), starmap(libc.sigaction, later)))
