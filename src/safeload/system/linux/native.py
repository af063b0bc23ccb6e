"""Calls into the dynamic loader and libc: dlopen(3) and its relatives.

A program's audit hook may forbid ctypes, and a guarded import must not trip that hook. So once this
module is imported, the host reaches libc and memory only through `libc`, `view` and `text_at`,
which raise no audit event.
"""

from __future__ import annotations

import _ctypes
import _thread
import ctypes
import itertools
import os
import sys
from _functools import partial  # type: ignore[import-not-found]

assert sys.platform != "win32"

import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_RTLD_DI_LINKMAP = 2
_STACK_IF_UNLIMITED = 64 << 20
_MXCSR_FLAGS = 0x3F  # these record past exceptions, and are no part of the mode
_MACHINE = os.uname().machine
_CPP_RUNTIME_FUNCTION = b"_ZNSt6locale7classicEv"  # std::locale::classic

_ctypes_dlopen = _ctypes.dlopen  # before any hook replaces it

_pointer, _text, _int, _size = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_size_t
FloatEnvironment = ctypes.c_ubyte * 64  # more than any `fenv_t` needs

# The result type, and then the argument types.
_SIGNATURES = {
    "dlopen": (_pointer, _text, _int),
    "dlerror": (_text,),
    "newlocale": (_pointer, _int, _text, _pointer),
    "uselocale": (_pointer, _pointer),
    "dlsym": (_pointer, _pointer, _text),
    "dlinfo": (_int, _pointer, _int, _pointer),
    "dladdr": (_int, _pointer, _pointer),
    "setvbuf": (_int, _pointer, _pointer, _int, _size),
}


class LoaderError(OSError):
    """The system loader refused a library. The text is that of `dlerror`."""

    code: int | None = None  # only Windows gives a number


class LinkMap(ctypes.Structure):
    """The public start of `struct link_map`, from <link.h>."""

    _fields_ = [(name, _size) for name in ("base", "name", "dynamic", "next", "previous")]


class _Program(ctypes.PyDLL):
    """The functions of the global scope, which include libc's.

    Calls hold the GIL, as an import does, because a library's constructors may rely on that.
    Functions are looked up with a direct `dlsym`, because ctypes' own look-up raises an audit
    event.
    """

    def __init__(self) -> None:
        super().__init__(None)
        self._dlsym = super().__getitem__("dlsym")
        self._dlsym.restype, *self._dlsym.argtypes = _SIGNATURES["dlsym"]
        # These are bound now, because binding one later would clear a pending `dlerror`.
        for name, (result, *arguments) in _SIGNATURES.items():
            if function := getattr(self, name, None):  # macOS lacks some, and must import this
                function.restype, function.argtypes = result, arguments

    def __getitem__(self, name: str) -> Any:
        address = self._dlsym(self._handle, name.encode())
        if not address:
            raise AttributeError(name)
        return _Function(address)


_Function = ctypes.PYFUNCTYPE(_int)
libc = _Program()
_environ = ctypes.POINTER(_text).in_dll(libc, "environ")


def view(address: int, kind: Any) -> Any:
    """Return the memory at an address as an object of a ctypes type. Nothing is copied."""
    return ctypes.cast(address, ctypes.POINTER(kind)).contents


def text_at(address: int) -> bytes:
    """Return the C string at an address."""
    return _text(address).value or b""


class Untranslated:
    """Within a `with` block, libc gives this thread its messages in English."""

    def __enter__(self) -> None:
        # libc has one shared object for the C locale, so nothing is allocated here.
        self._previous = libc.uselocale(libc.newlocale(0, b"C", None))

    def __exit__(self, *_: object) -> None:
        libc.uselocale(self._previous)


def environ() -> tuple[bytes, ...]:
    """Read libc's `environ`. Unlike `os.environ`, it has what native code has set."""
    # One call reads it all, so no other thread's `setenv` can move it meanwhile.
    return tuple(iter(iter(_environ).__next__, None)) if _environ else ()


def parse_variables(entries: Iterable[bytes]) -> dict[str, str]:
    """Turn entries of the form NAME=VALUE into a dictionary."""
    variables = {}
    for entry in entries:
        name, equals, value = os.fsdecode(entry).partition("=")
        if name and equals:
            variables[name] = value
    return variables


# Opening and closing libraries


def open_flags(is_global: bool, deepbind: bool = False, lazy: bool = False) -> int:
    """Return the flags for one of safeload's own loads."""
    flags = os.RTLD_LAZY if lazy else os.RTLD_NOW
    if is_global:
        flags |= os.RTLD_GLOBAL
    if deepbind:
        flags |= getattr(os, "RTLD_DEEPBIND", 0)  # musl has none
    return flags


def open_library(name: bytes, flags: int) -> int:
    """Open a library, and return its handle."""
    if _depends_on_caller(name) and flags & os.RTLD_NOW:  # ctypes always adds that flag
        try:
            with Untranslated():
                return _ctypes_dlopen(os.fsdecode(name), flags)
        except (OSError, UnicodeError) as error:  # ctypes cannot decode every error
            raise LoaderError(str(error)) from None
    handle: int | None = libc.dlopen(name, flags)
    if not handle:
        with Untranslated():
            raise LoaderError(os.fsdecode(libc.dlerror() or b"dlopen failed"))
    return handle


def _depends_on_caller(name: bytes) -> bool:
    """Say whether the file that a name means depends on which library calls `dlopen`.

    That is so for a bare name, through RPATH, and for $ORIGIN. Such a name is opened through
    `_ctypes`, so that it resolves as it would for `ctypes.CDLL`.
    """
    return b"/" not in name or b"$" in name


def is_already_loaded(name: bytes, flags: int) -> bool:
    """Say whether `open_library` could only give back a library that is already loaded."""
    if flags & os.RTLD_NOLOAD:
        return True
    if b"/" in name and os.path.exists(name) and not os.path.isfile(name):
        return False  # the loader would open the file to identify it, and hang on a FIFO
    handle = _handle_if_loaded(name)
    if handle:
        close_library(handle)
    return bool(handle)


def _handle_if_loaded(name: bytes) -> int | None:
    if not _depends_on_caller(name):
        handle: int | None = libc.dlopen(name, os.RTLD_NOLOAD | os.RTLD_LAZY)
        libc.dlerror()  # the program must not find this error pending
        return handle
    try:
        return _ctypes_dlopen(os.fsdecode(name), os.RTLD_NOLOAD)
    except (OSError, UnicodeError):  # ctypes cannot decode every error
        return None


def flags_for(caller: str, name: str, flags: int | None) -> int:
    """Return the flags that reach dlopen when `caller` ("import", ctypes or cffi) gets `flags`."""
    if caller == "import":
        return sys.getdlopenflags()
    flags = flags or 0
    if caller == "cffi" and flags & os.RTLD_LAZY:
        return flags
    return flags | os.RTLD_NOW


def has_global_flag(flags: int) -> bool:
    """Say whether flags put a library in the global scope."""
    return bool(flags & os.RTLD_GLOBAL)


def as_cdll(path: str, handle: int) -> ctypes.CDLL:
    """Wrap a handle. Some releases of CPython ignore `handle=`, and would open the path again."""
    library = ctypes.CDLL(None)
    library._name, library._handle = path, handle
    return library


def add_alias(handle: int, name: bytes) -> bool:
    """Make a loaded library also satisfy dependencies on `name`. Return whether that worked.

    If the loader's search for a name ends at a file that is already loaded, the loader records the
    name as an alias of that library.
    """
    return bool(libc.dlopen(name, os.RTLD_NOLOAD | os.RTLD_LAZY) == handle)


def close_library(handle: int) -> None:
    """Release a handle."""
    libc.dlclose(_pointer(handle))


def pin(name: str, is_global: bool) -> int | None:
    """Prevent a library from being unloaded, and return its handle. None if it is not loaded."""
    flags = os.RTLD_NOLOAD | os.RTLD_LAZY | os.RTLD_NODELETE
    if is_global:
        flags |= os.RTLD_GLOBAL
    handle: int | None = libc.dlopen(os.fsencode(name), flags)
    if handle:
        # Take a spare reference, so that a caller's dlclose never finds a count of zero.
        libc.dlopen(os.fsencode(name), flags)
    return handle


# Symbols, and the loader's own state


def global_address(symbol: str) -> int | None:
    """Look a symbol up in the global scope."""
    # Not RTLD_DEFAULT, which also searches the scope of whoever calls.
    address: int | None = libc.dlsym(libc._handle, os.fsencode(symbol))
    return address


def library_of(symbol: str) -> tuple[bytes, int]:
    """Return the name and base address of the library that defines a global symbol."""
    info = (_pointer * 4)()  # Dl_info
    libc.dladdr(global_address(symbol), info)
    name, base = info[0], info[1]
    if not name:
        return b"", 0
    return text_at(name), base or 0


def has_global_symbol(name: str) -> bool:
    """Say whether the global scope has a symbol."""
    return global_address(name) is not None


def glibc_version() -> str | None:
    """Return the version of the C library, if that is glibc."""
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    except (OSError, ValueError):
        return None


def cpp_runtimes(names: tuple[bytes, ...]) -> set[int]:
    """Return an address for each copy of libstdc++ that some loaded libraries have or need.

    The copies share their STB_GNU_UNIQUE variables, whatever their scopes. So the first call of one
    copy can break another. Only glibc shares those variables.
    """
    if not glibc_version():
        return set()
    addresses = set()
    for handle in filter(None, map(_handle_if_loaded, names)):
        addresses.add(libc.dlsym(handle, _CPP_RUNTIME_FUNCTION))
        close_library(handle)  # which also clears the error of a failed look-up
    return addresses - {None}


def loader_path() -> str:
    """Return the path of ld.so. On musl, that is libc."""
    return os.fsdecode(library_of("_r_debug")[0] or library_of("getpid")[0])


def first_link() -> int:
    """Return the address of the program's own `link_map`, which starts the chain."""
    link = _size()
    libc.dlinfo(libc._handle, _RTLD_DI_LINKMAP, ctypes.byref(link))
    return link.value


def global_scope() -> int | None:
    """Return the address of glibc's private list of the global scope, or None if it is not found.

    The list is a pointer to an array of links, and then a count. `_rtld_global` starts with three
    words: the first link, the number of links, and the address of that list. The layout is private,
    so it is trusted only if the first word really is the program's link.
    """
    state = global_address("_rtld_global")
    if not state or not hasattr(libc, "dlinfo"):
        return None
    first, _, scope = view(state, _size * 3)
    return int(scope) if first == first_link() else None


# Listing this process's libraries, and detecting changes to the list


_callbacks_thread_state = ctypes.PYFUNCTYPE(_pointer)(
    ("PyGILState_GetThisThreadState", ctypes.pythonapi)
)
_running_thread_state = ctypes.PYFUNCTYPE(_pointer)(("PyThreadState_Get", ctypes.pythonapi))


class _ObjectInfo(ctypes.Structure):
    """`struct dl_phdr_info`, with room for it to grow."""

    _fields_ = (
        ("object", _size * 4),
        ("loads", ctypes.c_ulonglong),
        ("unloads", ctypes.c_ulonglong),
        ("rest", _size * 26),
    )


_info = _ObjectInfo()
# The callback for `dl_iterate_phdr`, which runs under the loader's lock. Python code could lose the
# GIL there to a thread that waits for that lock, and so deadlock. The callback is therefore
# memmove: it copies the first entry into `_info`, and its non-zero result ends the iteration.
_memmove = ctypes.PYFUNCTYPE(_pointer, _pointer, _pointer, _size)(("memmove", libc))
_copy_info = ctypes.PYFUNCTYPE(ctypes.c_int, _pointer, _size)(
    partial(_memmove, ctypes.byref(_info))
)
_scope = global_scope()
_scope_size = view(_scope + ctypes.sizeof(_pointer), ctypes.c_uint) if _scope else ctypes.c_uint()
_ever_changing = itertools.count(1 << 40, 1 << 20)


def change_counts() -> list[int]:
    """Count the loads and unloads so far, and the libraries in the global scope.

    The cost does not grow with the number of libraries, because every entry of `dl_iterate_phdr`
    carries the loader's two totals. Where those cannot be read, each call returns a new value, so
    callers assume a change.
    """
    if not _can_call_back():
        return [next(_ever_changing), 0, 0]
    libc.dl_iterate_phdr(_copy_info, None)
    return [_info.loads, _info.unloads, _scope_size.value]


def _can_call_back() -> bool:
    """Say whether a ctypes callback can take the GIL. In a subinterpreter it would deadlock."""
    return bool(_callbacks_thread_state() == _running_thread_state())


class NewLibraries:
    """Finds the libraries that one open adds to this process. Create it before the open."""

    def __init__(self) -> None:
        self._loads = change_counts()[0]

    def names(self, handle: int) -> list[bytes]:
        """List the opened library, and then its new dependencies. Empty if nothing was added."""
        if change_counts()[0] == self._loads:
            return []
        return _names_from(handle)  # a handle is the address of a link, and new links go last


def library_names() -> list[bytes]:
    """List this process's libraries."""
    return _names_from(first_link())[1:]


def _names_from(address: int) -> list[bytes]:
    """List the names in the chain of links, from the link at `address` to the end."""
    names = []
    while address:
        link = view(address, LinkMap)
        names.append(text_at(link.name))
        address = link.next
    return names


# The calling thread's floating-point environment (fenv(3))


class KeepFloatMode:
    """Restores the floating-point mode after a `with` block. `changed` says whether it had to."""

    changed = False

    def __enter__(self) -> KeepFloatMode:
        self._saved = FloatEnvironment()
        libc.fegetenv(self._saved)
        return self

    def __exit__(self, *_: object) -> None:
        current = FloatEnvironment()
        libc.fegetenv(current)
        libc.fesetenv(self._saved)  # first, since a trap that a library enabled could fire
        self.changed = float_mode(current) != float_mode(self._saved)


def float_mode(fenv: ctypes.Array[ctypes.c_ubyte]) -> object:
    """Pick out the bits for flush-to-zero, rounding and traps."""
    environment = bytes(fenv)
    if _MACHINE == "x86_64":
        x87_control, mxcsr = environment[:2], int.from_bytes(environment[28:32], "little")
        return x87_control, mxcsr & ~_MXCSR_FLAGS
    if _MACHINE == "aarch64":
        return environment[:4]  # FPCR
    return None  # the layout is unknown, so a change is undone but not reported


# Stack sizes


def thread_stack_size() -> int | None:
    """Return this thread's stack size if it is smaller than the main thread's, or else None."""
    if _thread.get_native_id() == os.getpid():
        return None
    attributes, size = (_size * 16)(), _size()  # more than any `pthread_attr_t` needs
    libc.pthread_self.restype = _pointer
    if libc.pthread_getattr_np(_pointer(libc.pthread_self()), attributes):
        return None
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    return size.value if limit == resource.RLIM_INFINITY or size.value < limit else None


def main_stack_size() -> int:
    """Return the stack size that gives a new thread as much room as the main thread has.

    A thread's usual stack is only 2 MB under `ulimit -s unlimited`, and a program can lower it.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    return _STACK_IF_UNLIMITED if limit == resource.RLIM_INFINITY else limit
