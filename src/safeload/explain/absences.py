"""Explains a library that was not found: where it is, or how to get it."""

from __future__ import annotations

import os

from .. import catalog
from .._util.wording import shell_command
from ..causes import MissingDependency
from ..installed import requirements, wheels
from ..installed.requirements import Need
from ..search import candidates
from ..search.target import Target
from ..system import loader
from . import Explanation, remedies, system_packages


def explain_absence(cause: MissingDependency) -> Explanation:
    """Explain a missing dependency, or a missing library that other code asked the loader for."""
    start = f"{cause.dependent} needs {cause.name}, which " if cause.dependent else ""

    def explanation(problem: str, remedy: str | None) -> Explanation:
        return Explanation("missing-dependency", start + problem, remedy)

    lost = _lost_file(cause.name)
    if lost:
        return explanation(f"is gone from {os.path.dirname(lost)}", remedies.reinstall(lost))
    if os.path.dirname(cause.name):
        return explanation("was not found", None)

    entry = catalog.by_file_name(cause.name)
    violation = violation_behind(cause)
    if violation:
        problem = f"was not found. {remedies.describe_violation(violation)}"
        return explanation(problem, remedies.for_violation(violation))
    elsewhere = _installed_copy(cause.name) if cause.is_loaders_search else None
    if elsewhere:
        problem = f"is at {elsewhere}, where the system loader does not look"
        return explanation(problem, _show_to_loader(elsewhere, cause.name))
    return explanation("was not found", _install_dependency(cause, entry))


def violation_behind(cause: MissingDependency) -> Need | None:
    """Find a violated requirement on the package that should have brought a missing library.

    That is a build of the package for another CUDA major, or one with other libraries of its own.
    """
    if cause.dependent is None or catalog.is_driver(cause.name):
        return None
    need = requirements.violation_behind(cause.dependent)
    stems = (
        [file.name.partition(".")[0] for file in need.provider.files]
        if need and need.provider
        else []
    )
    is_a_relative = loader.name_key(cause.name).startswith(tuple(stems))  # as libc10_cuda of libc10
    return need if catalog.by_file_name(cause.name) or is_a_relative else None


def install(entry: catalog.Entry | None, name: str, cuda: int | None = None) -> str:
    """Say how to get a library that safeload's own search did not find."""
    if entry:
        return catalog.vendor_of(entry).install_advice(entry, name, cuda)
    advice = system_packages.install_advice(name)
    return advice or f"install {name}, or name its folder in search= or SAFELOAD_PATH"


def _install_dependency(cause: MissingDependency, entry: catalog.Entry | None) -> str:
    if entry is None:
        if cause.is_loaders_search and not system_packages.install_advice(cause.name):
            return f"install {cause.name}, or if it is installed, {loader.HOW_TO_ADD_A_FOLDER}"
        return install(None, cause.name)

    dependent = loader.try_read(cause.dependent) if cause.dependent else None
    advice = install(entry, cause.name, catalog.cuda_of(dependent) if dependent else None)
    if entry.is_driver:
        return advice
    # The dependent's package knows best which release it wants.
    for need in requirements.needs_behind(dependent.path) if dependent else ():
        if need.provider is None and catalog.vendor_of(entry).is_wheel_of(
            need.requirement.name, entry
        ):
            return shell_command("pip", "install", need.specification)
    if cause.is_loaders_search:
        return f"{advice}; then call safeload.load({cause.name!r}) first"
    return advice


def _lost_file(name: str) -> str | None:
    """Find a file of this name or path that a package has recorded, and that is gone."""
    key = loader.name_key(name)
    for package in wheels.installed():
        for file in package.files:
            if (key == file.name or name == file.path) and not os.path.exists(file.path):
                return file.path
    return None


def _installed_copy(name: str) -> str | None:
    if not loader.is_file_name(name):
        return None
    for found in candidates.in_search_order(Target.for_file_name(name), ()):
        if loader.try_read(found.path):
            return found.path
    return None


def _show_to_loader(path: str, name: str) -> str | None:
    """Say how to have the loader take a file for a name. Which ways work depends on the file."""
    key, ways = loader.name_key(name), []
    if loader.name_key(loader.read(path).soname or "") == key:
        ways.append(f"call safeload.load({path!r}) first")
    if loader.name_key(os.path.basename(path)) == key:
        ways.append(loader.how_to_add(os.path.dirname(path)))
    return ", or ".join(ways) or None
