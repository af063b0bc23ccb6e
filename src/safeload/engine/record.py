"""The native loads of an import in a child. `child/importing.py` describes the events."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..already_loaded import LoadedLibrary
from ..base import paths
from ..base.causes import StepError
from ..steps.hooks import Call
from ..steps.protocol import decode
from ..system import headers, native
from .traces import hazards_among, split_names


@dataclass
class NativeLoad:
    """One load, as far as it got."""

    call: Call
    added: list[str] | None = None  # None unless the loader opened the library
    refusal: StepError | None = None
    hazards: tuple[str, ...] = ()


@dataclass
class ImportRecord:
    """Everything that a child reported about one import."""

    loads: dict[int, NativeLoad] = field(default_factory=dict)  # by number, in order
    active: list[NativeLoad] = field(default_factory=list)  # not finished, the innermost last
    dll_directories: list[str] = field(default_factory=list)
    has_called_exit: bool = False  # `sys.exit`, which is no fault of native code
    failed_init: NativeLoad | None = None  # the module whose init function ended the import

    @classmethod
    def read(cls, events: Iterable[object]) -> ImportRecord:
        """Put events together. A child is not trusted, so any other event is ignored."""
        record = cls()
        for event in events:
            record._take_in(event)
        return record

    def _take_in(self, event: object) -> None:
        match event:
            case ["exit"]:
                self.has_called_exit = True
            case ["folder", bytes(path)]:
                self.dll_directories.append(os.fsdecode(path))
            case ["call", int(n), bytes(name), int(flags), str() | None as module, importer]:
                importer = importer if isinstance(importer, str) else None
                self.loads[n] = NativeLoad(Call(os.fsdecode(name), flags, module, importer))
                self.active.append(self.loads[n])
            case [str(kind), int(number), *details] if number in self.loads:
                self._advance(self.loads[number], kind, details)

    def _advance(self, load: NativeLoad, kind: str, details: list[object]) -> None:
        match kind, details:
            case "opened", [list(effects), bytes(names)]:
                load.hazards = hazards_among(effects)
                load.added = [paths.absolute(name) for name in split_names(names)]
            case "refused", [bytes(text), int() | None as code]:
                load.refusal = StepError(decode(text), code)
            case "raised", []:
                self.failed_init = load
            case "running", []:
                self.active.append(load)
            case "returned", []:
                self.active = [each for each in self.active if each is not load]

    @property
    def refused(self) -> list[NativeLoad]:
        """The loads that failed, whether or not the package let that show."""
        return [load for load in self.loads.values() if load.refusal]

    def libraries(self, before: NativeLoad | None = None) -> list[LoadedLibrary]:
        """List the libraries that the import loaded, or had loaded when one load began."""
        libraries = []
        for load in self.loads.values():
            if load is before:
                break
            is_global = native.has_global_flag(load.call.flags)
            for binary in filter(None, map(headers.try_read, load.added or ())):
                library = LoadedLibrary.for_file(binary, is_global)
                libraries.append(library._replace(importer=load.call.importer))
        return libraries
