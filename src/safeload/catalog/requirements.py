"""Which packages require which, and which requirements the installed versions violate."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from ..base.modules import import_privately, module_path
from ..base.record import Record
from ..system import headers, loader
from . import conda, owners, wheels
from .packages import Package, normalise

# `packaging` takes as long to import as a probe takes, so it is imported where it is used.
if TYPE_CHECKING:
    from packaging.requirements import Requirement

Installed = Mapping[str, Package]  # by the normalised name
_BUILD_TAG = re.compile(r"\+(?:.*[._])?(cpu|xpu|rocm|cu\d\d)")  # as in 2.8.0+rocm6.4 and +cu128
_CUDA_WHEEL = re.compile(r"nvidia-[\w-]*cu(\d\d)\b")


class Need(Record):
    """One package's requirement on another. `provider` is None if that is not installed."""

    dependent: Package
    requirement: Requirement
    provider: Package | None

    @property
    def is_violated(self) -> bool:
        """Whether the installed version is known, and is outside the requirement."""
        if self.provider is None:
            return False
        return satisfies(self.provider.version, str(self.requirement.specifier)) is False

    @property
    def joins_other_builds(self) -> bool:
        """Whether the dependent is built for a kind of GPU that the provider is not built for."""
        own, other = build_of(self.dependent), self.provider and build_of(self.provider)
        return own not in (None, "cpu") and other not in (None, own)

    @property
    def specification(self) -> str:
        """The requirement as pip takes it, such as "torch==2.5.1"."""
        return f"{self.requirement.name}{self.requirement.specifier}"


def build_of(package: Package) -> str | None:
    """Return "cpu", "rocm", "xpu" or a CUDA major such as "cu12", if a package shows its build.

    The build is in the version's tag. A CUDA build may have no tag, and require NVIDIA's wheels.
    """
    if tag := _BUILD_TAG.search(package.version):
        return tag[1]
    if "-cpu_" in os.path.basename(package.conda_record or ""):  # conda's build string
        return "cpu"
    always = [each for each in package.fields("Requires-Dist") if "extra" not in each]
    wheel = _CUDA_WHEEL.search(" ".join(always))
    return f"cu{wheel[1]}" if wheel else None


def satisfies(version: str, specifier: str) -> bool | None:
    """Say whether a version fits a PEP 440 specifier. Return None if the version is invalid."""
    specifiers = import_privately("packaging", "specifiers").SpecifierSet(specifier)
    versions = import_privately("packaging", "version")
    try:
        return bool(specifiers.contains(versions.Version(version), prereleases=True))
    except versions.InvalidVersion:
        return None


def needs_of(package: Package, installed: Installed) -> list[Need]:
    """List a package's requirements.

    A requirement such as `cuda-toolkit[cublas]` names a metapackage, which has no native files. The
    requirements of those extras are listed too, as if the package had declared them.
    """
    if package.kind == "conda":  # conda's solver has met these, often under other names
        return []
    needs = []
    for requirement in _requirements(package, extras=[""]):
        provider = installed.get(normalise(requirement.name))
        needs.append(Need(package, requirement, provider))
        if provider and requirement.extras and not provider.files:
            for each in _requirements(provider, requirement.extras):
                needs.append(Need(package, each, installed.get(normalise(each.name))))
    return needs


def needs_of_file(path: str) -> list[Need]:
    """List the requirements of the package that installed a native file."""
    owner = owners.installer_of(path)
    if owner is None:
        return []
    if owner.package.kind == "conda":
        return list(_conda_needs(owner.package))
    installed = wheels.installed([*module_path(), owner.package.root])
    return needs_of(owner.package, {package.key: package for package in installed})


def violation_for_file(path: str, provider_path: str | None = None) -> Need | None:
    """Find a violated requirement that may explain why a native file fails to load.

    The requirement is one that the file's package has on a package that provides one of the file's
    dependencies. If `provider_path` is given, only that dependency counts.
    """
    binary = headers.try_read(path)
    names = [os.path.basename(provider_path)] if provider_path else binary.needed if binary else ()
    keys = tuple(map(loader.name_key, names))
    for need in needs_of_file(path):
        # conda records libfoo.so.1.2, and not the link libfoo.so.1.
        provided = need.provider.files if need.provider else ()
        if any(file.name.startswith(keys) for file in provided) and need.is_violated:
            return need
    return None


def _conda_needs(package: Package) -> Iterator[Need]:
    """Yield the requirements of a conda package that PEP 440 can express too."""
    parse = import_privately("packaging", "requirements").Requirement
    installed = {each.name: each for each in conda.installed_in(package.root)}
    for name, versions in package.conda_depends.items():
        operator = "==" if versions[:1].isdigit() else ""
        try:
            yield Need(package, parse(name + operator + versions), installed.get(name))
        except ValueError:
            continue


def _requirements(package: Package, extras: Collection[str]) -> Iterator[Requirement]:
    parse = import_privately("packaging", "requirements").Requirement
    for text in package.fields("Requires-Dist"):
        try:
            requirement = parse(" ".join(text.split()))
            marker = requirement.marker
            if marker is None or any(marker.evaluate({"extra": extra}) for extra in extras):
                yield requirement
        except (ValueError, KeyError):  # an old package may have invalid metadata
            continue
