"""The steps that import a module.

`record_import` tells the host of each native load as it happens.
Every event has the load's number after its kind:

- "call", then the fields of a `Call`
- "opened", then the effects and the new files
- "refused", then the loader's text and error number
- "returned", once the caller has its library; "running", when a module's second phase starts
- "raised", last, if an exception from the module's init function ended the import

Two have no number: "folder", with the path that `os.add_dll_directory` was given, and "exit", when
the import has raised SystemExit.
"""

from __future__ import annotations

import _imp
import importlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..base.modules import lineage
from ..base.text import text_of
from ..system import child, native
from . import hooks
from .hooks import Patches
from .opening import Opener
from .protocol import REIMPORT_VARIABLE, encode

_MAX_CHAINED_EXCEPTIONS = 20
# A handler that raises one of these has a fault of its own, and is not passing a refusal on.
_ACCIDENTS = (AttributeError, LookupError, NameError, TypeError)

Report = Callable[..., None]
# The effects, the outcome, the exception as text, and the number of the load that caused it.
Imported = tuple[list[str], str, bytes, int | None]


def replay_import(opener: Opener, name: str) -> None:
    """Import a module that the host has imported. One that will not import here is done without."""

    @contextmanager
    def open_confined(call: hooks.Call) -> Iterator[None]:
        with suppress(native.LoaderError):  # the caller then gets its usual exception
            opener.replay_as(*call.arguments)
        yield

    os.environ[REIMPORT_VARIABLE] = name
    uninstall = hooks.install(open_confined)
    with suppress(BaseException):
        importlib.import_module(name)
    uninstall()
    os.environ.pop(REIMPORT_VARIABLE, None)


def record_import(
    opener: Opener, report: Report, encoded_name: bytes, origins: list[bytes]
) -> Imported:
    """Import a module. The outcome is "imported", "absent" or "raised".

    `origins` has the host's file for each package above the module, and then for the module. It may
    come from a finder, or a `__path__`, that only the host has. A module that exits ends the child.
    """
    name = encoded_name.decode()
    top = name.partition(".")[0]
    for dotted, origin in zip(lineage(name), origins, strict=False):
        if origin and dotted not in sys.modules:
            _find_as_the_host_does(dotted, os.fsdecode(origin))

    recorder, files_before = _Recorder(opener, report), child.lock_files()
    outcome, text, blamed = "imported", "", None
    try:
        importlib.import_module(name)
    except SystemExit as error:
        report("exit")
        _exit_at_once(error.code)
    except BaseException as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == top
        outcome = "absent" if is_absent else "raised"
        text, blamed = f"{type(error).__name__}: {text_of(error)}", recorder.load_behind(error)
        recorder.report_failed_init(error)
    finally:
        recorder.stop()
    has_made_files = bool(child.lock_files() - files_before - {"__pycache__"})
    return ["files"] if has_made_files else [], outcome, encode(text), blamed


def _exit_at_once(code: object) -> None:
    if not isinstance(code, int | None):
        print(code, file=sys.stderr)
        os._exit(1)
    os._exit(code or 0)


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

    def __init__(self, opener: Opener, report: Report) -> None:
        self._opener = opener
        self._report = report
        self._numbers = itertools.count()
        self._refusals: dict[str, int] = {}  # the text of the exception, and the load's number
        self._init_errors: list[tuple[Exception, int]] = []  # the innermost module's first
        self._modules: dict[str | None, int] = {}
        self._uninstall = hooks.install(self._record)
        self._patches = Patches()
        self._patches.wrap(_imp, "exec_dynamic", self._run_second_phase)
        self._patches.wrap(os, "add_dll_directory", self._add_folder)

    def stop(self) -> None:
        self._patches.undo()
        self._uninstall()

    def load_behind(self, error: BaseException) -> int | None:
        """Find the refused load that an exception quotes, or that one in its chain does."""
        for link in itertools.islice(_chain(error), _MAX_CHAINED_EXCEPTIONS):
            for text, number in reversed(self._refusals.items()):
                if text in text_of(link):
                    return number
        return None

    def report_failed_init(self, error: BaseException) -> None:
        """Tell the host if an exception, or one in its chain, came out of an init function."""
        chain = list(itertools.islice(_chain(error), _MAX_CHAINED_EXCEPTIONS))
        for raised, number in self._init_errors:
            if any(raised is link for link in chain):
                self._report("raised", number)
                return

    @contextmanager
    def _record(self, call: hooks.Call) -> Iterator[None]:
        if call.module is None and native.runs_no_code(*call.arguments):
            yield
            return
        number = self._modules[call.module] = next(self._numbers)
        self._report("call", number, *call.arguments, call.module, call.importer)
        is_refused = not self._open(call, number)
        try:
            yield
        except Exception as error:
            if is_refused:
                self._refusals[str(error)] = number
            else:
                self._init_errors.append((error, number))
            raise
        finally:
            self._report("returned", number)

    def _open(self, call: hooks.Call, number: int) -> bool:
        """Open the library ahead of its caller, which tells the loader's errors from a module's."""
        try:
            opened = self._opener.open_as(*call.arguments)
        except native.LoaderError as error:
            self._report("refused", number, encode(str(error)), error.code)
            return False
        self._report("opened", number, *opened)
        return True

    def _add_folder(self, add: Callable[[str], object], path: str) -> object:
        cookie = add(path)
        self._report("folder", os.fsencode(path))
        return cookie

    def _run_second_phase(self, run: Callable[[ModuleType], int], module: ModuleType) -> int:
        number = self._modules.get(getattr(module, "__name__", ""))
        if number is None:
            return run(module)
        self._report("running", number)
        try:
            return run(module)
        except Exception as error:
            self._init_errors.append((error, number))
            raise
        finally:
            self._report("returned", number)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception and its causes. An absent module is a cause of its own."""
    while error is not None and not isinstance(error, ModuleNotFoundError):
        yield error
        error = error.__cause__ or (None if isinstance(error, _ACCIDENTS) else error.__context__)
