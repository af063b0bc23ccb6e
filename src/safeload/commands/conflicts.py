"""`safeload conflicts`: finds the conflicts among a process's libraries, from their files."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from .. import catalog
from ..base.files import Identity
from ..base.problems import Fixes, Problem, either
from ..base.results import Module
from ..catalog import ImporterOf, requirements
from ..catalog.packages import Package
from ..engine.host import Host
from ..system import headers, loader
from ..system.binary import BadBinary, Binary
from . import driver_faults
from .driver_faults import MayRun


def conflicts_among(
    modules: Sequence[Module], importer_of: ImporterOf, may_run: MayRun = lambda binary: True
) -> list[Problem]:
    """List the conflicts among libraries that are given in load order. Errors come first."""
    # Skip a library whose file has been replaced: the file on disk is not the one that is loaded.
    read = [headers.try_read(module.path) for module in modules if not module.deleted]
    binaries = [binary for binary in read if binary]
    found = [
        *_broken_bindings(binaries, importer_of),
        *driver_faults.conflicts(binaries, may_run),
        *catalog.process_conflicts(binaries),
        *_duplicates(binaries),
        *_replaced(modules),
    ]
    found = list(map(with_packages, dict.fromkeys(found)))
    return sorted(found, key=lambda conflict: conflict.severity != "error")


def conflicts_of_process(pid: int, modules: Sequence[Module]) -> list[Problem]:
    """List the conflicts among the libraries of this process, or of another."""
    if pid == os.getpid():
        return conflicts_among(modules, Host.this_process().importer_of)
    return conflicts_among(modules, lambda path: None, partial(_is_trusted, pid))


def conflicts_of_child(snapshot: Host) -> list[Problem]:
    """List the conflicts in a child, whose snapshot has the import that loaded each library."""
    importers = {library.file: library.importer for library in snapshot.loaded}
    return conflicts_among([library.to_module() for library in snapshot.loaded], importers.get)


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
    providers: dict[str, Binary] = {}
    for binary in binaries:
        if binary.soname:
            providers.setdefault(loader.name_key(binary.soname), binary)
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
        entry = catalog.by_file_name(soname)
        is_expected = entry and catalog.vendor_of(entry).are_companions(list(files.values()))
        if len(files) > 1 and not is_expected:
            yield catalog.warning(
                "duplicate",
                list(files.values()),
                f"{len(files)} different files are loaded as {soname}, and each has its own state",
                "have every user load it by name instead of by path",
            )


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


def borrowed_copies(paths: Iterable[str]) -> Iterator[Problem]:
    """Find each package that bundles a dependency, and has got another package's copy instead.

    The loader serves a name with the first library that has it, whatever an RPATH says.
    Each problem names the package that borrows, and then the package that lends.
    """
    binaries = list(filter(None, map(headers.try_read, paths)))
    providers = {loader.name_key(each.name): each for each in reversed(binaries)}
    for binary in binaries:
        needs = list(map(loader.name_key, binary.needed))
        for name in needs:
            served = providers.get(name)
            if served is None or loader.is_runtime(name):
                continue
            user, lender = catalog.owner_of(binary), catalog.owner_of(served)
            if user is None or lender is None or lender.package.key == user.package.key:
                continue
            copies = [file.path for file in user.package.files if file.name == name]
            own = headers.try_read(copies[0]) if copies else None
            if own and _differ(own, served, needs):
                yield _borrowed_copy(user.package, own, lender.package, served.path)


def displaced_copies(paths: Iterable[str]) -> Iterator[Problem]:
    """Find each loaded library that has taken the place of one which a loaded package requires."""
    binaries = list(filter(None, map(headers.try_read, paths)))
    identities = {each.identity for each in binaries}
    by_name = {loader.name_key(each.name): each for each in binaries if each.soname}
    one_file_of_each = {
        owner.package.key: owner.file for owner in map(catalog.owner_of, binaries) if owner
    }
    needs = [
        need for file in one_file_of_each.values() for need in requirements.needs_of_file(file.path)
    ]
    for need in {each.provider: each for each in needs}.values():
        for file in need.provider.files if need.provider else ():
            used, own = by_name.get(file.name), headers.try_read(file.path)
            if (
                used
                and own
                and own.identity not in identities
                and not loader.is_runtime(file.name)
                and _differ(own, used, ())
            ):
                headline = f"{need.dependent} does not get the {file.name} of {need.provider}"
                facts = (f"{catalog.describe(used)} has taken its place",)
                yield Problem(
                    "duplicate",
                    "note",
                    (used.path, own.path),
                    headline,
                    facts,
                    (),
                    (need.dependent.name,),
                )
                break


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


def _borrowed_copy(user: Package, own: Binary, lender: Package, served: str) -> Problem:
    return Problem(
        "import-order",
        "warning",
        (own.path, served),
        f"{user} and {lender} bundle different copies of {os.path.basename(own.path)}",
        (f"If {lender.name} is imported first, {user.name} gets {served}",),
        either(
            "look for an order that works, with safeload explain --try-fixes",
            *separately(user, lender),
        ),
        (user.name, lender.name),
    )


def separately(first: Package, second: Package) -> Fixes:
    """Return the fixes for two packages that clash."""
    both = f"{first.name} and {second.name}"
    return either(
        f"use {both} in separate processes, as through safeload.IsolatedExecutor",
        f"use other versions of {both}",
    )
