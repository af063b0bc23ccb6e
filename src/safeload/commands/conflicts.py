"""The rules on the libraries of one process, which need only their files.

`conflicts`, `check`, `doctor --import` and `explain` all apply them through `conflicts_among`.
"""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from .. import catalog
from ..base.files import Identity
from ..base.problems import Fixes, Problem, either
from ..base.results import Module
from ..catalog import ImporterOf, requirements
from ..catalog.packages import Package
from ..catalog.vendors.nvidia import driver
from ..engine.host import Host
from ..system import headers, loader
from ..system.binary import BadBinary, Binary
from . import driver_faults
from .driver_faults import MayRun
from .machines import Machine

_LOOK_FOR_AN_ORDER = "look for an order that works, with safeload explain --try-fixes"


def conflicts_among(
    modules: Sequence[Module],
    machine: Machine,
    importer_of: ImporterOf = lambda path: None,
    may_run: MayRun = lambda binary: True,
) -> list[Problem]:
    """List the conflicts among libraries that are given in load order. The worst come first."""
    # Skip a library whose file has been replaced: the file on disk is not the one that is loaded.
    read = [headers.try_read(module.path) for module in modules if not module.deleted]
    binaries = [binary for binary in read if binary]
    found = [
        *_broken_bindings(binaries, importer_of),
        *driver_faults.of_process(machine, binaries, may_run),
        *catalog.process_conflicts(binaries),
        *_duplicates(binaries),
        *_replaced(modules),
    ]
    found = list(map(with_packages, dict.fromkeys(found)))
    found += [*borrowed_copies(each.path for each in binaries), *_displaced_copies(binaries)]
    return sorted(found, key=lambda conflict: conflict.rank)


def conflicts_of_process(pid: int, modules: Sequence[Module]) -> list[Problem]:
    """List the conflicts among the libraries of this process, or of another."""
    if pid == os.getpid():
        return conflicts_among(modules, Machine(), Host.this_process().importer_of)
    return conflicts_among(modules, Machine(), may_run=partial(_is_trusted, pid))


def conflicts_of_child(snapshot: Host, machine: Machine) -> list[Problem]:
    """List the conflicts in a child, whose snapshot has the import that loaded each library."""
    importers = {library.file: library.importer for library in snapshot.loaded}
    return conflicts_among(
        [library.to_module() for library in snapshot.loaded], machine, importers.get
    )


def _is_trusted(pid: int, binary: Binary) -> bool:
    """Say whether a child may run a library that process `pid` has loaded.

    Another user's code must not run with this user's rights. So either the process must be this
    user's, or the file must belong to this user or to root.
    """
    if sys.platform == "win32":
        return True
    with suppress(OSError):
        user = os.geteuid()
        return os.stat(f"/proc/{pid}").st_uid == user or os.stat(binary.path).st_uid in (0, user)
    return False


def with_packages(conflict: Problem) -> Problem:
    """Add to a conflict the packages that own its files."""
    owners = filter(None, map(catalog.owner_of_path, conflict.paths))
    return conflict._replace(packages=tuple(dict.fromkeys(owner.package.name for owner in owners)))


def _broken_bindings(binaries: Sequence[Binary], importer_of: ImporterOf) -> Iterator[Problem]:
    """Reconstruct which library each dependent is bound to, and apply the vendors' rules.

    The loader binds a soname to the first library that was loaded with that soname. Parts that a
    library opens at run time count as its dependencies too.
    """
    providers = _by_name([each for each in binaries if each.soname])
    in_catalog = [key for key in providers if catalog.by_file_name(key)]

    for dependent in binaries:
        parts = [key for key in in_catalog if catalog.is_part_of(key, dependent)]
        keys = dict.fromkeys([*map(loader.name_key, dependent.needed), *parts])
        bindings = [(dependent, providers[key]) for key in keys if key in providers]
        with suppress(BadBinary):  # a symbol table is damaged, or has changed since it was loaded
            yield from catalog.binding_conflicts(bindings, importer_of)


def _duplicates(binaries: Sequence[Binary]) -> Iterator[Problem]:
    copies: dict[str, dict[Identity, Binary]] = defaultdict(dict)
    for binary in binaries:
        # An extension module's name does not parse as a library's, and many share one.
        if binary.soname and loader.parse_name(binary.soname):
            copies[loader.name_key(binary.soname)].setdefault(binary.identity, binary)
    for soname, files in copies.items():
        if len(files) > 1 and not driver.is_wsl_pair(list(files.values())):
            problem = catalog.warning(
                "duplicate",
                list(files.values()),
                f"{len(files)} different files are loaded as {soname}, and each has its own state",
                "have every user load it by name instead of by path",
            )
            is_intended = sum(not _is_private_copy(each) for each in files.values()) <= 1
            yield problem.as_note() if is_intended else problem


def _is_private_copy(binary: Binary) -> bool:
    """Say whether a wheel keeps a file apart on purpose: as a module, or under another name."""
    owner = catalog.owner_of_path(binary.path)
    if owner is None or owner.package.kind != "wheel":
        return False
    soname = loader.name_key(binary.name)
    is_renamed = owner.file.name.partition(".so")[0] != soname.partition(".so")[0]
    return is_renamed or owner.file.is_extension


def _replaced(modules: Sequence[Module]) -> Iterator[Problem]:
    for module in modules:
        if module.deleted:
            new_file = headers.try_read(module.path)
            change = f"replaced on disk by {catalog.describe(new_file)}" if new_file else "deleted"
            yield Problem(
                "replaced",
                "warning",
                (module.path,),
                f"{module.path} was {change} after it was loaded",
                fixes=either("restart the process, so that what it loads later fits what it has"),
            )


# A package's library that another copy replaces


def borrowed_copies(paths: Iterable[str]) -> Iterable[Problem]:
    """Find each package that bundles a dependency, and has got another package's copy instead.

    The loader serves a name with the first library that has it, whatever an RPATH says.
    There is one problem for each pair. It names the package that borrows, and then the lender.
    """
    binaries = list(filter(None, map(headers.try_read, paths)))
    served, package_of, found = _by_name(binaries), _packages_of(binaries), {}
    for binary, user in package_of.items():
        needs = list(map(loader.name_key, binary.needed))
        bound = {name: served[name] for name in needs if name in served}
        for own, used in _replaced_files(user, bound, needs):
            if (lender := package_of.get(used, user)).key != user.key:
                found[user, lender] = _borrowed_copy(user, own, lender, used)
    return found.values()


def _displaced_copies(binaries: Sequence[Binary]) -> Iterable[Problem]:
    """Find each required package of which a library is not loaded, since another has its place."""
    served = _by_name([each for each in binaries if each.soname])
    loaded, package_of, found = {each.identity for each in binaries}, _packages_of(binaries), {}
    for user, binary in {user: binary for binary, user in package_of.items()}.items():
        providers = [need.provider for need in requirements.needs_of_file(binary.path)]
        for provider in filter(None, providers):
            for own, used in _replaced_files(provider, served, ()):
                # Two required packages may both have the library, as torch's cupti and triton do.
                if own.identity not in loaded and package_of.get(used, user) not in providers:
                    headline = f"{user} does not get the {own.name} of {provider}"
                    paths, fact = (used.path, own.path), f"{catalog.describe(used)} is in its place"
                    problem = Problem("duplicate", "note", paths, headline, (fact,))
                    found[provider] = problem._replace(packages=(user.name,))
    return found.values()


def _by_name(binaries: Sequence[Binary]) -> dict[str, Binary]:
    """Map each name to the library that the loader serves it with, which is the first loaded."""
    return {loader.name_key(each.name): each for each in reversed(binaries)}


def _packages_of(binaries: Sequence[Binary]) -> dict[Binary, Package]:
    owners = {each: catalog.owner_of_path(each.path) for each in binaries}
    return {each: owner.package for each, owner in owners.items() if owner}


def _replaced_files(
    package: Package, served: Mapping[str, Binary], users_needs: Sequence[str]
) -> Iterator[tuple[Binary, Binary]]:
    """Yield each library of a package whose name is served by a different one, and that one."""
    for file in package.files:
        used = None if loader.is_runtime(file.name) else served.get(file.name)
        # An import opens an extension module by its path, whatever else has the same name.
        if used is None or (file.is_extension and file.name not in users_needs):
            continue
        own = headers.try_read(file.path)
        if own and own.identity != used.identity and _differ(own, used, users_needs):
            yield own, used


def _differ(own: Binary, served: Binary, users_needs: Sequence[str]) -> bool:
    """Say whether two copies of a library differ in a way that matters to a file that needs one.

    Wheels patch their libraries' search paths and the names of their dependencies. That is harmless
    unless the user of the library also links such a dependency, and so would now have two.
    """
    lost = set(map(loader.name_key, own.needed)) - set(map(loader.name_key, served.needed))
    if not lost.isdisjoint(users_needs):
        return True
    with suppress(BadBinary):
        if own.build_id() and served.build_id():
            return own.build_id() != served.build_id()
        return set(own.exports()) != set(served.exports())
    return False


def _borrowed_copy(user: Package, own: Binary, lender: Package, used: Binary) -> Problem:
    headline = f"{user} and {lender} bundle different copies of {own.name}"
    fact = f"If {lender.name} is imported first, {user.name} gets {used.path}"
    fixes = either(_LOOK_FOR_AN_ORDER, *separately(user, lender))
    paths, names = (own.path, used.path), (user.name, lender.name)
    return Problem(
        "import-order", "warning", paths, headline, (fact,), fixes, names, "another copy"
    )


def separately(first: Package, second: Package) -> Fixes:
    """Return the fixes for two packages that clash."""
    both = f"{first.name} and {second.name}"
    return either(
        f"use {both} in separate processes, as through safeload.IsolatedExecutor",
        f"use other versions of {both}",
    )
