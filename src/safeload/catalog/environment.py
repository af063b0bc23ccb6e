"""Wheels and conda's packages together. A package that has records of both kinds is conda's."""

from __future__ import annotations

from . import conda, wheels
from .packages import Holding, Package


def packages() -> list[Package]:
    """List every package of this environment."""
    wheels_by_info = {package.info: package for package in wheels.installed()}
    from_conda = conda.installed()
    for package in from_conda:
        as_wheel = wheels_by_info.pop(package.info, None)
        if as_wheel:
            package.key, package.top_modules = as_wheel.key, as_wheel.top_modules
    return sorted([*wheels_by_info.values(), *from_conda], key=lambda package: package.key)


def holding(path: str) -> Holding | None:
    """Return the package that installed a native file, and its record of that file."""
    return conda.holding(path) or wheels.holding(path)
