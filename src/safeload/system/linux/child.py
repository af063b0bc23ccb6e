"""What a Linux child does to its own process: it starts, checks libraries' effects, and exits."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import ctypes
import os
import struct
import sys
from itertools import chain, compress, repeat
from operator import add, attrgetter

assert sys.platform != "win32"

import fcntl
import resource

from ...base import c_calls
from ...base.c_calls import call, store
from .native import LinkMap, environ, libc, parse_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any, NoReturn

    from ...base.c_calls import Call

    Library = tuple[bytes, Sequence[int]]  # a path, and the `destructors` of its Binary

Limits = tuple[int | None, tuple[tuple[int, int], ...]]

# The child's stdin is /dev/null, opened with this flag. If the flag is gone, a library has replaced
# stdin, even if only with another /dev/null.
STDIN_MARK = os.O_APPEND
POLLIN, POLLOUT = 1, 4
O_PATH = 0o10000000  # a Python that was built with old kernel headers lacks the name
PROBES_SUFFIX = "-probes"  # of the address at which `safeload explain` hears of probes
_AF_UNIX = _SOCK_STREAM = 1
_PR_SET_PTRACER = 0x59616D61
_IONBF = 2
_UNSHARED_FILES = ("pipe:", "anon_inode:", "/memfd:", "/dev/null", "/dev/random", "/dev/urandom")

# The limits that are copied from the host. A child keeps its own limit on core files.
_FOLLOWED_LIMITS = sorted(
    {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
    - {resource.RLIMIT_CORE}
)
_M_ARENA_MAX = -8
_MAX_DESTRUCTORS = 1 << 20  # in one library. A damaged file may claim any number.

_WATCHED_SIGNALS = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGPIPE)
_CRASH_SIGNALS = (_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGILL, _signal.SIGFPE, _signal.SIGABRT)
_INTERVAL_TIMERS = (_signal.ITIMER_REAL, _signal.ITIMER_VIRTUAL, _signal.ITIMER_PROF)
_LINKS = (b"/proc/self/cwd", b"/proc/self/fd/0", b"/proc/self/fd/1", b"/proc/self/fd/2")
_LOCK_FOLDERS = list(filter(os.path.isdir, ["/run", "/run/lock", "/dev/shm"]))

_SignalAction = ctypes.c_size_t * 32  # larger than any `struct sigaction`. The handler is first.
_Timer = ctypes.c_long * 4  # an interval and the time left, each in two parts
_Path = ctypes.c_char * 4096
_Destructor = ctypes.PYFUNCTYPE(None)
_pointer, _size = ctypes.c_void_p, ctypes.c_size_t

_poll = ctypes.CDLL(None).poll


# Starting, and following the host's settings


def become_child(arguments: list[str]) -> tuple[int, int]:
    """Prepare this process to be a child, and return the descriptors for requests and replies."""
    requests, replies, lifeline = channel = list(map(int, arguments))
    _die_with_host(lifeline)
    for descriptor in channel:
        os.set_inheritable(descriptor, False)
    _close_inherited_descriptors()
    next(no_core_files_call())
    # Unbuffered, so that what a library prints just before a crash reaches the host.
    libc.setvbuf(_pointer.in_dll(libc, "stdout"), None, _IONBF, 0)
    return requests, replies


def _die_with_host(lifeline: int) -> None:
    """Have the kernel kill this process group when the host's end of the lifeline closes.

    The lifeline is a pipe to which the host never writes. With O_ASYNC, the kernel signals the
    owner of the reading end when the last writer closes, and F_SETSIG makes that signal SIGKILL. No
    code has to run in the child, so this works even while a constructor hangs.

    PR_SET_PDEATHSIG would fire too early, when the thread that spawned the child ends.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, _signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(lifeline, 1)
    except BlockingIOError:
        return
    exit_immediately()  # end of file: the host died before the lifeline was armed


def _close_inherited_descriptors() -> None:
    """Close the sockets and locks that the host left inheritable."""
    for descriptor in open_descriptors():
        try:
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)
        except OSError:
            continue  # the descriptor that listed the others is closed already


def excusing_calls(address: str) -> list[Call]:
    """Return the calls that tell `safeload explain` that this process is a probe, and may die."""
    name = struct.pack("H", _AF_UNIX) + os.fsencode(f"\0{address}{PROBES_SUFFIX}")
    socket: list[int] = []
    return [
        call(socket.extend, call(libc.socket, _AF_UNIX, _SOCK_STREAM | os.O_NONBLOCK, 0)),
        map(libc.connect, socket, [name], [len(name)]),
        map(libc.close, socket),
    ]


def allow_tracing() -> None:
    """Let the host's other children trace this one, where Yama allows that only to ancestors."""
    libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getppid()), None, None, None)


def no_core_files_call() -> Call:
    """Return a call after which a crash writes no core file."""
    # The kernel ignores a limit of 0 when it pipes cores to a program, and honours 1 instead.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_CORE)
    soft_limit = 1 if hard_limit and _cores_are_piped() else 0
    return call(libc.setrlimit, resource.RLIMIT_CORE, (ctypes.c_long * 2)(soft_limit, hard_limit))


def _cores_are_piped() -> bool:
    try:
        with open("/proc/sys/kernel/core_pattern", "rb") as pattern:
            return pattern.read(1) == b"|"
    except OSError:
        return False


def read_limits() -> Limits:
    """Return this process's umask and resource limits."""
    # `os.umask` reads the mask by changing it, which would affect other threads.
    with open("/proc/self/status", "rb", buffering=0) as status:
        digits = status.read(256).partition(b"\nUmask:")[2].split()[:1]  # since Linux 4.7
    umask = int(digits[0], 8) if digits else None
    return umask, tuple(map(resource.getrlimit, _FOLLOWED_LIMITS))


def set_limits(limits: Limits) -> None:
    """Apply the umask and resource limits that `read_limits` returned in the host."""
    umask, resource_limits = limits
    if umask is not None:
        os.umask(umask)
    for kind, limit in zip(_FOLLOWED_LIMITS, resource_limits, strict=True):
        if resource.getrlimit(kind) != limit:
            resource.setrlimit(kind, limit)
    # A malloc arena for a worker thread would reserve 64 MB, and the address space may be limited.
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)


def variables() -> dict[str, str]:
    """Return this process's variables, including those that native code has set."""
    return parse_variables(environ())


def set_dll_directories(folders: list[str]) -> None:
    """Do nothing, since ld.so's folders are fixed when the process starts."""


def await_request(descriptor: int, seconds: float) -> bool:
    """Wait until the host has sent something or is gone. Return False if the time ran out."""
    entry = (ctypes.c_int * 2)(descriptor, 0)  # struct pollfd
    ctypes.c_short.from_buffer(entry, 4).value = POLLIN
    return bool(_poll(entry, ctypes.c_ulong(1), int(seconds * 1000)))


# Detecting and undoing a library's effects on the process


class HazardState(ctypes.Structure):
    """The process state that a hazard would change.

    Only calls into libc fill it in, so a fork that cannot run bytecode can read the state too.
    """

    _fields_ = (
        ("actions", _SignalAction * len(_WATCHED_SIGNALS)),
        ("timers", _Timer * len(_INTERVAL_TIMERS)),
        ("links", _Path * len(_LINKS)),
        ("stdin_flags", ctypes.c_int),
    )

    def reading_calls(self) -> list[Call]:
        """Return the calls that fill in the fields."""
        room = ctypes.c_size_t(ctypes.sizeof(_Path) - 1)
        return [
            map(libc.sigaction, _WATCHED_SIGNALS, [None] * len(self.actions), self.actions),
            map(libc.getitimer, _INTERVAL_TIMERS, self.timers),
            map(libc.readlink, _LINKS, self.links, [room] * len(self.links)),
            store(self, "stdin_flags", call(libc.fcntl, 0, fcntl.F_GETFL)),
        ]

    def by_hazard(self) -> dict[str, object]:
        """Return the state that each hazard would change."""
        on_interrupt, on_terminate, on_broken_pipe = [action[0] for action in self.actions]
        directory, *streams = [link.value for link in self.links]
        # Python ignores SIGPIPE. A handler is harmless too: only the default action kills.
        dies_of_broken_pipe = on_broken_pipe == _signal.SIG_DFL
        armed = [any(timer[2:]) for timer in self.timers]
        return {
            "signals": (on_interrupt, on_terminate, dies_of_broken_pipe, armed),
            "working-directory": directory,
            "descriptors": (streams, self.stdin_flags & STDIN_MARK),
        }


def observe() -> dict[str, object]:
    """Return the state that each hazard would change."""
    state = HazardState()
    c_calls.run(state.reading_calls())
    values = state.by_hazard()
    return values | {"signals": (values["signals"], _armed_posix_timers())}


class SavedState:
    """Saves process state before the host's libraries are replayed, and restores it afterwards."""

    def __init__(self) -> None:
        self._directory = os.open("/proc/self/cwd", O_PATH) if os.access(".", os.X_OK) else None
        self._on_broken_pipe = _action(_signal.SIGPIPE)

    def undo(self) -> None:
        """Disarm the timers, ignore SIGPIPE again, and go back to the working directory."""
        for timer in _INTERVAL_TIMERS:
            _signal.setitimer(timer, 0)
        for timer in _armed_posix_timers():
            libc.timer_delete(ctypes.c_void_p(timer))
        libc.sigaction(_signal.SIGPIPE, self._on_broken_pipe, None)
        if self._directory is not None:  # None if this user may not enter the directory
            libc.fchdir(self._directory)
            libc.close(self._directory)


def reset_crash_handlers() -> None:
    """Restore the default action of the crash signals, so that a crash ends the child at once."""
    for number in _CRASH_SIGNALS:
        libc.signal(number, None)


def open_descriptors() -> list[int]:
    """List this process's descriptors. The one that read the list is included, but closed."""
    return [int(name) for name in os.listdir("/proc/self/fd")]


def descriptor_count() -> int:
    """Count this process's descriptors, except those that cannot affect another process."""
    count = 0
    for descriptor in open_descriptors():
        try:
            if descriptor > 2:
                count += not os.readlink(f"/proc/self/fd/{descriptor}").startswith(_UNSHARED_FILES)
        except OSError:
            continue  # the descriptor that listed the others is closed already
    return count


def thread_count() -> int:
    """Count this process's threads."""
    return os.stat("/proc/self/task").st_nlink - 2  # a link for each, beside "." and ".."


def file_activity() -> object:
    """Return a value that changes when this process writes or makes a file.

    It holds the count of write calls, and the modification times of the usual folders for lock
    files.
    """
    times = [os.stat(folder).st_mtime_ns for folder in ("/proc/self/cwd", *_LOCK_FOLDERS)]
    return times, _proc_values("io", b"syscw:")


def files_in_lock_folders() -> set[str]:
    """Return the file names in the working directory and in the usual folders for lock files."""
    readable = [folder for folder in (os.curdir, *_LOCK_FOLDERS) if os.access(folder, os.R_OK)]
    return {name for folder in readable for name in os.listdir(folder)}


def handler_of(number: int) -> int:
    """Ask the kernel for a signal's handler. `signal.getsignal` knows only Python's own."""
    return int(_action(number)[0])


def _action(number: int) -> ctypes.Array[ctypes.c_size_t]:
    action = _SignalAction()
    libc.sigaction(number, None, action)
    return action


def _armed_posix_timers() -> list[int]:
    """List the running timers of timer_create(2) that will signal the whole process."""
    if not hasattr(libc, "timer_gettime"):  # before glibc 2.34, it is in librt
        return []
    armed = []
    ids, targets = _proc_values("timers", b"ID:"), _proc_values("timers", b"notify:")
    for timer, target in zip(map(int, ids), targets, strict=False):
        if target.startswith(b"signal/pid"):  # and not a timer that starts a thread
            interval_and_value = _Timer()
            libc.timer_gettime(ctypes.c_void_p(timer), interval_and_value)
            if any(interval_and_value[2:]):
                armed.append(timer)
    return armed


def _proc_values(name: str, label: bytes) -> list[bytes]:
    """Return what follows each `label` in a file of /proc/self. Some kernels lack the file."""
    try:
        with open(f"/proc/self/{name}", "rb") as file:
            return [line[len(label) :].strip() for line in file if line.startswith(label)]
    except OSError:
        return []


# Exiting, with the destructors of all libraries or of only some
#
# `exit` calls the registered handlers, newest first, and then the loader runs each library's
# destructors. A handler that calls `_exit` is therefore a barrier: nothing older runs.


def barrier_call() -> Call:
    """Return a call after which `exit` skips the destructors of every library loaded so far."""
    if hasattr(libc, "on_exit"):  # its handler is given the exit status
        return call(libc.on_exit, libc._exit, None)
    return call(libc["__cxa_atexit"], libc._exit, None, None)  # on musl, the status becomes 0


def skip_loaded_destructors() -> None:
    """Keep a later call of `exit` from running the destructors of the libraries loaded so far."""
    next(barrier_call())


def destructors(libraries: Sequence[Library]) -> Iterator[Any]:
    """Yield the destructors of those `libraries` that are loaded.

    Consuming the iterator runs no bytecode, and only then is each library looked up. So the host
    can build the iterator for a fork, before the fork has opened the libraries.

    Calling `dlclose` instead would not work. It skips a library that cannot be unloaded, as many
    C++ libraries cannot, and it unmaps code that a thread may be running.
    """
    return chain.from_iterable([_destructors_of(path, *where) for path, where in libraries])


def _destructors_of(path: bytes, array: int, array_size: int, fini: int) -> Iterator[Any]:
    """Yield DT_FINI_ARRAY backwards, and then DT_FINI, as the loader calls them.

    `array` and `fini` are offsets from the library's base address. One entry of the array calls the
    library's `atexit` handlers and C++ destructors.

    This function only builds lazy iterators (see `c_calls`). Consuming them does the following:

    1. `read_base` asks the loader for the library, and appends its base address to `base`.
    2. `read_entries` copies the array out of the library's memory, into `entries`.
    3. The entries that are not NULL are yielded, last first, and then DT_FINI if there is one.

    If the library is not loaded, `base` stays empty. Every `map` over `base` is then empty too,
    `entries` stays all NULL, and nothing is yielded.
    """
    find_link = libc["dlopen"]  # a handle is the address of the library's link
    find_link.restype = ctypes.POINTER(LinkMap)
    links = filter(None, call(find_link, path, os.RTLD_NOLOAD | os.RTLD_LAZY))
    base: list[int] = []
    read_base = call(base.extend, map(attrgetter("contents.base"), links))

    entries = (_Destructor * min(array_size // ctypes.sizeof(_pointer), _MAX_DESTRUCTORS))()
    array_address = map(_pointer, map(add, base, [array]))
    read_entries = map(libc.memmove, [entries], array_address, [_size(ctypes.sizeof(entries))])

    reads = compress(chain(read_base, read_entries), repeat(False))  # run them, drop the results
    fini_function = map(_Destructor, map(add, base, [fini] if fini else []))
    return chain(reads, filter(None, reversed(entries)), fini_function)


def exit_normally(libraries: Sequence[Library] | None, descriptor: int, data: bytes) -> NoReturn:
    """Finalise Python, run the destructors of `libraries`, and then write `data` to `descriptor`.

    If `libraries` is None, every library's destructors run. `data` tells the host that the child
    survived them, even if the host cannot get the exit status. It waits in a stdio buffer, because
    libc flushes its streams as the very last step of `exit`.

    To run only some destructors, this registers exit handlers in reverse order: the barrier, a
    flush of the buffer, and then the destructors.
    """
    libc.fdopen.restype = _pointer
    stream = _pointer(libc.fdopen(descriptor, b"w"))
    if stream:
        libc.fwrite(data, _size(1), _size(len(data)), stream)
    if libraries is not None:
        register = libc["__cxa_atexit"]
        skip_loaded_destructors()
        register(libc.fflush, stream, None)
        for destructor in reversed(list(destructors(libraries))):
            register(destructor, None, None)
    sys.exit()


def exit_immediately() -> NoReturn:
    """End this process without running destructors."""
    os._exit(0)
