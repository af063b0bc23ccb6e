"""Sees each `dlopen` of a traced process: its name, its caller and its result.

A breakpoint at the function's start gives the call, and one at its return address gives the result.
The return address itself is never replaced, since glibc finds the caller's RUNPATH through it.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress

assert sys.platform != "win32"

from ..already_loaded import linux_maps
from ..base.causes import Unusable
from ..base.record import Record
from ..system import headers
from ..system.elf import Elf
from ..system.linux import ptrace
from . import Event, LoadEnded, Opening

_C_LIBRARY = re.compile(r"libc\.so|libc-[\d.]+\.so|libdl[.-]|ld-musl-")  # libdl before glibc 2.34
_FUNCTIONS = ("dlopen", "execve")
_NAME_IN_LINK = 8  # a handle is the address of a `struct link_map`
NO_BREAKPOINTS = (0, 0, 0)


def mapped_files(pid: int) -> list[linux_maps.MappedFile]:
    """List the files that a process has mapped. Empty once the process is gone."""
    try:
        return linux_maps.read(pid)
    except OSError:
        return []


def loaded_paths(pid: int) -> tuple[str, ...]:
    """List the paths of the libraries that a process has loaded."""
    return tuple([file.locate()[0] for file in mapped_files(pid) if file.looks_loaded])


def file_at(pid: int, address: int) -> str | None:
    """Name the file that is mapped at an address."""
    return next((file.locate()[0] for file in mapped_files(pid) if file.holds(address)), None)


class CLibrary:
    """Where a process has the functions that are watched, and who has called those.

    A fork has the same addresses, and so shares its parent's object.
    """

    def __init__(self, pid: int) -> None:
        addresses: dict[str, int] = {}
        for file in mapped_files(pid):
            if _C_LIBRARY.match(os.fsdecode(os.path.basename(file.name))):
                path, is_gone = file.locate(f"/proc/{pid}/root")
                offsets = {} if is_gone else _offsets_in(path)
                addresses |= {name: file.ranges[0][0] + offsets[name] for name in offsets}
        self.dlopen, self.execve = [addresses.get(name, 0) for name in _FUNCTIONS]
        self._callers: dict[int, str] = {}  # reading the mappings at each call would be slow

    def caller_at(self, pid: int, address: int) -> str:
        """Name the file that has the code at a return address."""
        if address not in self._callers:
            self._callers[address] = file_at(pid, address) or "?"
        return self._callers[address]


@functools.cache
def _offsets_in(path: str) -> dict[str, int]:
    library = headers.try_read(path)
    with suppress(Unusable):
        if isinstance(library, Elf):
            return library.function_offsets(_FUNCTIONS)
    return {}


class _Call(Record):
    """A call of `dlopen` that has not returned."""

    opening: Opening
    return_pc: int
    return_sp: int


class ThreadLoads:
    """The loads of one thread, and the breakpoints that show those."""

    def __init__(
        self, thread: int, pid: int, libc: CLibrary, report: Callable[[Event], None]
    ) -> None:
        self._thread, self._pid, self._libc, self._report = thread, pid, libc, report
        self._calls: list[_Call] = []  # a constructor may call `dlopen` too
        self._armed: tuple[int, ...] | None = None

    @property
    def opening(self) -> Opening | None:
        """The innermost load that has not returned."""
        return self._calls[-1].opening if self._calls else None

    def arm(self) -> bool:
        """Set the breakpoints that the stopped thread needs now. Return whether that worked."""
        wanted = self._wanted()
        if wanted != self._armed and ptrace.set_breakpoints(self._thread, wanted):
            self._armed = wanted
        return wanted == self._armed

    def _wanted(self) -> tuple[int, ...]:
        innermost = self._calls[-1].return_pc if self._calls else 0
        return self._libc.dlopen, self._libc.execve, innermost

    def is_about_to_exec(self, registers: ptrace.Registers) -> bool:
        """Say whether the breakpoint is that of `execve`."""
        return registers.pc == self._libc.execve

    def pass_breakpoint(self, registers: ptrace.Registers) -> None:
        """Take note of a call or a return, and let the thread go on."""
        innermost = self._calls[-1] if self._calls else None
        if innermost and (registers.pc, registers.sp) == (innermost.return_pc, innermost.return_sp):
            self._note_return(self._calls.pop().opening, registers.result)
        elif registers.pc == self._libc.dlopen:
            self._note_call(registers)

        if ptrace.MUST_STEP_OVER_BREAKPOINTS and registers.pc in self._wanted():
            self._armed = NO_BREAKPOINTS  # until the thread's next stop, whatever that is for
            ptrace.set_breakpoints(self._thread, NO_BREAKPOINTS)
            ptrace.step(self._thread)
        else:
            self.arm()
            ptrace.resume(self._thread)

    def _note_call(self, registers: ptrace.Registers) -> None:
        pc, sp = registers.return_point(self._thread)
        # An exception may have left a call, and a signal may make a thread enter one a second time.
        self._calls = [call for call in self._calls if call.return_sp > sp]
        name = ptrace.read_text(self._thread, registers.first_argument)
        flags = registers.second_argument & 0xFFFFFFFF
        only_asks = flags & os.RTLD_NOLOAD and not flags & os.RTLD_GLOBAL
        if name and not only_asks:
            caller = self._libc.caller_at(self._thread, pc)
            self._calls.append(_Call(Opening(name, flags, caller, self._folder()), pc, sp))

    def _folder(self) -> str:
        try:
            return os.readlink(f"/proc/{self._thread}/cwd")
        except OSError:
            return os.sep

    def _note_return(self, opening: Opening, handle: int) -> None:
        if handle:
            address = ptrace.read_word(self._thread, handle + _NAME_IN_LINK)
            path = ptrace.read_text(self._thread, address) or opening.name
            self._report(LoadEnded(self._pid, opening, path))
        elif not opening.flags & os.RTLD_NOLOAD:
            self._report(LoadEnded(self._pid, opening, None))
