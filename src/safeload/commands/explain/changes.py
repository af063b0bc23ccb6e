"""Lists the changes that the evidence on a failure suggests. `trials` runs the program with each.

A wrong guess costs only a run, so nothing here needs to know the fault.
"""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Iterator, Sequence
from itertools import chain

from ... import catalog
from ...base import files
from ...catalog import requirements
from ...catalog.packages import Package, module_holding
from ...engine.diagnosis import remedies
from ...engine.planning.dependencies import DependencyFinder
from ...engine.verdict import Remedy
from ...system import headers, loader, machine
from ..conflicts import borrowed_copies
from .evidence import Crash, Load, Python

SPAWN = Remedy(start_method="spawn")
_LARGER_STACK = Remedy(stack_kib=1 << 18)
_DEEP_STACK = 200  # frames
_MAX_ORDERS = 6
_THREAD_POOL = re.compile(r"lib(\w*openblas|[gi]?omp\d*\b|mkl_)")


def suggest(python: Python, crash: Crash | None, tried: Sequence[Remedy]) -> list[Remedy]:
    """List the changes, the likeliest first. `tried` has the remedies that a child has tried."""
    loads = python.loads()
    is_in_a_fork = crash is not None and crash.pid != python.pid
    is_segfault = crash is not None and crash.signal == signal.SIGSEGV
    is_deep = crash is not None and len(crash.stack.frames) > _DEEP_STACK
    suggested = chain(
        [each for each in tried if each.variables],
        [SPAWN] if is_in_a_fork else [],
        [_LARGER_STACK] if is_deep else [],
        [remedies.ONE_THREAD_PER_POOL] if machine.tight_limits() else [],
        _without_settings(python),
        *map(remedies.preloading_at_start, _other_copies(tried, crash)),
        _orders(python, loads, crash),
        # Workers may together reach a limit that is not tight for one process.
        [remedies.ONE_THREAD_PER_POOL] if crash or _has_thread_pool(python) else [],
        [_LARGER_STACK] if is_segfault else [],
    )
    return list(suggested)


def _has_thread_pool(python: Python) -> bool:
    return any(_THREAD_POOL.match(os.path.basename(path)) for path in python.libraries)


def _without_settings(python: Python) -> Iterator[Remedy]:
    """Drop LD_PRELOAD, and each folder of LD_LIBRARY_PATH that a loaded library is in."""
    if loader.variables_at_start().get("LD_PRELOAD"):
        yield Remedy(variables=(("LD_PRELOAD", ""),))
    named = [load.tried for load in python.direct_loads.values()]
    in_use = {files.identity(os.path.dirname(path)) for path in (*python.libraries, *named)}
    for folder in loader.library_path():
        if files.identity(folder) in in_use - {None}:
            yield from remedies.without_folder(folder)


def _other_copies(tried: Sequence[Remedy], crash: Crash | None) -> list[str]:
    """List the files that a child has preloaded, and other copies of the library that crashed."""
    preloads = [path for remedy in tried for path in remedy.preloads[-1:]]
    innermost = crash.stack.in_libraries[:1] if crash else []
    in_use = headers.try_read(innermost[0].library) if innermost else None
    if in_use is None or not in_use.soname:
        return preloads
    copies = DependencyFinder().copies(in_use.name, None)
    return preloads + [each.path for each in copies if each.identity != in_use.identity][:2]


def _orders(python: Python, loads: Sequence[Load], crash: Crash | None) -> list[Remedy]:
    """Import a later native package before an earlier one.

    A program imports some packages itself, and those bring in the others. The pairs of such
    packages come first, and before them a pair of which one has got the other's library.
    """
    modules: dict[str, str] = {}  # by the name of the package, in the order of their loads
    packages: dict[str, Package] = {}
    running = [crash.running_load] if crash and crash.running_load else []
    for load in (*loads, *running):
        owner = catalog.owner_of_path(load.tried) if load.is_by_python else None
        if owner and (module := module_holding(owner.file)):
            modules.setdefault(owner.package.name, module)
            packages[owner.package.name] = owner.package
    by_key = {package.key: package for package in packages.values()}
    needs = {
        (name, need.provider.name)
        for name, package in packages.items()
        for need in requirements.needs_of(package, by_key)
        if need.provider
    }
    required = {provider for _, provider in needs}
    borrowing = {problem.packages for problem in borrowed_copies(python.libraries)}

    names = list(modules)
    pairs = [
        (later, earlier)
        for number, later in reversed(list(enumerate(names)))
        for earlier in names[:number]
        if (later, earlier) not in needs
    ]
    pairs.sort(key=lambda pair: (pair not in borrowing, len(required.intersection(pair))))
    return [
        Remedy(is_early=True, module=modules[later], before=modules[earlier])
        for later, earlier in pairs[:_MAX_ORDERS]
    ]
