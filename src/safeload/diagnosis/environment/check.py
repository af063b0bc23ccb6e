"""The environment check, from start to end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import psutil

from ... import catalog
from ..._util.parallel import Item, T, run_all
from ..._util.wording import near_name
from ...installed import environment
from ...installed.package import Package, normalise
from ...results import Report
from ...system import loader
from ...vendors.nvidia import driver_rules, libraries
from ..leftovers import Leftovers
from . import facts, findings, records, together
from .causes import RootCauses
from .findings import Finding
from .package_trial import PackageTrial, TrialResult

FORMAT = 1
_MEMORY_PER_CHILD = 1 << 30  # PyTorch's import takes half of this


def check(
    names: Sequence[str],
    is_strict: bool,
    timeout: float,
    show_progress: Callable[[str], None] = lambda text: None,
) -> Report:
    """Check the named packages, or else every package that has native files."""
    installed = environment.packages()
    chosen = _choose(names, installed)

    # 1. Compare the files with their records, and the versions with the requirements. This covers
    # every package, because a chosen one may fail through another's fault.
    show_progress("reading the packages' records")
    causes = RootCauses(installed, records.examine(installed))

    with Leftovers() as leftovers:
        # 2. Import each package in a fresh process, and open its other native files there.
        # The largest go first, so that no core is left with one of them at the end.
        largest_first = sorted(chosen, key=_size, reverse=True)
        trials = [PackageTrial(package, causes, timeout, leftovers) for package in largest_first]
        results = _on_all_cores(PackageTrial.run, trials, "checked {} packages", show_progress)

        # 3. Import all that work alone into one process, in one order and in the other.
        working = sorted(
            filter(TrialResult.has_imports, results), key=lambda each: each.package.key
        )
        orders = [working, working[::-1]][: len(working)]
        attempt = partial(together.import_all, causes=causes, timeout=timeout, leftovers=leftovers)
        joint = _on_all_cores(attempt, orders, "imported them together in {} orders", show_progress)

    found = [
        finding for each in (*[result.findings for result in results], *joint) for finding in each
    ]

    # 4. Start the driver in a child, and make one problem of each root cause.
    found = causes.records_concerning(chosen, found) + found + _driver_findings(chosen)
    problems = findings.merge(findings.blame_requirements(found, causes))
    packages = tuple(map(facts.of_package, chosen))
    return Report(
        FORMAT, findings.are_tolerable(problems, is_strict), facts.of_machine(), packages, problems
    )


def _driver_findings(chosen: Sequence[Package]) -> list[Finding]:
    """Say whether the driver starts, and can run NVIDIA's libraries among these packages."""
    paths = [
        file.path
        for package in chosen
        for file in package.files
        if libraries.by_file_name(file.name)
    ]
    binaries = filter(None, map(loader.try_read, paths))
    # A package's own copy of the driver is not the one in use.
    users = [each for each in binaries if not catalog.is_driver(each.name)]
    return list(map(Finding.of, driver_rules.of_machine(users)))


def _choose(names: Sequence[str], installed: Sequence[Package]) -> list[Package]:
    if not names:
        return [package for package in installed if package.files]
    by_key = {package.key: package for package in installed}
    by_key |= {normalise(each.name): each for each in installed if each.kind == "conda"}
    for name in names:
        if normalise(name) not in by_key:
            raise ValueError(f"no package named {name!r} is installed{_hint(name, installed)}")
    return list(dict.fromkeys(by_key[normalise(name)] for name in names))


def _hint(name: str, installed: Sequence[Package]) -> str:
    for package in installed:
        if name in package.top_modules:
            return f"; the module {name} belongs to {package.name}"
    guess = near_name(name, [package.key for package in installed])
    return f". Did you mean {guess!r}?" if guess else ""


def _size(package: Package) -> int:
    return sum(file.size or 0 for file in package.files) if package.modules() else 0


def _on_all_cores(
    work: Callable[[Item], T],
    items: Sequence[Item],
    text: str,
    show_progress: Callable[[str], None],
) -> list[T]:
    most = max(psutil.virtual_memory().available // _MEMORY_PER_CHILD, 1)
    return run_all(
        work, items, lambda count: show_progress(text.format(f"{count} of {len(items)}")), most
    )
