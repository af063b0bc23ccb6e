"""The steps that import a module, and the events that report its native loads as they happen."""

from __future__ import annotations

import _imp
import importlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

from ..base.causes import IMPORT_CHECK
from ..base.modules import with_parents
from ..base.text import describe_exception, text_of
from ..system import CONFINED, child, native
from . import MAX_TEXT, Reply, Step, hooks
from .opening import Open, Opened
from .repeating import Repeating, confining_repeats, run_confined

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .session import Session

_MAX_CHAINED_EXCEPTIONS = 20
# A handler that raises one of these has a fault of its own, and is not passing a refusal on.
_ACCIDENTS = (AttributeError, LookupError, NameError, TypeError)


class NativeLoad(Opened):
    """One load that an import makes, as far as it has got. The child sends it at each change."""

    number: int = 0
    call: Open = Open(b"", 0)
    caller: int = 0  # the same for loads that are made from the same Python stack
    is_lookup: bool = False  # not a load, but a `ctypes.util.find_library` that found nothing
    is_open: bool = False
    refusal: str | None = None  # the loader's error
    code: int | None = None
    is_running: bool = True  # the loader or the module's init function has yet to return

    def is_in_place_of(self, other: NativeLoad) -> bool:
        """Say whether two loads are attempts at one thing.

        They are if the same code makes both, or if both ask for the same last name. A lookup goes
        with any other lookup, or any call of ctypes or cffi, that the same package makes.
        """
        if self.is_lookup or other.is_lookup:
            is_import = self.call.module or other.call.module
            return self.call.importer == other.call.importer and not is_import
        return self.caller == other.caller or self._last_name == other._last_name

    @property
    def _last_name(self) -> str:
        module = self.call.module
        return module.rpartition(".")[2] if module else os.path.basename(self.call.path)


class FolderAdded(Reply):
    """The import has called `os.add_dll_directory`."""

    path: bytes = b""


class Imported(Reply):
    """How an import ended."""

    exception: str | None = None
    is_absent: bool = False  # the top-level module was not found at all
    refused_load: int | None = None  # the number of the load whose error the exception quotes
    failed_init: int | None = None  # the number of the module whose init function raised it
    has_made_files: bool = False


class Import(Step):
    """Import a module, and report each native load.

    `origins` has the host's file for each package above the module, and then for the module. The
    file may come from a finder, or a `__path__`, that only the host has.
    """

    name: str
    origins: tuple[bytes, ...]

    label = IMPORT_CHECK
    reply_type = Imported
    event_types = (NativeLoad, FolderAdded, Repeating)
    runs_python = True

    def perform(self, session: Session) -> Reply:
        for dotted, origin in zip(with_parents(self.name), self.origins, strict=False):
            if origin and dotted not in sys.modules:
                _find_as_the_host_does(dotted, os.fsdecode(origin))

        recorder, files_before = _Recorder(session), child.files_in_lock_folders()
        reply = Imported()
        try:
            if session.mode == CONFINED:  # in a diagnosis, which repeats what has already run
                run_confined(session, lambda: importlib.import_module(self.name))
            else:
                with confining_repeats(session):
                    importlib.import_module(self.name)
        except BaseException as error:
            top = self.name.partition(".")[0]
            reply = Imported(
                exception=describe_exception(error)[:MAX_TEXT],
                is_absent=isinstance(error, ModuleNotFoundError) and error.name == top,
                refused_load=recorder.refusal_behind(error),
                failed_init=recorder.init_behind(error),
            )
        finally:
            recorder.stop()
        new_files = child.files_in_lock_folders() - files_before - {"__pycache__"}
        return reply._replace(has_made_files=bool(new_files))


def loads_in(events: Iterable[Reply]) -> dict[int, NativeLoad]:
    """In the host, return the last state of each load by its number, in the order they began."""
    return {event.number: event for event in events if isinstance(event, NativeLoad)}


def folders_in(events: Iterable[Reply]) -> tuple[str, ...]:
    """In the host, list the DLL directories that an import has added."""
    return tuple([os.fsdecode(event.path) for event in events if isinstance(event, FolderAdded)])


def _find_as_the_host_does(name: str, origin: str) -> None:
    hosts = importlib.util.spec_from_file_location(name, origin)
    if hosts is None:
        return
    if "." in name:  # its parent has yet to run, and may have its own way to find it
        sys.meta_path.append(_OneModule(hosts))
        return
    found_here = importlib.util.find_spec(name)
    if found_here is None or found_here.origin != hosts.origin:
        sys.meta_path.insert(0, _OneModule(hosts))


class _OneModule:
    """A finder for a single module."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return self._spec if name == self._spec.name else None


class _Recorder:
    """Reports each native load, from now until `stop`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._numbers = itertools.count()
        self._callers: dict[object, int] = {}  # a number for each Python stack
        self._modules: dict[str | None, NativeLoad] = {}  # the load of each extension module
        self._refusals: dict[str, int] = {}  # the text of the exception, and the load's number
        self._init_errors: list[tuple[Exception, int]] = []  # the innermost module's first
        self._uninstall = hooks.install(self._record)
        self._patches = hooks.Patches()
        self._patches.wrap(_imp, "exec_dynamic", self._run_second_phase)
        self._patches.wrap(os, "add_dll_directory", self._add_folder)
        # Importing `ctypes.util` here could load zlib, ahead of the package's own copy.
        self._watcher = hooks.ImportWatcher(["ctypes.util"], self._patch_find_library)

    def stop(self) -> None:
        self._watcher.stop()
        self._patches.undo()
        self._uninstall()

    def send(self, event: Reply) -> None:
        if os.getpid() == self._session.pid:  # and not a worker that the import has forked
            self._session.send(event)

    def refusal_behind(self, error: BaseException) -> int | None:
        """Find the refused load that an exception quotes, or that one of its causes quotes."""
        for link in _chain(error):
            for text, number in reversed(self._refusals.items()):
                if text in text_of(link):
                    return number
        return None

    def init_behind(self, error: BaseException) -> int | None:
        """Find the module whose init function raised an exception, or one of its causes."""
        for raised, number in self._init_errors:
            if any(raised is link for link in _chain(error)):
                return number
        return None

    @contextmanager
    def _record(self, call: Open) -> Iterator[None]:
        """Open a library ahead of its caller, which tells the loader's errors from a module's."""
        is_loaded = call.module is None and native.is_already_loaded(call.name, call.flags)
        if is_loaded or self._session.is_repeating:  # the host has made that load already
            yield
            return
        load = NativeLoad(number=next(self._numbers), call=call, caller=self._caller())
        self.send(load)
        try:
            load = load._replace(is_open=True, **vars(call.perform(self._session)))
        except native.LoaderError as error:
            load = load._replace(refusal=str(error)[:MAX_TEXT], code=error.code)
        self._modules[call.module] = load
        with self._running(load):
            yield

    @contextmanager
    def _running(self, load: NativeLoad) -> Iterator[None]:
        """Report that a load's code runs within the `with` block, and note its exception."""
        self.send(load)
        try:
            yield
        except Exception as error:
            if load.is_open:
                self._init_errors.append((error, load.number))
            else:
                self._refusals[str(error)] = load.number
            raise
        finally:
            self.send(load._replace(is_running=False))

    def _run_second_phase(self, run: Callable[[ModuleType], int], module: ModuleType) -> int:
        load = self._modules.get(getattr(module, "__name__", ""))
        if load is None:
            return run(module)
        with self._running(load):
            return run(module)

    def _caller(self) -> int:
        stack, frame = [], sys._getframe().f_back
        while frame:
            stack.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        return self._callers.setdefault(tuple(stack), len(self._callers) + 1)

    def _patch_find_library(self, _: str, module: ModuleType) -> None:
        self._patches.wrap(module, "find_library", self._find_library)

    def _find_library(self, find: Callable[[str], str | None], name: str) -> str | None:
        found = find(name)
        if (
            found is None
            and not self._session.is_repeating
            and isinstance(name, str)
            and name.isprintable()
        ):
            file_name = name  # packages also try whole file names, and other systems' spellings
            if "." not in name and not name.startswith("lib"):
                file_name = f"{name}.dll" if sys.platform == "win32" else f"lib{name}.so"
            lookup = NativeLoad(
                number=next(self._numbers),
                call=Open(os.fsencode(file_name), 0, importer=hooks.package_being_imported()),
                is_lookup=True,
                refusal=f"find_library found no {name}",
                is_running=False,
            )
            self.send(lookup)
        return found

    def _add_folder(self, add: Callable[[str], object], path: str) -> object:
        cookie = add(path)
        self.send(FolderAdded(path=os.fsencode(path)))
        return cookie


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception and its causes. An absent module is a cause of its own."""
    for _ in range(_MAX_CHAINED_EXCEPTIONS):
        # Only the import system's own error has a name. A package may raise that type too.
        if error is None or (isinstance(error, ModuleNotFoundError) and error.name):
            return
        yield error
        error = error.__cause__ or (None if isinstance(error, _ACCIDENTS) else error.__context__)
