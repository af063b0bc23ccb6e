"""A fork of the host that opens some libraries. It has the host's exact state, so needs no replay.

The fork is made without `os.fork`, so that none of the host's fork handlers run. The interpreter is
therefore not repaired after the fork, and bytecode could hang there (see `c_calls`). So the host
prepares everything that the fork will do as a list of lazy C calls, and the fork only consumes that
list.

The generators in this file all run in the host, before the fork. The calls that they yield run in
the fork. Two idioms take the place of statements there:

- A variable is a list. `call(values.extend, some_call)` stores a result, and `map(function,
  values)` uses it later.
- A condition is a filter. `map(function, filter(test, values))` calls the function only if a value
  passes the test.
"""

from __future__ import annotations

import ctypes
import gc
import os
import signal
import stat
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, filterfalse, islice
from operator import itemgetter, methodcaller, neg, not_

assert sys.platform != "win32"

import fcntl

from ...base import c_calls
from ...base.c_calls import Call, call, store
from ...base.text import numbers_in
from .. import EXPLAIN_VARIABLE
from . import child, confinement, native
from .child import STDIN_MARK, HazardState
from .confinement import ARCHITECTURES, CLONE
from .loader import glibc_version
from .native import libc
from .process import Pipes

_FORK_WITHOUT_HANDLERS = "_Fork"  # since glibc 2.34 and musl 1.2.3
_MAX_ERROR = 8192
_READ_AND_WRITE, _SHARED_AND_ANONYMOUS = 0x3, 0x21  # for mmap(2)

_pointer, _size, _long = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long


class OpenReport(ctypes.Structure):
    """What came of one open. The fork fills it in, in memory that it shares with the host."""

    _fields_ = (
        ("handle", _pointer),
        ("error", ctypes.c_char * _MAX_ERROR),
        ("state_before", HazardState),
        ("state_after", HazardState),
        ("float_before", native.FloatEnvironment),
        ("float_after", native.FloatEnvironment),
    )

    def hazards(self) -> list[str]:
        """List the hazards whose state changed during the open."""
        before, after = self.state_before.by_hazard(), self.state_after.by_hazard()
        changed = [hazard for hazard in before if before[hazard] != after[hazard]]
        if native.float_mode(self.float_before) != native.float_mode(self.float_after):
            changed.append("floating-point")
        return changed


class ForkJob:
    """The work for one fork. Pass `create` to `Process.start_with`, within a `with` block.

    `opens` holds (name, dlopen flags) pairs. The fork opens each in turn. After each, it fills in
    the next of `reports`, and writes `reply`. It exits at the first open that fails. If all
    succeed, it runs the destructors of `libraries`. With `is_watched`, reaching outside ends the
    fork.
    """

    def __init__(
        self,
        opens: Sequence[tuple[bytes, int]],
        reply: bytes,
        libraries: Sequence[child.Library],
        is_watched: bool,
    ) -> None:
        self._opens = opens
        self._reply = reply
        # No filter sees a write to shared memory, as when a destructor shuts the host's store down.
        self._libraries = () if is_watched and _has_shared_memory() else libraries
        self._is_watched = is_watched
        self._own_pid: list[int] = []  # filled in by the fork

    def __enter__(self) -> ForkJob:
        kind, map_memory = OpenReport * len(self._opens), libc["mmap"]
        map_memory.restype = _pointer
        size = _size(ctypes.sizeof(kind))
        address = map_memory(None, size, _READ_AND_WRITE, _SHARED_AND_ANONYMOUS, -1, _long(0))
        if address == _pointer(-1).value:
            raise MemoryError
        self.reports: ctypes.Array[OpenReport] = native.view(address, kind)
        return self

    def __exit__(self, *_: object) -> None:
        libc.munmap(self.reports, _size(ctypes.sizeof(self.reports)))

    def create(self, pipes: Pipes, pids: list[int]) -> None:
        """Make the fork, and append its id to `pids`. Raises OSError if that fails.

        One chain of calls covers the fork and what follows it in both processes, so no bytecode
        runs in between. The second link is the branch: it looks up the result of the fork in `{0:
        work}`. The fork finds `work`, which ends in `_exit`. The host finds nothing, and goes on to
        record the id.
        """
        host, work = os.getpid(), chain.from_iterable(self._work(pipes))
        result: list[int] = []  # 0 in the fork. In the host, the fork's id or -1.
        succeeded = filter((0).__lt__, result)
        try:
            c_calls.run(
                [
                    call(result.extend, fork_call()),
                    chain.from_iterable(map({0: work}.get, result, [()])),  # only in the fork
                    call(pids.extend, succeeded),
                    # The fork sets its group too. Whichever comes first, the host can kill it.
                    map(libc.setpgid, pids, pids),
                ]
            )
        finally:
            if os.getpid() != host:  # an exception must never carry the fork into the host's code
                os._exit(1)
        if not pids:
            raise OSError("this process cannot fork")

    def _work(self, pipes: Pipes) -> Iterable[Call]:
        """Return every call that the fork makes, up to its `_exit`."""
        calls = [*self._set_up(pipes)]
        if self._is_watched:
            calls += confinement.watching_calls(self._own_pid)
        for (name, flags), report in zip(self._opens, self.reports, strict=True):
            calls += self._open(name, flags, report, pipes.replies[1].fileno())
        calls.append(map(methodcaller("__call__"), child.destructors(self._libraries)))
        return [*calls, call(libc._exit, 0)]

    def _set_up(self, pipes: Pipes) -> Iterable[Call]:
        """Yield the calls that isolate the fork from the host, and make it die with the host."""
        yield call(gc.disable)  # a collection would run the finalisers of the host's objects
        yield call(self._own_pid.extend, call(os.getpid))
        yield call(libc.setpgid, 0, 0)
        if address := os.environ.get(EXPLAIN_VARIABLE):
            yield from child.excusing_calls(address)

        # The host's handlers would report a crash as the host's own, or clean up after the host.
        for number in signal.valid_signals():
            if child.handler_of(number) not in (signal.SIG_DFL, signal.SIG_IGN):
                yield call(libc.signal, number, None)
        yield child.barrier_call()
        yield child.no_core_files_call()

        # As in a spawned child, the kernel kills the group when the lifeline's last writer closes.
        lifeline, writer = (end.fileno() for end in pipes.lifeline)
        yield map(libc.fcntl, [lifeline], [fcntl.F_SETOWN], map(neg, self._own_pid))
        yield call(libc.fcntl, lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        yield call(libc.fcntl, lifeline, fcntl.F_SETFL, os.O_ASYNC)
        yield call(libc.close, writer)

        yield call(libc.close, 0)
        yield call(libc.open, os.fsencode(os.devnull), os.O_RDONLY | STDIN_MARK)
        yield call(libc.dup2, pipes.stdout[1].fileno(), 1)
        yield call(libc.dup2, pipes.stderr[1].fileno(), 2)
        yield from _detach_descriptors(own={end.fileno() for end in pipes.all_ends()})

    def _open(self, name: bytes, flags: int, report: OpenReport, replies: int) -> Iterable[Call]:
        """Yield the calls that open one library and report on it. A failure ends the fork."""
        yield from report.state_before.reading_calls()
        yield call(libc.fegetenv, report.float_before)
        handle: list[int | None] = []
        yield call(handle.extend, call(libc.dlopen, name, flags))
        yield call(libc.fegetenv, report.float_after)
        yield call(libc.fesetenv, report.float_before)

        # A constructor may have forked. That second fork returns here too, and must exit without
        # reporting.
        yield map(libc._exit, filterfalse(self._own_pid.__contains__, call(os.getpid)))

        yield store(report, "handle", handle)
        locale = libc.uselocale(None)
        yield call(libc.uselocale, libc.newlocale(0, b"C", None))  # for an English message
        errors = filter(None, call(libc.dlerror))
        yield store(report, "error", map(itemgetter(slice(_MAX_ERROR)), errors))
        yield call(libc.uselocale, locale)

        yield from report.state_after.reading_calls()
        yield call(libc.write, replies, self._reply, _size(len(self._reply)))
        # if not report.handle: _exit(1)
        yield map(libc._exit, filter(None, map(not_, call(getattr, report, "handle"))))


def fork_call() -> Call:
    """Return a call that forks, and runs no fork handler."""
    if hasattr(libc, _FORK_WITHOUT_HANDLERS):
        return call(libc[_FORK_WITHOUT_HANDLERS])
    # Before glibc 2.25, and in musl, `abort` after a raw clone would signal the host.
    architecture = ARCHITECTURES.get(os.uname().machine)
    if architecture is None or numbers_in(glibc_version() or "") < (2, 25):
        raise OSError("this C library cannot fork without its fork handlers")
    column, _ = architecture
    return call(libc.syscall, _long(CLONE[column]), _long(signal.SIGCHLD), None, None, None, None)


def _detach_descriptors(own: Collection[int]) -> Iterable[Call]:
    """Yield the calls that replace the descriptors which the fork shares with the host.

    Through a shared descriptor, a library in the fork could consume the host's input, move its file
    offsets or write to its files. Closing the descriptors would break libraries that still use
    their numbers. So each number gets the first substitute that opens, with /dev/null as the last
    resort.
    """
    null = os.fsencode(os.devnull)
    for descriptor in child.open_descriptors():
        if descriptor <= 2 or descriptor in own:
            continue
        try:
            substitutes, offset = _substitutes_for(descriptor)
        except OSError:
            continue  # it has been closed since the listing, or has no offset
        if substitutes is None:
            continue
        opened = filter((0).__le__, chain(*substitutes, call(libc.open, null, os.O_RDWR)))
        copy: list[int] = []
        yield call(copy.extend, islice(opened, 1))
        yield map(libc.lseek, copy, [_long(offset)], [os.SEEK_SET])
        yield map(libc.dup2, copy, [descriptor])
        yield map(libc.close, copy)


def _substitutes_for(descriptor: int) -> tuple[list[Call] | None, int]:
    """Return the calls that open a private substitute for a descriptor, and the offset to seek to.

    An empty list means that /dev/null will do. None means that the descriptor stays shared, because
    a device or a folder cannot be replaced.
    """
    path, mode = f"/proc/self/fd/{descriptor}", os.fstat(descriptor).st_mode
    target = os.readlink(path)
    if target == "anon_inode:[eventpoll]":
        return [call(libc.epoll_create1, 0)], 0
    if target == "anon_inode:[eventfd]":
        return [call(libc.eventfd, 0, os.O_NONBLOCK)], 0
    if target.startswith("anon_inode:") or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        return [], 0
    if not stat.S_ISREG(mode):
        return None, 0
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_WRONLY:
        return [], 0
    reopen = call(libc.open, os.fsencode(path), os.O_RDONLY)
    return [reopen], os.lseek(descriptor, 0, os.SEEK_CUR)


def _has_shared_memory() -> bool:
    with open("/proc/self/maps", "rb") as mappings:
        return any(line.split()[1] in (b"rw-s", b"rwxs") for line in mappings)
