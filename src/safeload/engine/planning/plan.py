"""A plan: the steps that load one candidate. A child carries a plan out first, then the host.

`planner` makes the plans of safeload's own loads. The plan for an import, a ctypes call or a cffi
call is made here, since safeload chooses nothing for those.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec

from ...base import paths
from ...base.modules import find_spec, with_parents
from ...base.record import Record
from ...base.results import Candidate
from ...steps import Step
from ...steps.importing import Import
from ...steps.opening import Open
from ...system import loader, native
from ...system.binary import Binary, Binding
from .dependencies import DependencyFinder, LoaderChoice

_OWN_DESCRIPTORS = ("/proc/self/fd/", "/dev/fd/")


class Plan(Record):
    """How to load one candidate. Two plans are equal if they mean the same files, unchanged."""

    candidate: Candidate
    opens: tuple[Open, ...] = ()  # the dependencies to preload, and last the candidate
    checks: tuple[Step, ...] = ()  # only a child runs these, after the opens
    setups: tuple[Step, ...] = ()  # and these, before the opens

    files: tuple[Binary, ...] = ()  # all that the opens bring in, each after its dependencies
    bindings: tuple[Binding, ...] = ()  # including those made later, while the library runs
    missing: tuple[tuple[Binary, str], ...] = ()  # (dependent, name) where no file was found
    finder: DependencyFinder = DependencyFinder()  # what chooses the dependencies

    @classmethod
    def for_call(cls, call: Open, dll_directories: tuple[str, ...] = ()) -> Plan:
        """Return the plan that repeats a call of other code's. Its `files` are not filled in.

        `dll_directories` are those that the calling process has, and this process lacks.
        """
        name = call.path
        if name.startswith(_OWN_DESCRIPTORS):  # as for a file from memfd_create
            name = f"/proc/{os.getpid()}/fd/{name.partition('/fd/')[2]}"
            call = call._replace(name=os.fsencode(name))
        if os.path.dirname(name):
            candidate = Candidate(paths.absolute(loader.expand_tokens(name)), "path")
        else:
            candidate = Candidate(loader.resolve_bare_name(name) or name, "system")
        return cls(candidate, (call,), finder=LoaderChoice(dll_directories))

    @classmethod
    def for_import(cls, name: str, is_fresh: bool = False) -> Plan:
        """Return the plan that imports a module. The candidate is the innermost file found.

        A fresh process takes no account of the modules that this process has imported.
        """
        origins = [_file_of(spec) for spec in _specs_along(name, {} if is_fresh else sys.modules)]
        candidate = Candidate(next(filter(None, reversed(origins)), name), "path")
        return cls(candidate, checks=(Import(name, tuple(map(os.fsencode, origins))),))

    @property
    def steps(self) -> tuple[Step, ...]:
        """Everything that a child does for this plan."""
        return *self.setups, *self.opens, *self.checks

    @property
    def is_foreign(self) -> bool:
        """Whether the plan repeats a call of other code's, so that nothing may be preloaded."""
        return isinstance(self.finder, LoaderChoice)

    @property
    def is_global(self) -> bool:
        """Whether the candidate is opened in the global scope."""
        return any(call.is_global for call in self.opens[-1:])

    @property
    def module(self) -> str | None:
        """The import that opens the candidate, if an import does."""
        for step in self.checks:
            if isinstance(step, Import):
                return step.name
        return self.opens[-1].importer if self.opens else None

    def made_global(self) -> Plan:
        """Return the same plan with the candidate in the global scope."""
        *preloads, last = self.opens
        last = last._replace(flags=last.flags | native.open_flags(is_global=True))
        return self._replace(opens=(*preloads, last))

    def dependencies_before(self, path: str | None) -> list[str]:
        """List the files whose constructors run before those of one file."""
        in_order = [binary.path for binary in self.files]
        return in_order[: in_order.index(path)] if path in in_order else []


def _file_of(spec: ModuleSpec) -> str:
    return os.path.abspath(spec.origin) if spec.origin and spec.has_location else ""


def _specs_along(name: str, imported: Mapping[str, object]) -> list[ModuleSpec]:
    """List the specs of a module's parents and of the module, as far as no import is needed."""
    specs: list[ModuleSpec] = []
    for dotted in with_parents(name):
        try:
            folders = list(specs[-1].submodule_search_locations or ()) if specs else None
            spec = getattr(imported.get(dotted), "__spec__", None) or find_spec(dotted, folders)
        except (ImportError, KeyError, AttributeError):  # some finders need the parent imported
            break
        if spec is None:
            break
        specs.append(spec)
    return specs
