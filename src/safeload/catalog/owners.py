"""Lists the installed packages, and finds a file's package, across wheels and conda."""

from __future__ import annotations

import os

from ..base import paths
from . import conda, wheels
from .packages import Owner, Package, ancestors, sites_in


def packages() -> list[Package]:
    """List every package of this environment. One with both kinds of record counts as conda's."""
    wheels_by_info = {package.info: package for package in wheels.installed()}
    from_conda = conda.installed()
    for package in from_conda:
        as_wheels = [wheels_by_info.pop(info, None) for info in package.all_infos]
        if as_wheel := next(filter(None, as_wheels), None):
            package.key, package.top_modules = as_wheel.key, as_wheel.top_modules
    return sorted([*wheels_by_info.values(), *from_conda], key=lambda package: package.key)


def nearest_owner(path: str) -> Owner | None:
    """Return the package whose record is nearest above a file, in any environment."""
    # Try both paths: a link may lead into a package, or from a package into an installer's cache.
    for file in dict.fromkeys([paths.real(path), path]):
        for root in ancestors(file):
            top_folder = file[len(root) :].lstrip(os.sep).partition(os.sep)[0]
            owner = conda.owner_in(root, file)
            owner = owner or wheels.owner_in(root, file, hint=top_folder.partition(".")[0])
            if owner:
                return owner
    return None


def owner_of_data_file(path: str, package: str) -> Owner | None:
    """Return the wheel that installed a file in `lib` or `Library/bin`, outside site-packages."""
    for prefix in list(ancestors(path))[1:3]:
        for site in sites_in(prefix):
            if owner := wheels.owner_in(site, path, hint=package):
                return owner
    return None


def installer_of(path: str) -> Owner | None:
    """Return the package to reinstall or upgrade when a native file is at fault.

    This is slower than `nearest_owner`, and differs in two ways. conda's record comes first,
    because pip must not overwrite conda's Python packages. And a package counts even if its record
    does not list the file, as with an editable install.
    """
    real_path = paths.real(path)
    from_conda = (conda.owner_in(root, real_path) for root in ancestors(real_path))
    from_disk = (
        Owner(package, file)
        for package in wheels.installed()
        for file in package.files
        if file.path == path
    )
    return next(filter(None, from_conda), None) or nearest_owner(path) or next(from_disk, None)
