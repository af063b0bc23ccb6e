"""`safeload loaded`: whose each library of a process is, and which other libraries need it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence

from .. import catalog
from ..base.results import Module
from ..system import headers, loader


def with_owners(modules: Sequence[Module]) -> list[Module]:
    """Fill in the package and the dependents of libraries that are given in load order."""
    binaries = [None if each.deleted else headers.try_read(each.path) for each in modules]
    dependents = defaultdict(list)
    for dependent in filter(None, binaries):
        for name in dependent.needed:
            dependents[loader.name_key(os.path.basename(name))].append(dependent.path)

    described = []
    for module, binary in zip(modules, binaries, strict=True):
        owner = catalog.owner_of_path(binary.path) if binary else None
        if owner:
            module = module._replace(package=owner.package.name, version=owner.package.version)
        # The first library of a name serves every dependent.
        key = loader.name_key(module.soname or os.path.basename(module.path))
        described.append(module._replace(needed_by=tuple(dependents.pop(key, ()))))
    return described


def is_named(module: Module, name: str) -> bool:
    """Say whether text is part of a library's name or of its package's, in any letter case."""
    names = module.soname, os.path.basename(module.path), module.package
    return any(name.lower() in each.lower() for each in names if each)
